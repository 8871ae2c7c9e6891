// Writes a pointwise or reducing kernel as expressions.
//
//   MapBuilder map({&x, &scale});                    // their broadcast shape, in x's memory order
//   const Expr y = map.load(x) * map.load(scale) + 1;
//   Value result = map.store(y);
//   map.submit();
#pragma once
#include <cstdint>

#include "plan/task.hpp"
#include "tensor/scalar.hpp"

namespace torshq::detail {

class MapBuilder;

// A register. Arithmetic is in i64 if all operands are integers, and otherwise in f32.
struct Expr {
  MapBuilder* map;
  std::uint32_t index;
  DType type;
};

// Bit i stands for axis i.
using AxisMask = unsigned;

class MapBuilder : Pinned {
 public:
  // Positions run over `shape` in row-major order.
  MapBuilder(DeviceState& device, const Shape& shape);
  // Positions run over the axes in `order`, and results lie so in memory.
  MapBuilder(DeviceState& device, const Shape& shape, const Shape& order);
  // Over the operands' broadcast shape, in the memory order of the first that has that shape, so that a channels-last
  // image stays so. Null operands are skipped. fold() reduces the axes in `reduced`.
  explicit MapBuilder(Span<const Value*> operands, AxisMask reduced = 0);

  const Shape& shape() const { return shape_; }

  Expr load(const Value& value);  // broadcasts
  Expr constant(Scalar value, DType type = DType::f32);
  Expr position();                  // i64, in the order in which positions run
  Expr uniform(std::uint64_t key);  // in [0, 1)
  // Operands are taken as they are, so they must be in the lanes that the opcode asks for.
  Expr emit(Opcode opcode, DType type, Span<Expr> operands, float lo = 0, float hi = 0);

  Value store(Expr value);
  Value fold(Expr value, Fold kind);  // the reduced axes remain, with extent 1
  void submit() { task_.submit(); }

 private:
  Map& map() { return *std::get_if<Map>(&task_.kernel); }
  Expr emit_slot(Opcode opcode, DType type, std::size_t slot);
  Value add_output(Expr value, Fold kind, const Shape& shape);
  void arrange_reduction();

  KernelTask task_;
  Shape shape_;
  Shape order_;  // empty: row-major
  AxisMask reduced_ = 0;
};

Expr cast(Expr value, DType type);
Expr unary(Opcode opcode, Expr a);  // neg, abs and sign keep an integer's lane; the others give f32
Expr binary(Opcode opcode, Expr a, Expr b);
Expr choose(Expr condition, Expr a, Expr b);
Expr clip(Expr value, float lo, float hi);
// A constant in the lane of `beside`, or in f32 if it is a real number.
Expr constant_like(Expr beside, Scalar value);

#define TORSHQ_EXPR_OPERATOR(symbol, opcode, first, second)                                     \
  inline Expr operator symbol(Expr a, Expr b) { return binary(Opcode::opcode, first, second); } \
  inline Expr operator symbol(Expr a, Scalar b) { return a symbol constant_like(a, b); }        \
  inline Expr operator symbol(Scalar a, Expr b) { return constant_like(b, a) symbol b; }
TORSHQ_EXPR_OPERATOR(+, add, a, b)
TORSHQ_EXPR_OPERATOR(-, sub, a, b)
TORSHQ_EXPR_OPERATOR(*, mul, a, b)
TORSHQ_EXPR_OPERATOR(/, div, a, b)
TORSHQ_EXPR_OPERATOR(==, equal, a, b)
TORSHQ_EXPR_OPERATOR(!=, not_equal, a, b)
TORSHQ_EXPR_OPERATOR(<, less, a, b)
TORSHQ_EXPR_OPERATOR(<=, less_equal, a, b)
TORSHQ_EXPR_OPERATOR(>, less, b, a)
TORSHQ_EXPR_OPERATOR(>=, less_equal, b, a)
#undef TORSHQ_EXPR_OPERATOR
inline Expr operator-(Expr a) { return unary(Opcode::neg, a); }

}  // namespace torshq::detail
