#include "graph/graph.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "base/bytes.hpp"
#include "graph/attention_nodes.hpp"
#include "graph/node_call.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/view_ops.hpp"
#include "ops/shape/views.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

bool is_same_number(Scalar a, Scalar b) {
  return a.integer() == b.integer() && a.real() == b.real() && std::signbit(a.real()) == std::signbit(b.real());
}

Tensor tensor_of_numbers(const Numbers& numbers, Device device) {
  const std::vector<Scalar>& values = numbers.values;
  if (std::all_of(values.begin(), values.end(), [&](Scalar value) { return is_same_number(value, values[0]); })) {
    return full(numbers.shape, values.empty() ? 0 : values[0], numbers.dtype, device);
  }
  std::vector<float> reals;
  Integers integers;
  for (const Scalar value : values) {
    reals.push_back(static_cast<float>(value.real()));
    integers.push_back(value.integer());
  }
  return in_dtype(
      is_floating(numbers.dtype) ? tensor(reals, numbers.shape, device) : index_tensor(integers, numbers.shape, device),
      numbers.dtype);
}

// Any float stands for another, and any integer for an i32, an i64 or a mask.
Tensor accepted_input(const char* title, const ModelPort& info, const Tensor& given) {
  if (!given.defined()) fail(title, ": the input ", excerpt(info.name), " is undefined");
  const bool holds_codes = info.dtype == DType::i8 || info.dtype == DType::u8;
  const Shape& shape = peek_shape(given);
  bool fits = holds_codes ? given.dtype() == info.dtype : is_floating(given.dtype()) == is_floating(info.dtype);
  fits = fits && (!info.has_shape || shape.size() == info.shape.size());
  for (std::size_t axis = 0; fits && axis < info.shape.size(); ++axis) {
    fits = info.shape[axis] < 0 || info.shape[axis] == shape[static_cast<int>(axis)];
  }
  if (!fits) {
    fail(title, ": the input ", excerpt(info.name), " must be ", info.dtype, ' ', declared_shape_text(info),
         ", but is ", given.dtype(), ' ', shape);
  }
  return in_dtype(given, info.dtype);
}

template <class Nodes, class Visit>
void visit_in_order(Nodes& nodes, const Visit& visit) {
  for (auto& node : nodes) {
    visit(node);
    for (auto& branch : node.branches) visit_in_order(branch, visit);
  }
}

// What must outlast a turn of a loop: the values that its body reads from around it, and the body's results.
std::vector<Slot> slots_held_by(const std::vector<Node>& body) {
  std::vector<Slot> held = body.back().inputs;
  std::set<Slot> own;
  visit_in_order(body, [&](const Node& node) {
    for (const Slot slot : node.inputs) {
      if (own.count(slot) == 0) held.push_back(slot);
    }
    own.insert(node.outputs.begin(), node.outputs.end());
  });
  return held;
}

// From the last node back. Both branches of an If give its outputs, so they are never unmarked.
void keep_needed(std::vector<Node>& nodes, const std::vector<GraphValue>& constants, std::vector<bool>& needed) {
  std::vector<Node> kept;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    bool matters = node->outputs.empty() || node->counts_pieces() || node->is(":arguments");
    for (const Slot slot : node->outputs) matters = matters || (slot != kNoSlot && needed[slot]);
    if (!matters) continue;
    node->last_uses.clear();
    const auto touch = [&](Slot slot) {
      if (!needed[slot] && !constants[slot].present()) node->last_uses.push_back(slot);
      needed[slot] = true;
    };
    for (const Slot slot : node->outputs) touch(slot);
    for (const Slot slot : node->inputs) touch(slot);
    for (const SizeLink& link : node->sizes) touch(link.value);
    for (const Slot slot : node->has_body() ? slots_held_by(node->branches[0]) : std::vector<Slot>()) touch(slot);
    for (auto branch = node->branches.rbegin(); branch != node->branches.rend(); ++branch)
      keep_needed(*branch, constants, needed);
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  nodes = std::move(kept);
}

}  // namespace

std::string declared_shape_text(const ModelPort& info) {
  std::string extents;
  for (std::size_t axis = 0; axis < info.shape.size(); ++axis) {
    const std::string& name = info.axis_names[axis];
    extents += text(axis == 0 ? "" : ", ", info.shape[axis] >= 0 ? text(info.shape[axis]) : name.empty() ? "?" : name);
  }
  return "[" + extents + "]";
}

Scalar held_as(DType dtype, Scalar value) {
  if (dtype == DType::boolean) return value.real() != 0 ? 1 : 0;
  if (is_floating(dtype)) return static_cast<float>(value.real());
  std::int64_t whole = value.integer();
  if (!value.is_integer() && !std::isnan(value.real())) {
    const double real = value.real();
    whole = real >= 0x1p63 ? INT64_MAX : static_cast<std::int64_t>(std::max(real, -0x1p63));
  }
  return dtype == DType::i32 ? static_cast<std::int32_t>(whole) : whole;
}

GraphValue known_value(Numbers numbers) { return {{}, std::make_shared<Numbers>(std::move(numbers))}; }

Tensor tensor_on(Device device, const GraphValue& operand) {
  if (!operand.tensor.defined()) return operand.known != nullptr ? tensor_of_numbers(*operand.known, device) : Tensor();
  // A quantized model may run on another device than the model that it wraps, whose constants stay behind.
  // A weight that is a shape alone stays too: its layers know it by its buffer.
  return operand.tensor.device() == device || is_placeholder(operand.tensor) ? operand.tensor
                                                                             : operand.tensor.to(device);
}

std::vector<Scalar> read_numbers(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) {
    const std::vector<float> reals = tensor.to_vector();
    return {reals.begin(), reals.end()};
  }
  const Integers integers = tensor.to_vector<std::int64_t>();
  return {integers.begin(), integers.end()};
}

bool Node::is(const char* standard_name) const {
  return standard != nullptr && std::strcmp(standard->name, standard_name) == 0;
}

bool Node::has_body() const {
  return branches.size() == 1 && branches[0].size() > 1 && branches[0].front().is(":arguments") &&
         branches[0].back().is(":results");
}

bool Node::counts_pieces() const {
  const SplitOp* split = op != nullptr ? op->as<SplitOp>() : nullptr;
  return split != nullptr && split->by != SplitOp::By::sizes && split->by != SplitOp::By::parts;
}

std::string Node::described() const {
  if (!label.empty()) return label;
  const char* kind = standard != nullptr ? standard->name + (standard->name[0] == ':' ? 1 : 0) : op->name();
  return text(kind, " node", name.empty() ? "" : " " + excerpt(name),
              path.value_or("").empty() ? "" : " of " + excerpt(path.value_or("")));
}

const Attribute* Node::find(const std::string& attribute) const {
  for (const Attribute& candidate : attributes) {
    if (candidate.name == attribute) return &candidate;
  }
  return nullptr;
}

std::int64_t Node::integer_or(const char* attribute, std::int64_t otherwise) const {
  const Attribute* found = find(attribute);
  return found != nullptr ? found->integers[0] : otherwise;
}

float Node::real_or(const char* attribute, float otherwise) const {
  const Attribute* found = find(attribute);
  return found != nullptr ? static_cast<float>(found->reals[0]) : otherwise;
}

Node standard_node(const char* name, std::vector<Slot> inputs, std::vector<Slot> outputs, Attributes attributes) {
  return {nullptr, find_standard_op(name), std::move(inputs), std::move(outputs), std::move(attributes)};
}

std::vector<ValueType> types_of(const Tensors& tensors) {
  std::vector<ValueType> types;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) return {};
    types.push_back({peek_shape(tensor), tensor.dtype()});
  }
  return types;
}

Tensors symbolic_tensors(const std::vector<ValueType>& types, Device device) {
  Tensors tensors;
  for (const ValueType& type : types) {
    check_extents("an input", type.shape);
    Value value = pending_value(type.shape, type.dtype, device_state(device));
    value.buffer->state = Buffer::State::computed;
    value.buffer->symbolic = true;
    tensors.push_back(TensorAccess::make(std::move(value)));
  }
  return tensors;
}

Graph::Graph() : constants(1) {}
Graph::Graph(const Graph& other) = default;
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Slot Graph::add_slot(GraphValue constant) {
  constants.push_back(std::move(constant));
  return constants.size() - 1;
}

Slot Graph::add_number(std::int64_t value) { return add_slot(known_value({DType::i64, {1}, {value}})); }

void Graph::finish() {
  std::vector<bool> needed(constants.size());
  needed[kNoSlot] = true;
  for (const Slot slot : output_slots) needed[slot] = true;
  for (const DefaultInput& input : defaults) needed[input.slot] = true;
  keep_needed(nodes, constants, needed);
  for (Slot slot = 0; slot < constants.size(); ++slot) {
    if (!needed[slot]) constants[slot] = {};
  }
}

void Graph::move_to(Device target) {
  const AsideScope aside;
  for (GraphValue& constant : constants) {
    const Tensor& held = constant.tensor;
    if (!held.defined() || TensorAccess::identity(held)->role != Role::result || is_placeholder(held)) continue;
    if (held.device() != target) constant.tensor = snapshot(lasting(held.to(target)));
  }
  // What layers share, they go on sharing. The old forms are held so that no address comes twice.
  std::map<std::shared_ptr<const IntegerForm>, std::shared_ptr<const IntegerForm>> forms;
  std::map<const PackedWeights*, std::shared_ptr<const PackedWeights>> weights;
  visit_nodes([&](Node& node) {
    for (LayerUse& use : node.layers) {
      if (use.form->is_on(target)) continue;
      std::shared_ptr<const IntegerForm>& moved = forms[use.form];
      std::shared_ptr<const PackedWeights>& packed = weights[use.form->weights.get()];
      if (packed == nullptr && use.form->weights != nullptr) packed = use.form->weights->to(target);
      if (moved == nullptr) moved = use.form->to(target, packed);
      use.form = moved;
    }
  });
  device = target;
}

void Graph::visit_nodes(FunctionRef<void(Node&)> visit) { visit_in_order(nodes, visit); }
void Graph::visit_nodes(FunctionRef<void(const Node&)> visit) const { visit_in_order(nodes, visit); }

std::vector<const LayerUse*> Graph::layers() const {
  std::vector<const LayerUse*> found;
  std::set<const IntegerForm*> seen;
  visit_nodes([&](const Node& node) {
    for (const LayerUse& use : node.layers) {
      if (seen.insert(use.form.get()).second) found.push_back(&use);
    }
  });
  return found;
}

Tensors Graph::run(const Tensors& given, bool knows_scalars) const {
  if (given.size() != inputs.size() && given.size() != inputs.size() + defaults.size()) {
    std::string names;
    for (const ModelPort& input : inputs) names += (names.empty() ? "" : ", ") + excerpt(input.name);
    fail(title, ": it takes ", inputs.size(), " inputs (", names, "), but was given ", given.size());
  }
  bool quantized = false;
  visit_nodes(
      [&](const Node& node) { quantized = quantized || !node.layers.empty() || attention_bits_of(node).any(); });
  const ExactScope exact(quantized);
  const DeferScope defer;
  std::vector<GraphValue> values(constants.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    GraphValue& value = values[input_slots[index]];
    value.tensor = accepted_input(title, inputs[index], given[index]);
    if (!knows_scalars || !is_scalar_switch(value_of(given[index]))) continue;
    const Override is_in_the_key(graph_thread().host_reads, graph_thread().host_reads);
    value = known_value({value.dtype(), {}, read_numbers(value.tensor)});
  }
  for (std::size_t index = inputs.size(); index < given.size(); ++index) {
    if (!given[index].defined()) continue;
    const DefaultInput& input = defaults[index - inputs.size()];
    const Tensor value = accepted_input(title, input.port, given[index]);
    values[input.slot].tensor = input.transposed ? transpose(value, 0, 1) : value;
  }
  const Device home = inputs.empty() ? device : given[0].device();
  run_nodes(*this, nodes, values, home);
  Tensors results;
  for (const Slot slot : output_slots) {
    results.push_back(tensor_on(home, values[slot].present() ? values[slot] : constants[slot]));
    if (!results.back().defined() && slot != kNoSlot) fail(title, ": output ", results.size() - 1, " is not a tensor");
  }
  values.clear();
  defer.finish();
  return results;
}

std::vector<ValueType> Graph::types_for(const Tensors& given) const {
  const AsideScope aside;
  const ModeScope deferred(Mode::deferred);
  std::vector<GraphValue> values = constants;
  for (std::size_t index = 0; index < given.size(); ++index) values[input_slots[index]].tensor = given[index];
  for (const Node& node : nodes) NodeCall(*this, node, values, device).run();
  std::vector<ValueType> types;
  for (const GraphValue& value : values)
    types.push_back(value.present() && value.items == nullptr ? ValueType{value.shape(), value.dtype()} : ValueType());
  return types;
}

}  // namespace torshq::detail
