// From named values and nested graphs to numbered slots and one list of steps.
#include <algorithm>
#include <map>

#include "base/half.hpp"
#include "onnx/import/importer.hpp"

namespace torshq::detail::onnx {
namespace {

// Folding may make this many elements, and four for each that the file holds. What is larger is computed at each run.
constexpr std::int64_t kFoldingAllowance = 1 << 22;

// The value of a Constant or a ConstantOfShape.
TensorProto tensor_of_attribute(const AttributeProto& attribute) {
  using Kind = AttributeProto::Kind;
  if (attribute.kind == Kind::tensor) return *attribute.tensor;
  const bool is_real = attribute.kind == Kind::real || attribute.kind == Kind::reals;
  std::string bytes;
  if (is_real) {
    for (const float value : attribute.reals) append_little_endian(bytes, bit_cast<std::uint32_t>(value), 4);
  } else {
    for (const std::int64_t value : attribute.integers)
      append_little_endian(bytes, static_cast<std::uint64_t>(value), 8);
  }
  Integers dims;
  if (attribute.kind >= Kind::reals) dims.push_back(static_cast<std::int64_t>(bytes.size() / (is_real ? 4 : 8)));
  return make_tensor(attribute.name, is_real ? Element::f32 : Element::i64, dims, bytes.data(), bytes.size());
}

OnnxValueInfo public_info_of(const ValueInfo& value) {
  OnnxValueInfo info{value.name, dtype_of(value.type).value(), value.has_shape, {}, {}};
  for (const Dimension& dimension : value.shape) {
    info.shape.push_back(dimension.extent);
    info.axis_names.push_back(dimension.extent < 0 ? dimension.name : "");
  }
  return info;
}

class Translator {
 public:
  explicit Translator(Translation& translation) : out_(translation), program_(translation.program) { new_slot(""); }

  void translate_main(const GraphProto& graph) {
    add_initializers(graph);
    for (const ValueInfo& input : graph.inputs) {
      const auto found = scopes_.back().find(input.name);
      if (found != scopes_.back().end() && out_.is_constant(found->second)) continue;  // as older files list weights
      program_.inputs.push_back(public_info_of(input));
      program_.input_slots.push_back(define(input.name));
    }
    for (std::size_t position = 0; position < graph.nodes.size(); ++position) add_node(graph.nodes[position], position);
    for (const ValueInfo& output : graph.outputs) {
      program_.outputs.push_back(public_info_of(output));
      program_.output_slots.push_back(slot_named(output.name, "the graph"));
    }
  }

 private:
  bool in_branch() const { return scopes_.size() > 1; }

  Slot new_slot(const std::string& name) {
    out_.values.push_back({name});
    program_.constants.emplace_back();
    results_.emplace_back();
    return out_.values.size() - 1;
  }
  Slot define(const std::string& name) {
    const Slot slot = new_slot(in_branch() ? "" : name);
    if (!scopes_.back().emplace(name, slot).second) fail_on_input("two values are named ", excerpt(name));
    return slot;
  }
  Slot slot_named(const std::string& name, const std::string& reader) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
    }
    fail_on_input(reader, " needs ", excerpt(name), ", which nothing before it gives");
  }

  void set_constant(Slot slot, Operand value) {
    const Shape shape = value.shape();
    if (value.known == nullptr && shape.numel() <= Numbers::kMost) {
      value.known = std::make_shared<Numbers>(Numbers{value.dtype(), shape, read_numbers(value.tensor)});
    }
    program_.constants[slot] = std::move(value);
  }
  Slot add_stored(Slot slot, const TensorProto& tensor) {
    set_constant(slot, constant_operand(tensor));
    allowance_ += 4 * out_.constant_shape(slot).numel();
    return slot;
  }
  void add_initializers(const GraphProto& graph) {
    scopes_.emplace_back();
    for (const TensorProto& tensor : graph.initializers) add_stored(define(tensor.name), tensor);
  }

  void add_node(const NodeProto& node, std::size_t position) {
    Translation::Entry entry{{find_op_spec(node.op), node}, position};
    Step& step = entry.step;
    const std::string label = node_label(node);
    for (const std::string& name : node.inputs) step.inputs.push_back(name.empty() ? kNoSlot : slot_named(name, label));
    while (!step.inputs.empty() && step.inputs.back() == kNoSlot) step.inputs.pop_back();
    if (entry.is("If")) return add_branches(node, step.inputs[0]);
    if (entry.is("Constant") || entry.is("ConstantOfShape")) {
      for (const AttributeProto& value : node.attributes)
        step.inputs.push_back(add_stored(new_slot(""), tensor_of_attribute(value)));
    }
    for (const std::string& name : node.outputs) {
      step.outputs.push_back(name.empty() ? kNoSlot : define(name));
      if (!name.empty()) out_.values.back().producer = out_.entries.size();
    }
    entry.folded = is_foldable(entry) && fold(step);
    out_.entries.push_back(std::move(entry));
  }

  // A branch that is not taken may fail. The others here work on the host in proportion to what they are asked for.
  bool is_foldable(const Translation::Entry& entry) const {
    if (in_branch() && !entry.is("Constant")) return false;
    for (const char* op : {"Resize", "RNN", "GRU", "LSTM"}) {
      if (entry.is(op)) return false;
    }
    return std::all_of(entry.step.inputs.begin(), entry.step.inputs.end(),
                       [&](Slot slot) { return slot == kNoSlot || out_.is_constant(slot); });
  }

  bool fold(const Step& step) {
    Call(program_, step, results_, Device::cpu()).run();
    std::int64_t elements = 0;
    for (const Slot slot : step.outputs) {
      if (slot != kNoSlot) elements += std::min(results_[slot].shape().numel(), allowance_ + 1);
    }
    const bool affordable = elements <= allowance_;
    if (affordable) allowance_ -= elements;
    for (const Slot slot : step.outputs) {
      Operand result = std::exchange(results_[slot], {});
      if (affordable && slot != kNoSlot) set_constant(slot, std::move(result));
    }
    return affordable;
  }

  std::size_t add_marker(const NodeProto& node, Step::Flow flow, std::vector<Slot> inputs = {}) {
    Step step{nullptr, {node.op, {}, node.outputs, {}, node.name}, std::move(inputs)};
    step.flow = flow;
    out_.entries.push_back({std::move(step)});
    return out_.entries.size() - 1;
  }

  void add_branch(const NodeProto& node, const char* attribute, const std::vector<Slot>& results) {
    const GraphProto& graph = *node.find(attribute)->graph;
    if (!graph.inputs.empty() || graph.outputs.size() != results.size()) {
      fail_on_input(node_label(node), ": its ", attribute, " must have no input and ", results.size(), " outputs");
    }
    add_initializers(graph);
    for (const NodeProto& inner : graph.nodes) add_node(inner, Translation::kNone);
    for (std::size_t output = 0; output < results.size(); ++output) {
      const Slot given = slot_named(graph.outputs[output].name, node_label(node));
      out_.entries.push_back({{find_op_spec("Identity"), {"Identity"}, {given}, {results[output]}}});
    }
    scopes_.pop_back();
  }

  // Both branches give the same slots.
  void add_branches(const NodeProto& node, Slot condition) {
    std::vector<Slot> results;
    while (results.size() < node.outputs.size()) results.push_back(new_slot(""));
    const std::size_t test = add_marker(node, Step::Flow::jump_unless, {condition});
    add_branch(node, "then_branch", results);
    const std::size_t skip = add_marker(node, Step::Flow::jump);
    add_branch(node, "else_branch", results);
    out_.entries[test].step.target = skip + 1;
    out_.entries[skip].step.target = out_.entries.size();
    for (std::size_t output = 0; output < results.size(); ++output) {
      const std::string& name = node.outputs[output];
      if (!name.empty() && !scopes_.back().emplace(name, results[output]).second) {
        fail_on_input("two values are named ", excerpt(name));
      }
    }
  }

  Translation& out_;
  Program& program_;
  std::vector<std::map<std::string, Slot>> scopes_;
  std::vector<Operand> results_;  // of the step that is being folded
  std::int64_t allowance_ = kFoldingAllowance;
};

}  // namespace

void Translation::translate(const GraphProto& graph) { Translator(*this).translate_main(graph); }

void Translation::prune() {
  for (Named& value : values) value.uses = 0;
  for (const Slot slot : program.output_slots) ++values[slot].uses;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    const Step& step = entry->step;
    entry->dead = step.op != nullptr && std::none_of(step.outputs.begin(), step.outputs.end(), [&](Slot slot) {
                    return slot != kNoSlot && values[slot].uses != 0;
                  });
    if (!entry->runs()) continue;
    for (const Slot slot : step.inputs) ++values[slot].uses;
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
