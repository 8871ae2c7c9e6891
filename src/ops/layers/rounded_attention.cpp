#include "ops/layers/rounded_attention.hpp"

#include "ops/building_blocks.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/attention_ops.hpp"
#include "ops/layers/products.hpp"
#include "ops/shape/views.hpp"
#include "plan/queue.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {
namespace {

// The operands that both passes read, and outputs whose axes lie in memory as the query's do. Merging the heads of a
// result then moves nothing.
class RoundedAttentionTask {
 public:
  RoundedAttentionTask(const RoundedAttentionOp& op, Span<Tensor> inputs, bool gradient)
      : batch_(op.batch), task_(value_of(inputs[0]).device(), op.kernel) {
    const auto set = [&](RoundedAttention::Input position, const Value& operand, const Shape& matrix) {
      input(position, operand.viewed(operand.layout.broadcast_to(joined(batch_, {matrix[-2], matrix[-1]}))));
    };
    set(RoundedAttention::kQuery, value_of(inputs[0]), peek_shape(inputs[0]));
    set(RoundedAttention::kKey, value_of(inputs[1]), peek_shape(inputs[1]));
    set(RoundedAttention::kValue, value_of(inputs[3]), peek_shape(inputs[3]));
    if (inputs[2].defined())
      set(RoundedAttention::kMask, value_of(inputs[2]), {peek_shape(inputs[0])[-2], peek_shape(inputs[1])[-2]});

    RoundedAttention& kernel = *std::get_if<RoundedAttention>(&task_.kernel);
    kernel.gradient = gradient;
    const Shape& strides = task_.inputs[RoundedAttention::kQuery].layout.strides;
    int outer = batch_.rank();
    while (outer > 0 && strides[outer - 1] < strides[-2]) --outer;
    kernel.inner_axes = batch_.rank() - outer;
    for (int axis = 0; axis <= batch_.rank(); ++axis)
      order_.push_back(axis < outer ? axis : axis == outer ? batch_.rank() : axis - 1);
    order_.push_back(batch_.rank() + 1);
  }

  void input(std::size_t position, Value value) { task_.input(position, std::move(value)); }
  Value output(std::size_t position, std::int64_t rows, std::int64_t width, DType dtype) {
    const Shape in_memory = Layout::dense(joined(batch_, {rows, width})).permuted(order_).shape;
    return task_.output(position, in_memory, dtype).permuted(inverse_order(order_));
  }
  Value statistics(std::int64_t rows) {
    return task_.output(RoundedAttention::kStatistics, joined(batch_, {rows, 2}), DType::f32);
  }
  void submit() { task_.submit(); }

 private:
  Shape batch_, order_;
  KernelTask task_;
};

}  // namespace

DType RoundedAttentionOp::type_for(const Value& query, const Value& key, const Tensor& value) {
  // A few queries have few scores, and would leave most of a tile empty.
  constexpr std::int64_t kFewestQueries = 16;
  const auto fits = [](const Value& operand) {
    return operand.rank() >= 2 && operand.numel() > 0 && operand.shape()[-1] % RoundedAttention::kWidthUnit == 0 &&
           operand.shape()[-1] <= RoundedAttention::kWidest;
  };
  // A value that is a weight makes its product a layer, and a graph has no node for this op.
  if (!query.device().backend.rounded_attention() || !value.defined() || is_weight_operand(value) ||
      Tracer::active != nullptr || !fits(query) || !fits(key) || !fits(value_of(value)) ||
      query.shape()[-2] < kFewestQueries) {
    return DType::f32;
  }
  const MatmulPrecision precision = matmul_precision();
  if (graph_thread().exact && precision == MatmulPrecision::f32) return DType::f32;
  if (query.dtype == DType::f16 || query.dtype == DType::bf16) return query.dtype;
  return operand_type(precision);
}

void RoundedAttentionOp::lower(Lowering& call) const {
  const Value& query = call.value(0);
  RoundedAttentionTask task(*this, call.inputs, false);
  call.give(task.output(RoundedAttention::kResult, query.shape()[-2], call.value(3).shape()[-1], query.dtype));
  if (call.differentiated) call.keep(task.statistics(query.shape()[-2]));
  task.submit();
}

void RoundedAttentionOp::derive(Derivation& step) const {
  // A mask that learns needs the gradient of every score, so those are formed for as long as it takes.
  if (step.needs(2)) {
    const auto wide = [](const Tensor& x) { return x.to(DType::f32); };
    const Tensor weights =
        attention_weights(wide(step.input(0)), wide(step.input(1)), {step.input(2), kernel.causal, 0, kernel.scale});
    const Tensor by_weights = matmul(wide(step.grad()), transpose(wide(step.input(3)), -2, -1));
    add_gradient(step, 2, softmax_gradient(value_of(weights), value_of(by_weights), by_weights.rank() - 1, false));
  }
  RoundedAttentionTask task(*this, {step.input(0), step.input(1), step.input(2), step.input(3)}, true);
  task.input(RoundedAttention::kY, value_of(step.result(0)));
  task.input(RoundedAttention::kRowStatistics, value_of(step.field(0)));
  task.input(RoundedAttention::kYGradient, value_of(step.grad()));
  constexpr std::size_t kInputOf[RoundedAttention::kOutputs] = {0, 1, 3};
  Value gradients[RoundedAttention::kOutputs];
  for (std::size_t output = 0; output < RoundedAttention::kOutputs; ++output) {
    const Shape& shape = step.shape(kInputOf[output]);
    if (step.needs(kInputOf[output])) gradients[output] = task.output(output, shape[-2], shape[-1], DType::f32);
  }
  task.submit();
  for (std::size_t output = 0; output < RoundedAttention::kOutputs; ++output) {
    if (gradients[output].present()) add_gradient(step, kInputOf[output], gradients[output]);
  }
}

}  // namespace torshq::detail
