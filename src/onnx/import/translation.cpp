// From named values and nested graphs to numbered slots and one list of steps.
#include <algorithm>
#include <map>

#include "base/half.hpp"
#include "base/out_of_memory.hpp"
#include "io/arrays.hpp"
#include "onnx/import/importer.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::detail::onnx {
namespace {

// Folding may make this many elements, and four for each that the file holds. What is larger is computed at each run.
constexpr std::int64_t kFoldingAllowance = 1 << 22;

Bytes widened_nibbles(const Bytes& pairs, std::uint64_t count, bool is_signed) {
  if (pairs.size != (count + 1) / 2) fail_on_input(count, " 4-bit elements do not take ", pairs.size, " bytes");
  std::uint8_t* wide = nullptr;
  Bytes bytes = allocate_bytes(count, wide);
  for (std::size_t index = 0; index < bytes.size; ++index) {
    const unsigned nibble = (static_cast<unsigned>(pairs.data[index / 2]) >> (index % 2 * 4)) & 0xFU;
    wide[index] = static_cast<std::uint8_t>(is_signed && nibble > 7 ? nibble | 0xF0U : nibble);
  }
  return bytes;
}

// The value of a Constant or a ConstantOfShape.
TensorProto tensor_of_attribute(const AttributeProto& attribute) {
  using Kind = AttributeProto::Kind;
  if (attribute.kind == Kind::tensor) return *attribute.tensor;
  const bool is_real = attribute.kind == Kind::real || attribute.kind == Kind::reals;
  std::string bytes;
  if (is_real) {
    for (const double value : attribute.reals)
      append_little_endian(bytes, bit_cast<std::uint32_t>(static_cast<float>(value)), 4);
  } else {
    for (const std::int64_t value : attribute.integers)
      append_little_endian(bytes, static_cast<std::uint64_t>(value), 8);
  }
  Integers dims;
  if (attribute.kind >= Kind::reals) dims.push_back(static_cast<std::int64_t>(bytes.size() / (is_real ? 4 : 8)));
  return make_tensor(attribute.name, is_real ? Element::f32 : Element::i64, dims, bytes.data(), bytes.size());
}

ModelPort public_info_of(const ValueInfo& value) {
  ModelPort info{value.name, dtype_of(value.type).value(), value.has_shape, {}, {}};
  for (const Dimension& dimension : value.shape) {
    info.shape.push_back(dimension.extent);
    info.axis_names.push_back(dimension.extent < 0 ? dimension.name : "");
  }
  return info;
}

class Translator {
 public:
  explicit Translator(Translation& translation) : out_(translation), graph_(translation.graph) {
    out_.values.emplace_back();
  }

  void translate_main(const GraphProto& graph) {
    add_initializers(graph);
    for (const ValueInfo& input : graph.inputs) {
      const auto found = scopes_.back().find(input.name);
      if (found != scopes_.back().end() && out_.is_constant(found->second)) {
        if (dtype_of(input.type)) add_default(input, found->second);
        continue;
      }
      graph_.inputs.push_back(public_info_of(input));
      graph_.input_slots.push_back(define(input.name));
    }
    for (const NodeProto& node : graph.nodes) add_node(node);
    for (const ValueInfo& output : graph.outputs) {
      graph_.outputs.push_back(public_info_of(output));
      graph_.output_slots.push_back(slot_named(output.name, "the graph"));
    }
  }

 private:
  bool in_branch() const { return scopes_.size() > 1; }

  Slot new_slot(const std::string& name) {
    out_.values.push_back({name, Translation::kNone, 0, in_branch()});
    results_.resize(out_.values.size());
    return graph_.add_slot();
  }
  Slot define(const std::string& name) {
    const Slot slot = new_slot(name);
    if (!scopes_.back().emplace(name, slot).second) fail_on_input("two values are named ", excerpt(name));
    return slot;
  }
  Slot slot_named(const std::string& name, const std::string& reader) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
    }
    fail_on_input(reader, " needs ", excerpt(name), ", which nothing before it gives");
  }

  void set_constant(Slot slot, GraphValue value) {
    const Shape shape = value.shape();
    if (value.known == nullptr && shape.numel() <= Numbers::kMost) {
      value.known = std::make_shared<Numbers>(Numbers{value.dtype(), shape, read_numbers(value.tensor)});
    }
    graph_.constants[slot] = std::move(value);
  }
  // Its numbers are not known, so that no pattern relies on them.
  void add_default(const ValueInfo& input, Slot slot) {
    graph_.defaults.push_back({public_info_of(input), slot});
    graph_.constants[slot].known = nullptr;
    out_.values[slot].replaceable = true;
  }
  // Codes, scales and zero points go into the layers, and so stay as they are stored.
  void fix_quantization(const Node& step) {
    for (std::size_t at = step.is("DequantizeLinear") ? 0 : 1; at < step.inputs.size(); ++at) {
      Translation::Named& value = out_.values[step.inputs[at]];
      if (value.producer == Translation::kNone && std::exchange(value.replaceable, false))
        set_constant(step.inputs[at], graph_.constants[step.inputs[at]]);
    }
  }
  Slot add_stored(Slot slot, const TensorProto& tensor) {
    set_constant(slot, constant_value(tensor));
    allowance_ += 4 * out_.constant_shape(slot).numel();
    return slot;
  }
  void add_initializers(const GraphProto& graph) {
    scopes_.emplace_back();
    for (const TensorProto& tensor : graph.initializers) add_stored(define(tensor.name), tensor);
  }

  void add_node(const NodeProto& node) {
    Translation::Entry entry{standard_node(node.op.c_str(), {}, {}), &node, in_branch()};
    Node& step = entry.step;
    step.name = node.name;
    const std::string& label = step.label = node_label(node);
    for (const std::string& name : node.inputs) step.inputs.push_back(name.empty() ? kNoSlot : slot_named(name, label));
    while (!step.inputs.empty() && step.inputs.back() == kNoSlot) step.inputs.pop_back();
    if (entry.is("If")) return add_branches(std::move(entry));
    if (entry.is("Loop") || entry.is("Scan") || entry.is("SequenceMap")) return add_loop(std::move(entry));
    if (entry.is("Constant") || entry.is("ConstantOfShape")) {
      for (const AttributeProto& value : node.attributes)
        step.inputs.push_back(add_stored(new_slot(""), tensor_of_attribute(value)));
    } else if (!entry.is("Optional")) {
      step.attributes.assign(node.attributes.begin(), node.attributes.end());
    }
    for (const std::string& name : node.outputs) {
      step.outputs.push_back(name.empty() ? kNoSlot : define(name));
      if (!name.empty()) out_.values.back().producer = out_.entries.size();
    }
    if (entry.is("QuantizeLinear") || entry.is("DequantizeLinear")) fix_quantization(step);
    const auto try_folding = [&] { entry.folded = is_foldable(entry) && fold(step); };
    // A branch that is not taken may fail.
    if (!in_branch() || entry.is("Constant")) {
      try_folding();
    } else if (kSurvivesFailure) {
      failure_of(try_folding);
    }
    if (entry.folded && out_.values[step.input(0)].replaceable) out_.values[step.outputs[0]].replaceable = true;
    if (entry.is("Constant")) step.standard = find_standard_op("Identity");
    out_.entries.push_back(std::move(entry));
  }

  // Some work on the host in proportion to what they are asked for, some are random, and some give no tensor.
  bool is_foldable(const Translation::Entry& entry) const {
    for (const char* part : {"Resize", "RNN", "GRU", "LSTM", "DFT", "STFT", "RoiAlign", "Col2Im", "LinearAttention",
                             "Pool", "Grid", "DeformConv", "Random", "Multinomial", "Sequence", "Optional"}) {
      if (entry.source->op.find(part) != std::string::npos) return false;
    }
    // The transpose of a matrix may be a layer's, which takes the matrix itself.
    return std::all_of(entry.step.inputs.begin(), entry.step.inputs.end(), [&](Slot slot) {
      return slot == kNoSlot ||
             (out_.is_constant(slot) &&
              (!out_.values[slot].replaceable || (entry.is("Transpose") && out_.constant_shape(slot).rank() == 2)));
    });
  }

  bool fold(const Node& step) {
    NodeCall(graph_, step, results_, Device::cpu()).run();
    std::int64_t elements = 0;
    for (const Slot slot : step.outputs) {
      if (slot != kNoSlot) elements += std::min(results_[slot].shape().numel(), allowance_ + 1);
    }
    const bool affordable = elements <= allowance_;
    if (affordable) allowance_ -= elements;
    for (const Slot slot : step.outputs) {
      GraphValue result = std::exchange(results_[slot], {});
      if (affordable && slot != kNoSlot) set_constant(slot, std::move(result));
    }
    return affordable;
  }

  void add_branch(const NodeProto& node, const char* attribute, const std::vector<Slot>& results) {
    const GraphProto& graph = *node.find(attribute)->graph;
    if (!graph.inputs.empty() || graph.outputs.size() != results.size()) {
      fail_on_input(node_label(node), ": its ", attribute, " must have no input and ", results.size(), " outputs");
    }
    add_initializers(graph);
    for (const NodeProto& inner : graph.nodes) add_node(inner);
    for (std::size_t output = 0; output < results.size(); ++output) {
      const Slot given = slot_named(graph.outputs[output].name, node_label(node));
      out_.entries.push_back({standard_node("Identity", {given}, {results[output]}), nullptr, true});
    }
    scopes_.pop_back();
  }

  // Both branches give the same slots.
  void add_branches(Translation::Entry entry) {
    using Marker = Translation::Entry::Marker;
    const NodeProto& node = *entry.source;
    if (node.find("then_branch") == nullptr || node.find("else_branch") == nullptr)
      fail_on_input(node_label(node), ": it needs two branches");
    std::vector<Slot> results;
    while (results.size() < node.outputs.size()) results.push_back(new_slot(""));
    entry.step.outputs = results;
    entry.marker = Marker::then_branch;
    out_.entries.push_back(std::move(entry));
    add_branch(node, "then_branch", results);
    out_.entries.push_back({{}, nullptr, true, Marker::else_branch});
    add_branch(node, "else_branch", results);
    end_branches(node, results);
  }

  // What a loop gathers in no turn at all has the type that its body declares.
  Slot nothing_gathered(const ValueInfo& declared) {
    TensorProto empty{"", holding_dtype(declared.type) ? declared.type : Element::f32, {0}};
    for (const Dimension& axis : declared.shape) empty.dims.push_back(std::max<std::int64_t>(axis.extent, 0));
    return add_stored(new_slot(""), empty);
  }

  void add_loop(Translation::Entry entry) {
    const NodeProto& node = *entry.source;
    if (node.find("body") == nullptr) fail_on_input(node_label(node), ": it needs a body");
    const GraphProto& body = *node.find("body")->graph;
    const std::size_t flags = entry.is("Loop") ? 1 : 0;
    for (const AttributeProto& attribute : node.attributes) {
      if (attribute.graph == nullptr) entry.step.attributes.push_back(attribute);
    }
    const std::size_t uncarried = entry.is("SequenceMap")
                                      ? body.inputs.size()
                                      : static_cast<std::size_t>(entry.step.integer_or("num_scan_inputs", 2));
    if (body.inputs.size() != std::max(entry.step.inputs.size(), 2 * flags) || uncarried > body.inputs.size() ||
        body.outputs.size() < flags + std::max(node.outputs.size(), body.inputs.size() - uncarried)) {
      fail_on_input(node_label(node), ": its body does not fit its inputs and outputs");
    }
    std::vector<Slot> results;
    while (results.size() + flags < body.outputs.size()) results.push_back(new_slot(""));
    entry.step.outputs = results;
    entry.marker = Translation::Entry::Marker::body;
    out_.entries.push_back(std::move(entry));

    add_initializers(body);
    Node first = standard_node(":arguments", {}, {}), last = standard_node(":results", {}, {});
    for (const ValueInfo& input : body.inputs) first.outputs.push_back(define(input.name));
    for (std::size_t at = flags + body.inputs.size() - uncarried; at < body.outputs.size(); ++at)
      first.inputs.push_back(nothing_gathered(body.outputs[at]));
    out_.entries.push_back({std::move(first), &node, true});
    for (const NodeProto& inner : body.nodes) add_node(inner);
    for (const ValueInfo& output : body.outputs) last.inputs.push_back(slot_named(output.name, node_label(node)));
    last.label = node_label(node);
    out_.entries.push_back({std::move(last), &node, true});
    scopes_.pop_back();
    results.resize(node.outputs.size());
    end_branches(node, results);
  }

  void end_branches(const NodeProto& node, const std::vector<Slot>& results) {
    out_.entries.push_back({{}, nullptr, true, Translation::Entry::Marker::end});
    for (std::size_t output = 0; output < results.size(); ++output) {
      const std::string& name = node.outputs[output];
      if (!name.empty() && !scopes_.back().emplace(name, results[output]).second) {
        fail_on_input("two values are named ", excerpt(name));
      }
    }
  }

  Translation& out_;
  Graph& graph_;
  std::vector<std::map<std::string, Slot>> scopes_;
  std::vector<GraphValue> results_;  // of the step that is being folded
  std::int64_t allowance_ = kFoldingAllowance;
};

}  // namespace

std::string node_label(const NodeProto& node) {
  const std::string op = excerpt(node.domain.empty() ? node.op : node.domain + '.' + node.op);
  const std::string plain = op.substr(1, op.size() - 2);
  if (!node.name.empty()) return plain + " node " + excerpt(node.name);
  return plain + " node" + (node.outputs.empty() ? "" : " that gives " + excerpt(node.outputs[0]));
}

GraphValue constant_value(const TensorProto& tensor) {
  const ErrorSubject subject("tensor " + excerpt(tensor.name));
  StoredLayout layout;
  layout.type = tensor.type == Element::f64 ? StoredType::f64 : stored_type_of(holding_dtype(tensor.type).value());
  for (const std::int64_t extent : tensor.dims) {
    if (extent < 0) fail_on_input("it has an axis of extent ", extent);
    layout.add_axis(static_cast<std::uint64_t>(extent));
  }
  GraphValue constant;
  constant.four_bits = element_bits(tensor.type) == 4;
  const LoadedArray array =
      load_array(layout, constant.four_bits ? widened_nibbles(tensor.data, layout.bytes(), tensor.type == Element::i4)
                                            : tensor.data);
  // A copy notes the range of indices, so that they can be checked without a read.
  const bool may_index = array.dtype == DType::i32 || array.dtype == DType::i64;
  constant.tensor = may_index ? from_memory(array.bytes.data, array.shape, array.dtype)
                              : wrap_memory(array.bytes.data, array.shape, array.dtype, array.bytes.owner);
  return constant;
}

void Translation::translate(const GraphProto& main) { Translator(*this).translate_main(main); }

void Translation::prune() {
  for (Named& value : values) value.uses = 0;
  for (const Slot slot : graph.output_slots) ++values[slot].uses;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    const Node& step = entry->step;
    entry->dead = entry->marker == Entry::Marker::none && !entry->is(":arguments") && !entry->is(":results") &&
                  std::none_of(step.outputs.begin(), step.outputs.end(),
                               [&](Slot slot) { return slot != kNoSlot && values[slot].uses != 0; });
    if (!entry->runs()) continue;
    for (const Slot slot : step.inputs) ++values[slot].uses;
  }
}

void Translation::release_defaults() {
  for (Entry& entry : entries) {
    if (!entry.folded || !values[entry.step.outputs[0]].replaceable) continue;
    entry.folded = false;
    graph.constants[entry.step.outputs[0]] = {};
  }
  prune();
  for (DefaultInput& input : std::exchange(graph.defaults, {})) {
    if (values[input.slot].replaceable && values[input.slot].uses != 0) graph.defaults.push_back(std::move(input));
  }
}

const Translation::Entry* Translation::producer(Slot slot, const char* op) const {
  const std::size_t index = values[slot].producer;
  return index != kNone && entries[index].is(op) ? &entries[index] : nullptr;
}

const Translation::Entry* Translation::sole_producer(Slot slot, const char* op) const {
  const Entry* entry = producer(slot, op);
  return entry != nullptr && entry->runs() && values[slot].uses == 1 ? entry : nullptr;
}

}  // namespace torshq::detail::onnx
