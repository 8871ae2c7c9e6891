#include "graph/node_call.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/out_of_memory.hpp"
#include "graph/layer_site.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation_ops.hpp"
#include "ops/shape/views.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// It names its node.
struct NodeError : Error {
  using Error::Error;
};

// While it lives, a node's quantized layers run in place of their float ops.
class NodeLayers final : Interceptor {
 public:
  NodeLayers(const Node& node, Device device)
      : node_(node),
        device_(device),
        outer_(op_hooks().interceptor),
        installed_(op_hooks().interceptor, static_cast<Interceptor*>(this)) {}

 private:
  bool intercept(const Op& op, Span<Tensor> inputs, Results& results) override {
    for (const LayerUse& use : node_.layers) {
      if (!is_layer_of(use, op, inputs)) continue;
      // A quantized model may run on another device than the model that it wraps, whose layers stay behind.
      results.push_back(use.form->is_on(device_) ? run_layer_use(use, op, inputs)
                                                 : run_layer(use.form->to(device_), op, inputs));
      return true;
    }
    return outer_ != nullptr && outer_->intercept(op, inputs, results);
  }
  bool treats_turns_alike() const override { return outer_ == nullptr || outer_->treats_turns_alike(); }

  const Node& node_;
  Device device_;
  Interceptor* outer_;
  Override<Interceptor*> installed_;
};

}  // namespace

const StandardOp* find_standard_op(const std::string& name) {
  for (const auto table :
       {pointwise_standard_ops, reduction_standard_ops, shape_standard_ops, indexing_standard_ops, layer_standard_ops,
        sequence_standard_ops, control_standard_ops, selection_standard_ops, sampling_standard_ops, window_standard_ops,
        signal_standard_ops, attention_standard_ops, quantization_standard_ops}) {
    for (const StandardOp& spec : table()) {
      if (name == spec.name) return &spec;
    }
  }
  return nullptr;
}

void run_nodes(const Graph& graph, const std::vector<Node>& nodes, std::vector<GraphValue>& values, Device device) {
  for (const Node& node : nodes) {
    NodeCall(graph, node, values, device).run();
    for (const Slot slot : node.last_uses) values[slot] = {};
  }
}

void NodeCall::run() {
  const Override<const Module*> issuer(op_hooks().module, node.module != nullptr ? node.module : op_hooks().module);
  const Override<const Node*> running(op_hooks().node, &node);
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    issue();
  } catch (const OutOfMemory& error) {
    fail_for_memory(ErrorSubject::prefix(), node.described(), ": ", error.what());
  } catch (const NodeError&) {
    throw;  // from a branch
  } catch (const Error& error) {
    throw NodeError(text(ErrorSubject::prefix(), node.described(), ": ", error.what()));
  }
#else
  issue();
#endif
}

void NodeCall::issue() {
  std::optional<NodeLayers> layers;
  if (!node.layers.empty()) layers.emplace(node, device);
  node.standard != nullptr ? node.standard->run(*this) : issue_own_op();
}

void NodeCall::issue_own_op() {
  std::unique_ptr<Op> changed;
  if (!node.sizes.empty()) {
    Fields sized(node.attributes);
    for (const SizeLink& link : node.sizes) {
      const Numbers* size = (values_[link.value].present() ? values_ : graph_.constants)[link.value].known.get();
      if (size == nullptr || size->values.size() != 1) fail("its ", link.attribute, " is not a known number");
      Attribute& attribute =
          sized.attributes()[static_cast<std::size_t>(node.find(link.attribute) - node.attributes.data())];
      if (attribute.reals.empty()) {
        attribute.integers[link.element] = size->values[0].integer();
      } else {
        attribute.reals[link.element] = size->values[0].real();
      }
    }
    changed = node.op->clone();
    changed->fields(sized);
  }
  if (const FillOp* fill = node.op->as<FillOp>(); fill != nullptr && fill->device != device) {
    if (changed == nullptr) changed = fill->clone();
    static_cast<FillOp&>(*changed).device = device;
  }
  SmallVector<Tensor, 5> operands;
  for (std::size_t position = 0; position < input_count(); ++position) operands.push_back(input(position));
  Results results = apply_op(changed != nullptr ? *changed : *node.op, operands);
  if (results.size() != node.outputs.size()) {
    fail("the model's forward() cut an axis into ", node.outputs.size(),
         " pieces when it was saved, and this size gives ", results.size());
  }
  for (std::size_t output = 0; output < results.size(); ++output) give(std::move(results[output]), output);
}

const GraphValue& NodeCall::operand(std::size_t position) const {
  const GraphValue& value = any_operand(position);
  if (value.items != nullptr) fail("input ", position, " must be a tensor, but is a sequence");
  return value;
}

const GraphValue& NodeCall::any_operand(std::size_t position) const {
  const Slot slot = node.input(position);
  return values_[slot].present() ? values_[slot] : graph_.constants[slot];
}

Tensors NodeCall::inputs() const {
  Tensors all;
  for (std::size_t position = 0; position < input_count(); ++position) all.push_back(input(position));
  return all;
}

std::vector<Scalar> NodeCall::numbers(std::size_t position) const {
  if (!has(position)) return {};
  return known(position) != nullptr ? known(position)->values : read_numbers(operand(position).tensor);
}

Integers NodeCall::integers(std::size_t position) const {
  Integers all;
  for (const Scalar value : numbers(position)) {
    if (!value.is_integer()) fail("input ", position, " must hold integers, but is ", dtype(position));
    all.push_back(value.integer());
  }
  return all;
}

Scalar NodeCall::number(std::size_t position, Scalar otherwise) const {
  if (!has(position)) return otherwise;
  if (shape(position).numel() != 1) fail("input ", position, " must be one number, but has shape ", shape(position));
  return numbers(position)[0];
}

std::string NodeCall::string(const char* attribute, const char* otherwise) const {
  const Attribute* found = node.find(attribute);
  return found != nullptr ? found->strings[0] : otherwise;
}

Integers NodeCall::list(const char* attribute, Integers otherwise) const {
  if (const Attribute* found = node.find(attribute)) return found->integers;
  return otherwise;
}

Integers NodeCall::list_or_input(const char* attribute, std::size_t position) const {
  return has(position) ? integers(position) : list(attribute);
}

int NodeCall::axis(std::int64_t otherwise) const { return axis_among(integer("axis", otherwise), shape(0).rank()); }

void NodeCall::give(GraphValue result, std::size_t output) {
  if (wants(output)) values_[node.outputs[output]] = std::move(result);
}

std::int64_t index_from_front(std::int64_t index, std::int64_t extent) {
  if (index < -extent || index >= extent) fail("there is no index ", index, " among ", extent);
  return index < 0 ? index + extent : index;
}

Tensor indices_from_front(const Tensor& indices, std::int64_t extent) {
  const Buffer& given = *value_of(indices).buffer;
  if (given.bounds && given.bounds->lo >= 0 && given.bounds->hi < extent) return indices;
  require_indices("gather", "the indices", value_of(indices), -extent, extent - 1);
  return with_bounds(where(indices < 0, indices + extent, indices), extent);
}

Tensor with_bounds(Tensor indices, std::int64_t extent) {
  Buffer& buffer = *value_of(indices).buffer;
  if (!buffer.symbolic) buffer.bounds = IntegerBounds{0, extent - 1};
  return indices;
}

Tensor product_of_any_dtype(const Tensor& a, const Tensor& b) {
  if (is_floating(a.dtype()) || is_floating(b.dtype())) return matmul(a, b);
  const Shape shape = MatmulOp::result_shape(a.shape(), b.shape());
  const Tensor columns = b.rank() == 1 ? b : unsqueeze(transpose(b, -2, -1), -3);
  return reshape(in_dtype(sum(unsqueeze(a, -2) * columns, -1), a.dtype()), shape);
}

int axis_among(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("there is no axis ", axis, " among ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> axes_among(const Integers& axes, int rank) {
  std::vector<int> positions;
  for (const std::int64_t axis : axes) {
    const int position = axis_among(axis, rank);
    if (std::count(positions.begin(), positions.end(), position) != 0) fail("axis ", axis, " is named twice");
    positions.push_back(position);
  }
  return positions;
}

int window_size(const char* what, std::int64_t value) {
  constexpr std::int64_t kLargest = 1 << 24;
  if (value < 0 || value > kLargest) fail(what, " must be from 0 to ", kLargest, ", not ", value);
  return static_cast<int>(value);
}

Shape checked_shape(const Integers& extents) {
  const Shape shape(extents);
  check_extents("shape", shape);
  return shape;
}

Shape shape_along(int axis, int rank) {
  Shape shape = {-1};
  while (shape.rank() < rank - axis) shape.push_back(1);
  return shape;
}

}  // namespace torshq::detail
