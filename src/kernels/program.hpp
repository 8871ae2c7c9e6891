// The straight-line programs that pointwise kernels run on each element.
#pragma once
#include <cstdint>

#include "base/dtype.hpp"
#include "base/small_vector.hpp"

namespace torshq::detail {

// A register holds an int64 when its type is i32 or i64, and otherwise an f32 that its type can represent exactly.
constexpr bool in_integer_lane(DType type) { return type == DType::i32 || type == DType::i64; }

// Arithmetic has type f32 or i64; a narrower result is a `cast` of it. Every instruction rounds by itself, never
// contracting with a neighbour, so fusing programs changes no bits. Operands a, b and c share a lane unless stated.
// "Approximate" ones are within a few ulp, by functions.inc and wide_functions.inc. All have the same bits everywhere.
enum class Opcode : std::uint8_t {
  // No operand.
  load,      // input `slot`, whose dtype is `type`
  constant,  // the launch's constant `slot`
  index,     // the element's position, as i64
  uniform,   // random_uniform(key, position), with the key in the launch's constant `slot`

  // One operand.
  cast,  // to f16 or bf16: to nearest even. Float to integer: truncates, saturates to i64, NaN is 0, then wraps.
         // Integer to narrower integer: wraps. To boolean: a != 0
  neg,   // neg, abs and sign work in both lanes
  abs,
  sign,  // -1, 0 or 1; 0 for NaN
  floor,
  ceil,
  round,  // half to even
  sqrt,
  ceil_pow2,  // the least power of two >= a, within [2^-126, 2^127]
  clip,       // a < lo ? lo : a > hi ? hi : a, so NaN stays. ReLU is clip with lo = 0 and hi = infinity
  exp,        // approximate, from here to silu
  log,
  log1p,
  expm1,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  tanh,
  erf,
  sigmoid,
  gelu,
  gelu_tanh,
  silu,
  hardswish,  // a * (clip(a + 3, 0, 6) / 6)

  // Two operands, in either lane. Integers wrap.
  add,
  sub,
  mul,
  div,   // integers truncate, and give 0 for b = 0
  fmod,  // has the sign of a; integers give 0 for b = 0
  pow,   // f32 only; approximate
  min,   // NaN if either is; b when they compare equal
  max,
  equal,  // comparisons have type boolean
  not_equal,
  less,
  less_equal,

  // Three operands.
  select,       // a != 0 ? b : c, with a in the float lane
  scale_shift,  // round(a * b) + c: batch norm
  // With scale b, zero point c and u = round_half_even(a / b) + c, by a true division:
  quantize,       // u clamped to [lo, hi]; c for NaN. Its type is u8, i8 or f32
  fake_quantize,  // (u clamped to [lo, hi] - c) * b; NaN for NaN
  in_code_range,  // lo <= u <= hi, as boolean: where the straight-through gradient passes
};

constexpr int operand_count(Opcode opcode) {
  return opcode < Opcode::cast ? 0 : opcode < Opcode::add ? 1 : opcode < Opcode::select ? 2 : 3;
}
const char* opcode_name(Opcode opcode);

// Instruction i writes register i and reads only earlier ones.
using Register = std::uint16_t;

struct Instruction {
  Opcode opcode = Opcode::load;
  Register operands[3] = {};
  DType type = DType::f32;
  std::uint32_t slot = 0;
  float lo = 0, hi = 0;
};

// Constants are data, not structure: a cached plan gets new ones at each launch.
union Constant {
  float real;
  std::int64_t integer;  // integer lanes, and random keys
};

// How an output combines the elements of a reduced range. min and max give NaN if any is; over no elements they give
// the extremes of the type. A float sum keeps f32's precision however many terms it has.
enum class Fold : std::uint8_t { none, sum, product, min, max };

// The output's dtype is the register's type. A folded sum or product has type f32 or i64.
struct Store {
  Register source = 0;
  Fold fold = Fold::none;
};

struct Program {
  static constexpr std::size_t kMaxInstructions = 128;
  static constexpr std::size_t kMaxOperands = 24;  // inputs and outputs together

  SmallVector<Instruction, 4> code;
  SmallVector<Store, 2> stores;  // one for each output
};

}  // namespace torshq::detail
