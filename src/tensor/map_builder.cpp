#include "tensor/map_builder.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

const Value& first_operand(Span<const Value*> operands) {
  return **std::find_if(operands.begin(), operands.end(), [](const Value* operand) { return operand != nullptr; });
}

bool repeats_elements(const Layout& layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.strides[axis] == 0 && layout.shape[axis] > 1) return true;
  }
  return false;
}

Shape axes_in_order(int rank) {
  Shape order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

Expr in_float_lane(Expr value) { return in_integer_lane(value.type) ? cast(value, DType::f32) : value; }
Expr in_wide_integer_lane(Expr value) { return in_integer_lane(value.type) ? value : cast(value, DType::i64); }

}  // namespace

MapBuilder::MapBuilder(DeviceState& device, const Shape& shape) : task_(device), shape_(shape) {
  map().outer = shape.numel();
}

MapBuilder::MapBuilder(DeviceState& device, const Shape& shape, const Shape& order) : MapBuilder(device, shape) {
  if (!std::is_sorted(order.begin(), order.end())) order_ = order;
}

MapBuilder::MapBuilder(Span<const Value*> operands, AxisMask reduced)
    : task_(first_operand(operands).device()), shape_(first_operand(operands).shape()), reduced_(reduced) {
  for (const Value* operand : operands) {
    if (operand != nullptr && operand->shape() != shape_) {
      shape_ = broadcast_shapes(graph_thread().op, shape_, operand->shape());
    }
  }
  for (const Value* operand : operands) {
    if (operand == nullptr || operand->shape() != shape_) continue;
    if (operand->layout.is_dense()) break;
    if (repeats_elements(operand->layout)) continue;
    order_ = operand->layout.memory_order();
    break;
  }
  map().outer = shape_.numel();
  if (reduced_ != 0) arrange_reduction();
}

// The reduced axes must be neighbours, so they gather where the first of them lies.
void MapBuilder::arrange_reduction() {
  Shape before;
  Shape folded;
  Shape after;
  Map& extents = map();
  extents.outer = 1;
  for (const std::int64_t place : order_.empty() ? axes_in_order(shape_.rank()) : order_) {
    const int axis = static_cast<int>(place);
    const bool is_reduced = (reduced_ >> axis & 1U) != 0 && shape_[axis] != 1;
    (is_reduced ? folded : folded.empty() ? before : after).push_back(axis);
    (is_reduced ? extents.reduced : folded.empty() ? extents.outer : extents.inner) *= shape_[axis];
  }
  if (graph_thread().exact) {  // the order of a sum must not follow the strides
    folded = {};
    for (int axis = 0; axis < shape_.rank(); ++axis) {
      if ((reduced_ >> axis & 1U) != 0 && shape_[axis] != 1) folded.push_back(axis);
    }
  }
  order_ = joined(joined(before, folded), after);
}

Expr MapBuilder::emit(Opcode opcode, DType type, Span<Expr> operands, float lo, float hi) {
  auto& code = map().program.code;
  if (code.size() == Program::kMaxInstructions) fail(graph_thread().op, ": too many instructions for one kernel");
  Instruction& instruction = code.emplace_back();
  instruction.opcode = opcode;
  instruction.type = type;
  instruction.lo = lo;
  instruction.hi = hi;
  for (std::size_t place = 0; place < operands.size(); ++place)
    instruction.operands[place] = static_cast<Register>(operands[place].index);
  return {this, static_cast<Register>(code.size() - 1), type};
}

Expr MapBuilder::emit_slot(Opcode opcode, DType type, std::size_t slot) {
  const Expr result = emit(opcode, type, {});
  map().program.code.back().slot = static_cast<std::uint32_t>(slot);
  return result;
}

Expr MapBuilder::load(const Value& value) {
  Layout& layout = task_.inputs.emplace_back(value).layout;
  if (value.shape() != shape_) layout = layout.broadcast_to(shape_);
  if (!order_.empty()) layout = layout.permuted(order_);
  return emit_slot(Opcode::load, value.dtype, task_.inputs.size() - 1);
}

Expr MapBuilder::constant(Scalar value, DType type) {
  if (type != DType::f32 && type != DType::i64) {
    return cast(constant(value, value.is_integer() && !is_floating(type) ? DType::i64 : DType::f32), type);
  }
  if (type == DType::i64 && !value.is_integer() && !(value.real() > -0x1p63 && value.real() < 0x1p63)) {
    fail(graph_thread().op, ": ", value.real(), " does not fit in i64");
  }
  Constant& slot = task_.constants.emplace_back();
  if (type == DType::f32) {
    slot.real = static_cast<float>(value.real());
  } else {
    slot.integer = value.is_integer() ? value.integer() : static_cast<std::int64_t>(value.real());
  }
  return emit_slot(Opcode::constant, type, task_.constants.size() - 1);
}

Expr MapBuilder::position() { return emit(Opcode::index, DType::i64, {}); }

Expr MapBuilder::uniform(std::uint64_t key) {
  task_.constants.emplace_back().integer = static_cast<std::int64_t>(key);
  return emit_slot(Opcode::uniform, DType::f32, task_.constants.size() - 1);
}

Value MapBuilder::add_output(Expr value, Fold kind, const Shape& shape) {
  map().program.stores.push_back({static_cast<Register>(value.index), kind});
  Value output = order_.empty()
                     ? pending_value(shape, value.type, *task_.device)
                     : pending_value(Layout{shape, shape, 0}.permuted(order_).shape, value.type, *task_.device);
  task_.outputs.emplace_back(output);
  if (!order_.empty()) output.layout = output.layout.permuted(inverse_order(order_));
  return output;
}

Value MapBuilder::store(Expr value) { return add_output(value, Fold::none, shape_); }

Value MapBuilder::fold(Expr value, Fold kind) {
  const bool accumulates = kind == Fold::sum || kind == Fold::product;
  if (accumulates) value = cast(value, is_floating(value.type) ? DType::f32 : DType::i64);
  map().exact |= graph_thread().exact && accumulates && value.type == DType::f32;
  Shape kept = shape_;
  for (int axis = 0; axis < kept.rank(); ++axis) {
    if ((reduced_ >> axis & 1U) != 0) kept[axis] = 1;
  }
  return add_output(value, map().reduced == 1 ? Fold::none : kind, kept);
}

Expr cast(Expr value, DType type) { return value.type == type ? value : value.map->emit(Opcode::cast, type, {value}); }

Expr unary(Opcode opcode, Expr a) {
  if (!is_floating(a.type) && (opcode == Opcode::neg || opcode == Opcode::abs || opcode == Opcode::sign)) {
    return a.map->emit(opcode, DType::i64, {in_wide_integer_lane(a)});
  }
  return a.map->emit(opcode, DType::f32, {in_float_lane(a)});
}

Expr binary(Opcode opcode, Expr a, Expr b) {
  const bool compares = opcode >= Opcode::equal;
  const bool is_integral = !is_floating(a.type) && !is_floating(b.type) && opcode != Opcode::pow;
  // Bytes and booleans compare exactly as floats, in the faster lane.
  if (is_integral && (!compares || in_integer_lane(a.type) || in_integer_lane(b.type))) {
    return a.map->emit(opcode, compares ? DType::boolean : DType::i64,
                       {in_wide_integer_lane(a), in_wide_integer_lane(b)});
  }
  return a.map->emit(opcode, compares ? DType::boolean : DType::f32, {in_float_lane(a), in_float_lane(b)});
}

Expr choose(Expr condition, Expr a, Expr b) {
  if (in_integer_lane(condition.type)) condition = cast(condition, DType::boolean);
  if (a.type == b.type) return a.map->emit(Opcode::select, a.type, {condition, a, b});
  if (is_floating(a.type) || is_floating(b.type)) {
    return a.map->emit(Opcode::select, DType::f32, {condition, in_float_lane(a), in_float_lane(b)});
  }
  return a.map->emit(Opcode::select, DType::i64, {condition, in_wide_integer_lane(a), in_wide_integer_lane(b)});
}

Expr clip(Expr value, float lo, float hi) {
  return value.map->emit(Opcode::clip, DType::f32, {in_float_lane(value)}, lo, hi);
}

Expr constant_like(Expr beside, Scalar value) {
  return beside.map->constant(value, value.is_integer() && !is_floating(beside.type) ? DType::i64 : DType::f32);
}

}  // namespace torshq::detail
