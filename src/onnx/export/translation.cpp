#include "onnx/export/translation.hpp"

#include <algorithm>

#include "base/out_of_memory.hpp"
#include "graph/layer_site.hpp"
#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "runtime/module.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

std::vector<ValueInfo> declared(const std::vector<ModelPort>& ports) {
  std::vector<ValueInfo> values;
  for (const ModelPort& port : ports) {
    ValueInfo& value = values.emplace_back(ValueInfo{port.name, element_of_dtype(port.dtype), port.has_shape});
    for (const std::int64_t extent : port.shape) value.shape.push_back({extent, port.axis_names[value.shape.size()]});
  }
  return values;
}

// With 2 for each dynamic extent.
Tensors made_up_inputs(const Graph& graph) {
  Tensors inputs;
  for (const ModelPort& port : graph.inputs) {
    Integers shape = port.shape;
    std::replace(shape.begin(), shape.end(), std::int64_t{-1}, std::int64_t{2});
    inputs.push_back(full(shape, 0, port.dtype, graph.device));
  }
  return inputs;
}

class LayerWitness final : Tracer {
 public:
  explicit LayerWitness(std::set<const LayerUse*>& issued) : Tracer(true), issued_(issued) {}

 private:
  void record(const Op& /*op*/, const Lowering& /*call*/) override {}
  void read_extent(const Tensor& /*x*/, int /*axis*/) override {}
  void carry_extent(const char* /*attribute*/, int /*element*/, const Tensor& /*x*/, int /*axis*/) override {}
  void use_layer(const LayerUse& use) override { issued_.insert(&use); }

  std::set<const LayerUse*>& issued_;
  Override<Tracer*> installed_{active, static_cast<Tracer*>(this)};
};

// Whether the node issues this layer, given that the layer's weight is one of its inputs as it stands.
bool issues_directly(const Graph& graph, const Node& node, const LayerUse& use) {
  if (node.is("LSTM") || node.is("GRU") || node.is("RNN")) return true;
  if (node.is("Einsum")) return is_einsum_layer(graph, node, use);
  const LayerGeometry& geometry = use.form->geometry;
  const std::size_t position = node.is("Gather") || geometry.kind == LayerKind::matmul_left ? 0 : 1;
  if (!graph.constants[node.input(position)].tensor.is_same(use.weight)) return false;
  if (node.is("Gather")) return geometry.kind == LayerKind::embedding;
  if (node.is("Conv") || node.is("ConvTranspose"))
    return geometry.kind == (node.is("Conv") ? LayerKind::convolution : LayerKind::conv_transpose) &&
           geometry.conv.groups == node.integer_or("group", 1);
  const bool turns = node.integer_or(node.is(":linear") ? "transposed" : position == 0 ? "transA" : "transB", 0) != 0;
  const Layout whole = Layout::dense(peek_shape(use.weight));
  return (node.is(":linear") ? geometry.kind == LayerKind::linear : geometry.is_matmul()) &&
         use.view == without_idle_strides(turns && whole.rank() == 2 ? whole.permuted({1, 0}) : whole);
}

// ONNX Runtime rounds a bias to int32, in units of the input's scale times the weights', and does not look for
// overflow. A channel with next to no weights has such a bias.
bool has_overflowing_bias(const Graph& graph, const Node& node) {
  const Tensor& bias = graph.constants[node.input(2)].tensor;
  if (node.layers.size() != 1 || node.inputs.size() != 3 || node.is("Gemm") || !bias.defined() || is_placeholder(bias))
    return false;
  const IntegerForm& form = *node.layers[0].form;
  if (form.weights == nullptr || form.input.mode != InputQuantization::Mode::fixed ||
      bias.shape() != Shape{form.geometry.rows()})
    return false;
  const Tensor units = torshq::abs(form.weights->unpacked().scales) * form.input.grid.scale;
  return any(torshq::abs(unsqueeze(bias.to(DType::f32).to(units.device()), 1)) > units * kMostBiasUnits).item<bool>();
}

Target target_of_layers(const Graph& graph) {
  Target target = Target::torshq;
  for (const LayerUse* use : graph.layers()) target = std::max(target, use->form->target);
  return target;
}

// The nodes that ONNX Runtime or OpenVINO get wrong at kOpset, and right before it.
std::vector<std::string> harmed_by_raising(const Graph& graph) {
  std::vector<std::string> names;
  graph.visit_nodes([&](const Node& node) {
    const Attribute* mode = node.is("Resize") ? node.find("mode") : nullptr;
    const bool is_harmed = (mode != nullptr && mode->strings[0] == "cubic") || node.integer_or("ceil_mode", 0) != 0;
    if (is_harmed && node.standard != nullptr && graph.opset < 19) names.push_back(node.name);
  });
  return names;
}

// Until the next opset, a pool in ceil mode kept a last window that lies in the padding alone.
std::int64_t opset_for(const Graph& graph, bool is_raised) {
  std::int64_t opset = is_raised ? std::max<std::int64_t>(graph.opset, kOpset) : graph.opset;
  graph.visit_nodes([&](const Node& node) {
    if (node.op != nullptr && node.integer_or("ceil_mode", 0) != 0) opset = std::max(opset, kOpset + 1);
  });
  return opset;
}

}  // namespace

Element lane_of(DType dtype) {
  return is_floating(dtype) ? Element::f32 : dtype == DType::boolean ? Element::boolean : Element::i64;
}

GraphExport::GraphExport(const Graph& source, const Tensors& examples, Findings& widenings)
    : graph(source),
      is_quantized(!source.layers().empty()),
      target(target_of_layers(source)),
      opset(opset_for(source, is_quantized && target == Target::torshq)),
      proto{"torshq", {}, {}, declared(source.inputs), declared(source.outputs)},
      out(proto),
      qdq(out, widenings, [this](const Wire& value) { return constant_behind(value); }),
      widened(widenings),
      examples_(examples.empty() ? made_up_inputs(source) : examples),
      wires_(source.constants.size()) {
  qdq.keeps_opset = target != Target::torshq && !harmed_by_raising(graph).empty();
  if (examples_.size() != graph.inputs.size())
    fail_on_input("the model has ", graph.inputs.size(), " inputs, but there are ", examples_.size(), " examples");
  for (std::size_t input = 0; input < graph.inputs.size(); ++input) {
    const ModelPort& port = graph.inputs[input];
    wires_[graph.input_slots[input]] = out.existing(port.name, element_of_dtype(port.dtype));
    is_dynamic = is_dynamic || std::count(port.shape.begin(), port.shape.end(), -1) != 0;
    examples_[input] = examples_[input].to(graph.device).to(port.dtype);
  }
  if (std::any_of(graph.nodes.begin(), graph.nodes.end(), [](const Node& node) { return node.op != nullptr; })) {
    types = graph.types_for(symbolic_tensors(types_of(examples_), graph.device));
  }
}

Wire GraphExport::wire(Slot slot) {
  const GraphValue& constant = graph.constants[slot];
  if (wires_[slot].present() || !constant.present()) return wires_[slot];
  const auto is_it = [&](const auto& entry) { return entry.second.is_same(constant.tensor); };
  const auto named = std::find_if(graph.state.begin(), graph.state.end(), is_it);
  const std::string name = named != graph.state.end() ? named->first : "/constant";
  if (constant.four_bits) {
    const Element type = constant.dtype() == DType::i8 ? Element::i4 : Element::u4;
    return wires_[slot] = qdq.code_constant(name, tensor_on(graph.device, constant), type);
  }
  wires_[slot] = out.constant(name, element_of_dtype(constant.dtype()), dims_of(constant.shape()), {});
  constants_.emplace(wires_[slot].name, slot);
  return wires_[slot];
}

Wire GraphExport::known_constant(const std::string& name, const Tensor& values) {
  const Wire written = out.constant(name, values);
  made_constants_[std::string(written.name)] = values;
  return written;
}

Tensor GraphExport::constant_behind(const Wire& value) const {
  if (const auto made = made_constants_.find(std::string(value.name)); made != made_constants_.end())
    return made->second;
  const auto found = constants_.find(std::string(value.name));
  return found != constants_.end() ? tensor_on(graph.device, graph.constants[found->second]) : Tensor();
}

// It is subtracted, since a runtime would fuse a sum back into the product.
std::vector<Wire> GraphExport::with_bias_apart(const Node& node, FunctionRef<std::vector<Wire>()> translated) {
  const Tensor bias = constant_behind(wire(node.inputs[2]));
  const LayerUse& use = node.layers[0];
  const Tensor& unit = use.form->bias_unit;
  const Tensor kept =
      unit.defined() ? where(torshq::abs(bias.to(unit.device()) / unit) < kMostBiasUnits, bias.to(unit.device()), 0)
                           .to(bias.device())
                     : zeros_like(bias);
  const Override within(wires_[node.inputs[2]], known_constant(dotted(use.name, "fitting_bias"), kept));
  const Wire product = translated()[0];
  const int rank = !use.form->geometry.slides() ? 2 : node.op != nullptr ? 4 : use.weight.rank();
  const Wire negated = out.constant(dotted(use.name, "negated_bias"), reshape(kept - bias, shape_along(1, rank)));
  return {out.node("Sub", {product, out.cast(negated, product.type)})};
}

std::vector<Wire> GraphExport::translate(const Node& node) {
  const auto translated = [&] {
    return node.op != nullptr ? OpExport(*this, node).results() : translate_standard(*this, node);
  };
  std::vector<Wire> results = has_overflowing_bias(graph, node) ? with_bias_apart(node, translated) : translated();
  for (const LayerUse* use : node.layers.empty() ? std::vector<const LayerUse*>() : layers_of(node)) {
    if (use->form->result.scale.defined()) results[0] = qdq.to_bytes_and_back(results[0], use->form->result);
  }
  return results;
}

// A cast between a layer and its codes would keep a runtime from fusing them.
std::vector<Wire> GraphExport::translate_in_f32(const Node& node) {
  const Element narrow = wire(node.inputs[0]).type;
  std::vector<Wire> given;
  for (const Slot slot : node.inputs) given.push_back(wire(slot));
  for (std::size_t input = 0; input < given.size(); ++input) {
    const Slot slot = node.inputs[input];
    const bool is_bias = input == 2 && graph.constants[slot].present();
    wires_[slot] = is_bias
                       ? known_constant(std::string(given[input].name), constant_behind(given[input]).to(DType::f32))
                       : out.cast(given[input], Element::f32);
  }
  const Wire result = translate(node)[0];
  for (std::size_t input = 0; input < given.size(); ++input) wires_[node.inputs[input]] = given[input];
  return {out.cast(result, narrow)};
}

void GraphExport::write(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    out.set_scope(node.layers.size() == 1 ? node.layers[0].name : node.path.value_or(""));
    const bool is_product =
        node.is("Conv") || node.is("ConvTranspose") || node.is(":linear") || node.is("MatMul") || node.is("Gemm");
    const bool widens = is_product && !node.layers.empty() && node.layers[0].form->target != Target::torshq &&
                        wire(node.inputs[0]).type != Element::f32;
    const std::vector<Wire> results = widens ? translate_in_f32(node) : translate(node);
    for (std::size_t place = 0; place < results.size(); ++place) {
      if (node.outputs[place] != kNoSlot) wires_[node.outputs[place]] = results[place];
    }
  }
}

// ONNX has no assertion, but every runtime refuses an index that is out of range.
void GraphExport::guard(const Wire& size, const Wire& lo, const Wire& hi) {
  out.set_scope("a size that was not checked");
  const Wire outside = out.cast(out.formula("Or(Less(a, b), Greater(a, c))", {size, lo, hi}), Element::i64);
  guards_ = out.plus(out.node("Gather", {out.integers({0}), outside}), guards_);
}

// A weight that is cut out of a parameter as the model runs can be told only by running it.
void GraphExport::find_issued_layers() {
  const ModeScope unread(Mode::deferred);
  const LayerWitness witness(issued_.emplace());
  if (const auto failure = failure_of([&] { graph.run(examples_); })) {
    fail_on_input("it needs example inputs that the model takes, to tell the views of a weight apart: ", *failure);
  }
}

std::vector<const LayerUse*> GraphExport::layers_of(const Node& node) {
  std::vector<const LayerUse*> found;
  for (const LayerUse& use : node.layers) {
    const auto holds_it = [&](Slot slot) { return graph.constants[slot].tensor.is_same(use.weight); };
    const bool is_direct = node.standard != nullptr && std::any_of(node.inputs.begin(), node.inputs.end(), holds_it);
    // A captured op lists only what it issued, unless it has been loaded and quantized since.
    const bool is_plain = node.op != nullptr && node.layers.size() == 1 && node.module == nullptr;
    if (!is_direct && !is_plain && !issued_) find_issued_layers();
    if (!is_plain && (is_direct ? !issues_directly(graph, node, use) : issued_->count(&use) == 0)) continue;
    if (node.standard != nullptr && !is_direct && use.view.numel() != use.weight.numel()) {
      widened.add("a weight that the graph slices by its inputs' shapes is written as calibration saw it", use.name);
    }
    found.push_back(&use);
    written_.insert(use.form.get());
  }
  return found;
}

std::string GraphExport::axis_behind(Slot slot, int axis) const {
  for (const ModelPort& port : graph.inputs) {
    for (const std::string& name : port.axis_names) {
      for (const std::int64_t step : {1, -1, 2, 4, 8}) {
        std::vector<ValueType> other = types_of(examples_), found;
        for (std::size_t input = 0; !name.empty() && input < other.size(); ++input) {
          for (int position = 0; position < other[input].shape.rank(); ++position) {
            if (graph.inputs[input].axis_names[static_cast<std::size_t>(position)] == name)
              other[input].shape[position] += step;
          }
        }
        if (name.empty() || failure_of([&] { found = graph.types_for(symbolic_tensors(other, graph.device)); }))
          continue;
        if (found[slot].shape[axis] != types[slot].shape[axis]) return name;
      }
    }
  }
  return {};
}

void GraphExport::write_outputs() {
  out.set_scope("");
  std::set<std::string> given;
  for (std::size_t output = 0; output < graph.outputs.size(); ++output) {
    const ValueInfo& port = proto.outputs[output];
    Wire value = wire(graph.output_slots[output]);
    if (value.name == port.name || !given.insert(port.name).second) continue;
    if (!types.empty()) value = out.cast(value, port.type);
    if (guards_.present())
      value = out.node("Reshape", {value, out.formula("Add(Shape(a), b)", {value, guards_})}, {{"allowzero", 1}});
    out.alias(value, port.name);
  }
}

// Only those that are still read, since a float weight may be large, or gone.
void GraphExport::fill_constants() {
  for (TensorProto& initializer : proto.initializers) {
    const auto found = constants_.find(initializer.name);
    if (found == constants_.end()) continue;
    const Tensor tensor = tensor_on(graph.device, graph.constants[found->second]);
    if (is_placeholder(tensor))
      fail_on_input("the graph reads the floats of a weight of shape ", tensor.shape(),
                    ", which the model no longer has");
    initializer.data = bytes_as(tensor, initializer.type);
  }
}

ModelProto GraphExport::model() {
  write(graph.nodes);
  write_outputs();
  for (const LayerUse* use : graph.layers()) {
    if (written_.count(use->form.get()) == 0) refused.add(kUnwritableLayer, use->name);
  }
  refused.throw_if_any();
  remove_unused(proto);
  hoist_matmul_weights(proto);
  fill_constants();
  if (target == Target::onnxruntime) chain_bytes(proto, qdq.integer_weights);
  if (target == Target::openvino) lift_sequence_pools(proto);
  const std::int64_t ir_version = opset <= 18   ? 8
                                  : opset <= 20 ? 9
                                                : std::max(kIrVersion, std::min<std::int64_t>(opset - 12, 13));
  ModelProto written{ir_version,      {{"", types.empty() ? graph.opset : opset}}, "torshq", {}, graph.metadata,
                     std::move(proto)};
  if (is_quantized) raise_opset(written, target == Target::torshq ? kOpset : opset_needed(written.graph));
  if (written.opsets[0].version >= kOpset) {
    for (const std::string& name : harmed_by_raising(graph))
      widened.add("this recipe needs opset 21, in which some runtimes get a cubic Resize or a pool in ceil mode wrong",
                  name);
  }
  if (qdq.has_runtime_ops) written.opsets.push_back({kRuntimeDomain, 1});
  return written;
}

Wire OpExport::input(std::size_t position) const {
  return has(position) ? out.cast(whole.wire(node.inputs[position]), lane_of(type(position).dtype)) : Wire();
}

Wire OpExport::numbers(std::size_t position) const {
  return input(position, is_floating(type(position).dtype) ? Element::f32 : Element::i64);
}

Wire OpExport::extents(std::size_t position, int first, int last) const {
  const Shape& shape = type(position).shape;
  if (first < 0) first += shape.rank();
  if (last < 0) last += shape.rank();
  if (first == last) return {};
  if (!whole.is_dynamic || whole.graph.constants[node.inputs[position]].present())
    return out.integers(dims_of(sub_shape(shape, first, last)));
  return out.node("Shape", {whole.wire(node.inputs[position])}, {{"start", first}, {"end", last}});
}

bool OpExport::is_linked(const char* attribute) const {
  return whole.is_dynamic && std::any_of(node.sizes.begin(), node.sizes.end(),
                                         [&](const SizeLink& link) { return link.attribute == attribute; });
}

Wire OpExport::size(const char* attribute, std::size_t element) {
  for (const SizeLink& link : node.sizes) {
    if (!whole.is_dynamic || link.attribute != attribute || link.element != element) continue;
    followed_.insert(&link);
    return whole.wire(link.value);
  }
  return out.integers({node.find(attribute)->integers[element]});
}

Wire OpExport::sizes(const char* attribute, const Integers& values) {
  if (!is_linked(attribute)) return out.integers(values);
  std::vector<Wire> parts;
  for (const std::int64_t value : values) {
    const std::size_t before = followed_.size();
    const Wire own = size(attribute, parts.size());
    parts.push_back(followed_.size() > before || value == node.find(attribute)->integers[parts.size()]
                        ? own
                        : out.integers({value}));
  }
  return joined(parts);
}

Wire OpExport::scalar(const char* attribute, Scalar value, Element lane) {
  return is_linked(attribute) ? out.cast(out.node("Squeeze", {size(attribute)}), lane) : out.number(value, lane);
}

Wire OpExport::joined(Span<Wire> parts) const {
  std::vector<Wire> present;
  for (const Wire& part : parts) {
    if (part.present()) present.push_back(part);
  }
  return present.empty()       ? out.integers({})
         : present.size() == 1 ? present[0]
                               : out.node("Concat", present, {{"axis", 0}});
}

const LayerUse* OpExport::layer() const {
  const std::vector<const LayerUse*> found = whole.layers_of(node);
  return found.empty() ? nullptr : found[0];
}

Wire OpExport::refuse(const std::string& cause) const {
  whole.refused.add(text(op().name(), ": ", cause), node.path.value_or(""));
  return out.number(0);
}

std::vector<Wire> OpExport::results() {
  std::vector<Wire> given;
  for (const auto family : {translate_arithmetic, translate_arrangement, translate_layer}) {
    if (given.empty()) given = family(*this);
  }
  if (given.empty()) given = {refuse("ONNX has no such op")};
  for (const SizeLink& link : node.sizes) {
    if (whole.is_dynamic && followed_.count(&link) == 0)
      refuse("its " + link.attribute + " changes with the dynamic axes");
  }
  given.resize(node.outputs.size(), Wire(given[0]));  // a refusal stands for all
  return given;
}

}  // namespace torshq::detail::onnx::exporting
