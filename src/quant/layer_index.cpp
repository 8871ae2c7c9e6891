#include "quant/layer_index.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "graph/attention_nodes.hpp"
#include "graph/form_file.hpp"
#include "graph/layer_site.hpp"
#include "graph/node_call.hpp"
#include "ops/layers/normalization_ops.hpp"
#include "quant/fixed_basis.hpp"
#include "runtime/graph_model.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// "[0:64]", "[0:8,16:32]"; empty for the whole.
std::string slice_text(const Layout& view, const Shape& whole) {
  if (view.numel() == whole.numel()) return {};
  const Shape strides = Layout::dense(whole).strides;
  std::string ranges;
  std::size_t needed = 0;
  for (int axis = 0; axis < whole.rank(); ++axis) {
    const std::int64_t first = view.offset / strides[axis] % whole[axis];
    const std::int64_t end = last_offset_of(view) / strides[axis] % whole[axis] + 1;
    ranges += text(axis == 0 ? "" : ",", first, ":", end);
    if (axis == 0 || end - first != whole[axis]) needed = ranges.size();
  }
  return "[" + ranges.substr(0, needed) + "]";
}

std::string layer_name_from(const std::string& path, const std::string& parameter) {
  return parameter == "weight" ? path : path + ":" + parameter;
}

// Less the small ones, which are part of the graph's description, and the biases that integer_layer_bytes() counts.
NamedTensors stored_constants(const Graph& graph) {
  NamedTensors found;
  std::vector<bool> is_listed(graph.constants.size());
  graph.visit_nodes([&](const Node& node) { is_listed[node.layers.empty() ? kNoSlot : node.input(2)] = true; });
  graph.visit_nodes([&](const Node& node) {
    for (const Slot slot : node.inputs) {
      const GraphValue& constant = graph.constants[slot];
      if (is_listed[slot] || constant.known != nullptr || !constant.tensor.defined() ||
          is_placeholder(constant.tensor) || TensorAccess::identity(constant.tensor)->role != Role::result)
        continue;
      is_listed[slot] = true;
      found.emplace_back(
          (is_attention(node) ? "a constant of the attention at the " : "a constant of the ") + node.described(),
          constant.tensor);
    }
  });
  return found;
}

}  // namespace

Tensor Layer::matrix() const {
  const Value whole = dense(value_of(source));
  Layout layout = view;
  layout.offset += whole.layout.offset;
  return geometry.to_matrix(TensorAccess::make(converted(whole.viewed(layout), DType::f32)));
}

std::string Layer::name_in(const std::string& use) const {
  return text(name, '@', std::find(uses.begin(), uses.end(), use) - uses.begin() + 1);
}

LayerUse Layer::use_of(std::shared_ptr<const IntegerForm> form, const std::string& use) const {
  const auto own = form->uses.find(use);
  return own == form->uses.end() ? LayerUse{name, source, view, std::move(form)}
                                 : LayerUse{name_in(use), source, view, own->second};
}

Tensor run_layer(const std::shared_ptr<const IntegerForm>& form, const LayerCall& call) {
  const LayerFlow& flow = call.known->flow;
  if (call.shared != nullptr && flow.shares_input && form->reads_bytes()) call.shared->note(call.x, form->input.grid);
  const std::shared_ptr<const IntegerForm> own = own_part_of(form, flow);
  Tensor y = Tracer::active == nullptr && own->uses.empty()
                 ? run_layer(own, call.op, call.inputs)
                 : run_layer_use(call.known->use_of(own, call.use()), call.op, call.inputs);
  if (call.shared != nullptr && own != form) call.shared->note_result(y, form->result);
  return y;
}

std::shared_ptr<const IntegerForm> own_part_of(const std::shared_ptr<const IntegerForm>& form, const LayerFlow& flow) {
  if (!flow.rounds_activation || !form->result.scale.defined()) return form;
  const auto own = std::make_shared<IntegerForm>(*form);
  own->result = {};
  return own;
}

LayerIndex::LayerIndex(Module& model, const Recipe& recipe) : root_(&model) {
  note_names(recipe);
  const GraphModel* loaded = module_as<GraphModel>(model);
  if (loaded != nullptr) {
    graph_ = &graph_in(*loaded);
    for (const LayerUse* use : graph_->layers()) given_.push_back(*use);
    given_bytes_ = integer_layer_bytes(*graph_);
    constants_ = stored_constants(*graph_);
  }
  for (const auto& [name, tensor] : model.named_parameters()) {
    const Tensor& own = substituted(tensor);
    parameter_numbers_[TensorAccess::identity(own)] = parameters_.size();
    // In C++, a parameter that wants a gradient is learned.
    const bool is_in_doubt = own.rank() > 1 && (loaded != nullptr || !own.requires_grad());
    parameters_.push_back({name, own, {}, false, is_in_doubt ? fixed_basis_kind(own) : nullptr});
  }
  for (const auto& [name, buffer] : model.named_buffers()) constants_.emplace_back(name, substituted(buffer));
  for (const auto& [path, module] : model.named_modules()) {
    paths_[module] = path;
    if (const GraphModel* inner = module_as<GraphModel>(*module)) attention_.add_graph(*module, path, graph_in(*inner));
  }
}

const std::string& LayerIndex::attention_site(const Module* module, const Node* node) const {
  return attention_.site_of(module, path_of(paths_.count(module) != 0 ? module : root_), node);
}

void LayerIndex::note_names(const Recipe& recipe) {
  for (const auto& entry : recipe.layers) named_.push_back(entry.first);
}

std::vector<std::string> LayerIndex::names() const {
  std::vector<std::string> all;
  for (const Layer& layer : layers_) all.push_back(layer.name);
  return all;
}

std::size_t LayerIndex::find(const std::string& name) const {
  for (std::size_t layer = 0; layer < size(); ++layer) {
    if (layers_[layer].name == name) return layer;
  }
  return kNone;
}

std::size_t LayerIndex::buffer_bytes() const {
  std::size_t bytes = given_bytes_;
  for (const auto& entry : constants_) bytes += stored_bytes(entry.second);
  return bytes;
}

std::size_t LayerIndex::parameter_of(const Tensor& tensor) const {
  const Tensor parameter = parameter_behind(tensor);
  if (!parameter.defined()) return kNone;
  const auto found = parameter_numbers_.find(TensorAccess::identity(parameter));
  return found == parameter_numbers_.end() ? kNone : found->second;
}

std::optional<LayerIndex::Site> LayerIndex::site_of(const Op& op, Span<Tensor> inputs) const {
  std::optional<LayerKind> kind = layer_kind_of(op);
  if (!kind) return std::nullopt;
  if (kind == LayerKind::matmul && parameter_of(inputs[1]) == kNone) kind = LayerKind::matmul_left;
  const Tensor& weight = inputs[kind == LayerKind::matmul_left ? 0 : 1];
  const std::size_t parameter = parameter_of(weight);
  if (parameter == kNone) return std::nullopt;
  const std::optional<Layout> view = weight_view(weight, parameters_[parameter].tensor);
  if (!view) return std::nullopt;
  return Site{*kind, parameter, *view};
}

// A module that is not in the tree has no path, so its ops count as the model's own.
std::size_t LayerIndex::find(const Site& site, const Op& op, const Module* module) const {
  for (const std::size_t number : parameters_[site.parameter].layers) {
    const Layer& layer = layers_[number];
    if (layer.geometry.kind == site.kind && layer.view == site.view &&
        layer.geometry.with_window_of(op).conv.groups == layer.geometry.conv.groups &&
        (layer.module == module || (layer.module == root_ && paths_.count(module) == 0))) {
      return number;
    }
  }
  return kNone;
}

std::size_t LayerIndex::find(const Op& op, Span<Tensor> inputs, const Module* module) const {
  const std::optional<Site> site = site_of(op, inputs);
  return site ? find(*site, op, module) : kNone;
}

std::string LayerIndex::name_for(const Module* module, const Site& site) const {
  const std::string& path = path_of(module);
  const Parameter& parameter = parameters_[site.parameter];
  std::string local = parameter.name;
  for (const auto& [name, tensor] : module->named_parameters()) {
    if (substituted(tensor).is_same(parameter.tensor)) local = name;
  }
  const std::string plain = layer_name_from(path, local) + slice_text(site.view, parameter.tensor.shape());
  std::string name = plain;
  const auto has_the_name = [&](const LayerUse& use) { return use.name == name; };
  for (int repeat = 2; find(name) != kNone || std::any_of(given().begin(), given().end(), has_the_name); ++repeat)
    name = text(plain, "#", repeat);
  return name;
}

bool LayerIndex::has_folded(const Op& op, const Tensor& bias) const {
  if (op.as<BatchNormOp>() == nullptr || !bias.defined()) return false;
  const Tensor& own = substituted(bias);
  return std::any_of(layers_.begin(), layers_.end(), [&](const Layer& layer) {
    return layer.flow.norm_bias.defined() && layer.flow.norm_bias.is_same(own);
  });
}

void LayerIndex::unfold_norms() {
  for (Layer& layer : layers_) layer.flow.norm_bias = {};
}

void LayerIndex::add(Layer layer) {
  const auto note_recurrence = [&](const Node& node) {
    for (std::size_t input = 1; input < 3 && (node.is("RNN") || node.is("GRU") || node.is("LSTM")); ++input)
      layer.is_recurrent =
          layer.is_recurrent || parameter_of(graph_->constants[node.input(input)].tensor) == layer.parameter;
  };
  if (graph_ != nullptr && layer.source.rank() == 3) graph_->visit_nodes(note_recurrence);
  std::vector<std::size_t>& of_parameter = parameters_[layer.parameter].layers;
  of_parameter.reserve(of_parameter.size() + 1);
  layers_.push_back(std::move(layer));
  of_parameter.push_back(layers_.size() - 1);
}

std::size_t LayerIndex::discover(const Op& op, Span<Tensor> inputs, const Module* module) {
  if (op.form() == Op::Form::view || op.form() == Op::Form::compound) return kNone;
  const std::optional<Site> site = site_of(op, inputs);
  std::size_t layer = site ? find(*site, op, module) : kNone;
  if (site && layer == kNone && !parameters_[site->parameter].sealed) {
    const Parameter& weight = parameters_[site->parameter];
    const LayerGeometry geometry = LayerGeometry{site->kind, site->view.shape}.with_window_of(op);
    const Module* issuer = paths_.count(module) != 0 ? module : root_;
    std::string name = name_for(issuer, *site);
    if (geometry.is_valid() && (weight.fixed_basis == nullptr || std::count(named_.begin(), named_.end(), name) != 0)) {
      layer = size();
      add({std::move(name), geometry, issuer, site->parameter, site->view, weight.tensor});
    } else if (geometry.is_valid()) {
      parameters_[site->parameter].refused_layer = std::move(name);
    }
  }
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    if (layer != kNone && position == layers_[layer].geometry.weight_position()) continue;
    const std::size_t parameter = parameter_of(inputs[position]);
    if (parameter != kNone) parameters_[parameter].other_use = true;
  }
  return layer;
}

// Only the views of parameters are run.
std::vector<std::size_t> LayerIndex::discover(const Graph& captured) {
  const AsideScope aside;
  std::vector<GraphValue> values = captured.constants;
  std::vector<std::size_t> layer_of_node;
  for (const Node& node : captured.nodes) {
    Tensors inputs;
    for (const Slot input : node.inputs) inputs.push_back(values[input].tensor);
    if (node.op->form() == Op::Form::view && parameter_of(inputs[0]) != kNone) {
      NodeCall(captured, node, values, parameters_[parameter_of(inputs[0])].tensor.device()).run();
    }
    layer_of_node.push_back(discover(*node.op, inputs, node.module));
  }
  return layer_of_node;
}

void LayerIndex::discover(Module& model, const Tensors& inputs) {
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  const auto leave_alone = [](const LayerCall&) { return Tensor(); };
  const LayerScope scope(*this, leave_alone);
  model.call(inputs);
}

void LayerIndex::unseal() {
  for (Parameter& parameter : parameters_) {
    if (parameter.sealed && graph_ != nullptr && parameter.layers.empty()) parameter.other_use = false;
    parameter.sealed = false;
  }
}

void LayerIndex::seal_branches() {
  // A node that never ran finds its layer by its module. One of another module will want the floats.
  const auto check_readers = [&](const Graph& graph, const Node& node) {
    for (const Slot slot : node.inputs) {
      const std::size_t number = node.module != nullptr ? parameter_of(graph.constants[slot].tensor) : kNone;
      if (number == kNone || parameters_[number].layers.empty()) continue;
      const std::vector<std::size_t>& known = parameters_[number].layers;
      if (std::none_of(known.begin(), known.end(),
                       [&](std::size_t layer) { return layers_[layer].module == node.module; }))
        parameters_[number].other_use = true;
    }
  };
  if (graph_ != nullptr) graph_->visit_nodes([&](const Node& node) { check_readers(*graph_, node); });
  for (Parameter& parameter : parameters_) {
    if (parameter.layers.empty() && !parameter.other_use && graph_ != nullptr)
      parameter.sealed = parameter.other_use = true;
  }
}

std::vector<std::string> LayerIndex::unseen() const {
  std::vector<std::string> found;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.layers.empty() || parameter.other_use || parameter.tensor.rank() < 2) continue;
    const std::size_t dot = parameter.name.rfind('.');
    found.push_back(
        layer_name_from(dot == std::string::npos ? "" : parameter.name.substr(0, dot), parameter.name.substr(dot + 1)));
  }
  return found;
}

void LayerIndex::require_layer(const std::string& name, const char* asker) const {
  for (const std::vector<std::string>& known : {names(), unseen()}) {
    if (std::any_of(known.begin(), known.end(), [&](const std::string& layer) { return name_matches(name, layer); }))
      return;
  }
  for (const Parameter& parameter : parameters_) {
    if (!parameter.refused_layer.empty() && name_matches(name, parameter.refused_layer)) return;
  }
  const std::string suffix = name.substr(std::min(name.rfind(':'), name.size()));
  const bool is_product = suffix == kScoresSuffix || suffix == kValuesSuffix;
  fail(asker, ": the model has no layer \"", name, "\"; ",
       is_product ? "a recipe names attention's products under \"attention\", not \"layers\"; " : "",
       layers_.empty() ? "it has no layers at all" : "its layers are " + quoted_list(names()));
}

const std::string& LayerIndex::path_of(const Module* module) const { return paths_.at(module); }

std::size_t LayerIndex::parameter_named(const std::string& name) const {
  for (std::size_t parameter = 0; parameter < parameters_.size(); ++parameter) {
    if (parameters_[parameter].name == name) return parameter;
  }
  fail_on_input("it is of another model: this one has no parameter ", excerpt(name));
}

void LayerIndex::restore(std::string name, const LayerGeometry& geometry, const std::string& module_path,
                         const std::string& parameter, const Layout& view) {
  const std::size_t number = parameter_named(parameter);
  const Tensor& source = parameters_[number].tensor;
  const auto issuer =
      std::find_if(paths_.begin(), paths_.end(), [&](const auto& entry) { return entry.second == module_path; });
  if (issuer == paths_.end()) fail_on_input("it is of another model: this one has no module ", excerpt(module_path));

  const std::int64_t limit = source.numel();
  double elements = 1;
  auto reach = static_cast<double>(view.offset);
  bool inside = view.offset >= 0 && view.strides.rank() == view.rank();
  for (int axis = 0; inside && axis < view.rank(); ++axis) {
    inside = view.shape[axis] > 0 && view.strides[axis] >= 0;
    elements *= static_cast<double>(view.shape[axis]);
    reach += (static_cast<double>(view.shape[axis]) - 1) * static_cast<double>(view.strides[axis]);
  }
  if (!inside || std::max(elements, reach + 1) > static_cast<double>(limit) || !geometry.is_valid()) {
    fail_on_input("its weight of shape ", view.shape, " does not fit the parameter ", excerpt(parameter), " of shape ",
                  source.shape());
  }
  if (find(name) != kNone) fail_on_input("it is listed twice");
  add({std::move(name), geometry, issuer->first, number, view, source});
}

void LayerIndex::restore_other_use(const std::string& parameter) {
  Parameter& entry = parameters_[parameter_named(parameter)];
  entry.other_use = entry.sealed =
      true;  // a later release may know more kinds of layer, for which the file has no ranges
}

LayerScope::LayerScope(LayerIndex& index, Replace replace, Discovery discovery, const Recipe* of_attention)
    : index_(index),
      replace_(replace),
      discovery_(discovery),
      of_attention_(of_attention),
      shared_(index.graph()),
      installed_(op_hooks().interceptor, static_cast<Interceptor*>(this)) {}

// A sum knows a shared input by its buffer, which a stand-in would hide.
bool LayerScope::treats_turns_alike() const {
  bool alike = accepts_one_turn_;
  for (std::size_t layer = 0; alike && layer < index_.size(); ++layer) alike = !index_[layer].flow.shares_input;
  return alike;
}

bool LayerScope::intercept_attention(const AttentionWeightsOp& weights, Span<Tensor> inputs, Results& results) {
  const std::string& site = index_.running_attention_site();
  const Tensor value = inputs.size() > 3 ? inputs[3] : Tensor();
  if (inputs.size() > 3 && !value.defined()) return false;  // for the op to refuse
  const bool has_values = value.defined() && !is_weight_operand(value);
  if (discovery_ == Discovery::on) {
    index_.attention().note(site + kScoresSuffix);
    if (has_values) index_.attention().note(site + kValuesSuffix);
  }
  if (of_attention_ == nullptr || of_attention_->attention.empty()) return false;
  AttentionBits bits = attention_bits_at(*of_attention_, site);
  if (!has_values) bits.values = 0;
  if (!bits.any()) return false;
  const Override seen(op_hooks().interceptor, static_cast<Interceptor*>(this));  // an operand may be a parameter
  results = apply_op(on_integers(weights, bits), {inputs[0], inputs[1], inputs[2], value});
  return true;
}

bool LayerScope::intercept(const Op& op, Span<Tensor> inputs, Results& results) {
  const AttentionWeightsOp* attention = float_attention_in(op);
  if (attention != nullptr && intercept_attention(*attention, inputs, results)) return true;
  const Module* module = op_hooks().module;
  const std::size_t layer =
      discovery_ == Discovery::on ? index_.discover(op, inputs, module) : index_.find(op, inputs, module);
  if (layer == LayerIndex::kNone) {
    const bool is_folded = inputs.size() > BatchNormOp::kBias && index_.has_folded(op, inputs[BatchNormOp::kBias]);
    Tensor result = is_folded ? inputs[0] : shared_.rounded(op, inputs);
    if (result.defined()) results.push_back(std::move(result));
    return !results.empty();
  }
  const LayerFlow& flow = index_[layer].flow;
  const Tensors with_norm = flow.norm_bias.defined() ? Tensors{inputs[0], inputs[1], flow.norm_bias} : Tensors();
  if (!with_norm.empty()) inputs = with_norm;
  const LayerGeometry& geometry = index_[layer].geometry;
  const Tensor& x = inputs[geometry.input_position()];
  if (!x.defined()) return false;  // for the op to refuse
  calls_.resize(index_.size());
  Tensor result = replace_({layer, op, inputs, x, inputs[geometry.weight_position()],
                            inputs.size() > 2 ? inputs[2] : Tensor(), &index_[layer], calls_[layer]++, &shared_});
  if (!result.defined() && !with_norm.empty()) result = apply_one(op, inputs);
  if (!result.defined()) return false;
  results.push_back(std::move(result));
  return true;
}

}  // namespace torshq::detail
