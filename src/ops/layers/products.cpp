#include "ops/layers/products.hpp"

#include <atomic>

#include "ops/layers/layer_ops.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_draft.hpp"
#include "plan/queue.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

std::atomic<MatmulPrecision> chosen_matmul_precision{MatmulPrecision::f32};

Shape batch_axes(const Shape& shape) { return sub_shape(shape, 0, shape.rank() - 2); }
Shape as_rows(const Shape& shape) { return {sub_shape(shape, 0, shape.rank() - 1).numel(), shape[-1]}; }
// A vector on the left is a row, and on the right a column.
Shape as_left_matrix(const Shape& shape) { return shape.rank() == 1 ? Shape{1, shape[0]} : shape; }
Shape as_right_matrix(const Shape& shape) { return shape.rank() == 1 ? Shape{shape[0], 1} : shape; }

Shape product_shape(const Shape& a, const Shape& b) {
  return joined(broadcast_shapes("matmul", batch_axes(a), batch_axes(b)), {a[-2], b[-1]});
}

// Both are matrices or batches of them.
Value matrix_product(const Value& a, const Value& b, const Value& bias) {
  const Matmul kernel{matmul_precision(), {}, graph_thread().exact};
  const bool widens =
      !a.device().backend.half_matmul() || bias.present() || (kernel.exact && kernel.precision == MatmulPrecision::f32);
  const DType dtype = widens ? DType::f32 : a.dtype;
  const Shape shape = product_shape(a.shape(), b.shape());
  const bool keeps_half = shape.rank() == 2 && a.device().backend.half_weights() && !traces_for_c();
  KernelTask task(a.device(), kernel);
  for (const Matmul::Input position : {Matmul::kA, Matmul::kB}) {
    Value operand = position == Matmul::kB && keeps_half ? b : converted(position == Matmul::kA ? a : b, dtype);
    if (shape.rank() > 2) {
      operand.layout =
          operand.layout.broadcast_to(joined(batch_axes(shape), {operand.shape()[-2], operand.shape()[-1]}));
    }
    task.input(position, std::move(operand));
  }
  if (bias.present()) task.input(Epilogue::kBias, dense_f32(bias));
  const Value product = task.output(Epilogue::kValues, shape, dtype);
  task.submit();
  return converted(product, a.dtype);
}

Tensor with_shape(const Tensor& x, const Shape& shape) { return value_of(x).shape() == shape ? x : reshape(x, shape); }

}  // namespace

Shape MatmulOp::result_shape(const Shape& a, const Shape& b) {
  bool fits = !a.empty() && !b.empty() && a[-1] == b[b.rank() == 1 ? 0 : -2];
  for (int axis = -3; fits && axis >= -a.rank() && axis >= -b.rank(); --axis) {
    fits = a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1;
  }
  if (!fits) fail("matmul: shapes ", a, " and ", b, " cannot be multiplied");
  Shape shape = broadcast_shapes("matmul", batch_axes(a), batch_axes(b));
  if (a.rank() > 1) shape.push_back(a[-2]);
  if (b.rank() > 1) shape.push_back(b[-1]);
  check_extents("matmul", shape);
  return shape;
}

void MatmulOp::lower(Lowering& call) const {
  const Value& a = call.value(0);
  const Value& b = call.value(1);
  const Shape shape = result_shape(a.shape(), b.shape());
  require_same_dtype(call.op, a, b);
  require_floating(call.op, "the operands", a);
  // A batch times one matrix is one tall product.
  const Shape left = b.rank() <= 2 ? as_rows(a.shape()) : as_left_matrix(a.shape());
  const Value right = b.rank() == 1 ? reshaped(b, as_right_matrix(b.shape())) : b;
  call.give(reshaped(matrix_product(left == a.shape() ? a : reshaped(a, left), right, {}), shape));
}

void MatmulOp::derive(Derivation& step) const {
  const Shape right = as_right_matrix(step.shape(1));
  const Shape left = right.rank() == 2 ? as_rows(step.shape(0)) : as_left_matrix(step.shape(0));
  const Tensor grad = with_shape(step.grad(), product_shape(left, right));
  if (step.needs(0)) {
    const Tensor by_left = matmul(grad, transpose(with_shape(step.input(1), right), -1, -2));
    step.add(0, right.rank() == 2 ? with_shape(by_left, step.shape(0)) : by_left);
  }
  if (step.needs(1)) {
    const Tensor by_right = matmul(transpose(with_shape(step.input(0), left), -1, -2), grad);
    step.add(1, right.rank() == 2 ? with_shape(by_right, step.shape(1)) : by_right);
  }
}

Shape LinearOp::result_shape(const Shape& x, const Shape& weight, const Tensor& bias) {
  if (weight.rank() != 2 || x.empty() || x[-1] != weight[1]) {
    fail("linear: an input of shape ", x, " does not fit a weight of shape ", weight, ", which is [out, in]");
  }
  if (bias.defined() && value_of(bias).shape() != Shape{weight[0]}) {
    fail("linear: a bias of shape ", bias.shape(), " does not fit a weight of shape ", weight);
  }
  Shape shape = x;
  shape[-1] = weight[0];
  check_extents("linear", shape);
  return shape;
}

void LinearOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const Value& weight = call.value(1);
  const Shape shape = result_shape(x.shape(), weight.shape(), call.inputs[2]);
  for (const std::size_t held : {std::size_t{1}, std::size_t{2}}) {
    if (call.has(held) && (x.dtype != DType::f32 || !is_floating(call.value(held).dtype)))
      require_same_dtype(call.op, x, call.value(held));
  }
  require_floating(call.op, "the input", x);
  Value product = matrix_product(x.rank() == 2 ? x : reshaped(x, as_rows(x.shape())), weight.permuted({1, 0}),
                                 call.has(2) ? call.value(2) : Value{});
  product.layout = Layout::dense(shape);
  call.give(std::move(product));
}

void LinearOp::derive(Derivation& step) const {
  if (step.needs(0)) step.add(0, matmul(step.grad(), in_dtype(step.input(1), step.grad().dtype())));
  const Tensor rows = with_shape(step.grad(), as_rows(value_of(step.grad()).shape()));
  if (step.needs(1)) step.add(1, matmul(transpose(rows, 0, 1), with_shape(step.input(0), as_rows(step.shape(0)))));
  if (step.needs(2)) step.add(2, rows);
}

}  // namespace detail

Tensor matmul(const Tensor& a, const Tensor& b) { return apply_one(detail::MatmulOp(), {a, b}); }

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return apply_one(detail::LinearOp(), {x, weight, bias});
}

void set_matmul_precision(MatmulPrecision precision) { detail::chosen_matmul_precision = precision; }
MatmulPrecision matmul_precision() { return detail::chosen_matmul_precision.load(std::memory_order_relaxed); }

}  // namespace torshq
