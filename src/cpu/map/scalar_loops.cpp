// The loops that are the same on every instruction set: integers, and the rarer functions.
#include <cmath>
#include <cstddef>

#include "base/half.hpp"
#include "cpu/isa/isa.hpp"
#include "cpu/map/loops.hpp"

namespace torshq::detail {
namespace wide {

using std::copysign;
using std::fabs;
using std::floor;
using std::sqrt;
using u64 = std::uint64_t;

inline double times(double a, double b) {
  double product = a * b;
  TORSHQ_KEEP_ROUNDED(product);
  return product;
}

#define TORSHQ_SHARED_TEXT(...) __VA_ARGS__
#include "kernels/wide_functions.inc"
#undef TORSHQ_SHARED_TEXT

}  // namespace wide

namespace {

template <class Out, class In, Out (*kFunction)(In)>
void unary_scalar_loop(void* out, const void* a, const void* /*b*/, const void* /*c*/, int count,
                       const LoopSettings& settings) {
  const std::ptrdiff_t step = settings.moves[0];
  for (int at = 0; at < count; ++at) static_cast<Out*>(out)[at] = kFunction(static_cast<const In*>(a)[at * step]);
}

template <class Out, class In, Out (*kFunction)(In, In)>
void binary_scalar_loop(void* out, const void* a, const void* b, const void* /*c*/, int count,
                        const LoopSettings& settings) {
  const std::ptrdiff_t a_step = settings.moves[0], b_step = settings.moves[1];
  for (int at = 0; at < count; ++at) {
    static_cast<Out*>(out)[at] =
        kFunction(static_cast<const In*>(a)[at * a_step], static_cast<const In*>(b)[at * b_step]);
  }
}

void integer_select_loop(void* out, const void* a, const void* b, const void* c, int count,
                         const LoopSettings& settings) {
  const std::ptrdiff_t a_step = settings.moves[0], b_step = settings.moves[1], c_step = settings.moves[2];
  for (int at = 0; at < count; ++at) {
    const std::int64_t yes = static_cast<const std::int64_t*>(b)[at * b_step],
                       no = static_cast<const std::int64_t*>(c)[at * c_step];
    static_cast<std::int64_t*>(out)[at] = static_cast<const float*>(a)[at * a_step] != 0 ? yes : no;
  }
}

void position_loop(void* out, const void* a, const void* /*b*/, const void* /*c*/, int count,
                   const LoopSettings& /*none*/) {
  const std::int64_t first = *static_cast<const std::int64_t*>(a);
  for (int at = 0; at < count; ++at) static_cast<std::int64_t*>(out)[at] = first + at;
}

template <Opcode kOpcode>
std::int64_t integer_arithmetic(std::int64_t a, std::int64_t b) {
  const auto left = static_cast<std::uint64_t>(a), right = static_cast<std::uint64_t>(b);
  switch (kOpcode) {
    case Opcode::add: return static_cast<std::int64_t>(left + right);
    case Opcode::sub: return static_cast<std::int64_t>(left - right);
    case Opcode::mul: return static_cast<std::int64_t>(left * right);
    case Opcode::div: return b == 0 ? 0 : b == -1 ? static_cast<std::int64_t>(0 - left) : a / b;
    case Opcode::fmod: return b == 0 || b == -1 ? 0 : a % b;
    case Opcode::min: return a < b ? a : b;
    default: return a > b ? a : b;
  }
}

template <Opcode kOpcode>
std::int64_t integer_function(std::int64_t a) {
  if (kOpcode == Opcode::sign) return (a > 0 ? 1 : 0) - (a < 0 ? 1 : 0);
  return kOpcode == Opcode::abs && a >= 0 ? a : integer_arithmetic<Opcode::sub>(0, a);
}

template <Opcode kOpcode>
float integer_comparison(std::int64_t a, std::int64_t b) {
  const bool holds = kOpcode == Opcode::equal       ? a == b
                     : kOpcode == Opcode::not_equal ? a != b
                     : kOpcode == Opcode::less      ? a < b
                                                    : a <= b;
  return holds ? 1.0F : 0.0F;
}

float float_remainder(float a, float b) { return std::fmod(a, b); }

template <class Out, class Through, class In>
Out converted_through(In a) {
  return static_cast<Out>(static_cast<Through>(a));
}

template <class Through>
std::int64_t truncated_float(float a) {
  if (std::fabs(a) < 0x1p63F) return static_cast<Through>(static_cast<std::int64_t>(a));
  return static_cast<Through>(a > 0 ? INT64_MAX : a < 0 ? INT64_MIN : 0);
}

float integer_to_f16(std::int64_t a) { return f16_to_float(float_to_f16(static_cast<float>(a))); }

// Bits that a float would round away are first gathered into its last one, so that the value is rounded only once.
float integer_to_bf16(std::int64_t a) {
  auto size = static_cast<std::uint64_t>(integer_function<Opcode::abs>(a));
  float scale = a < 0 ? -1.0F : 1.0F;
  for (; size >> 24U != 0; size = (size >> 1U) | (size & 1U)) scale *= 2;
  return bf16_to_float(float_to_bf16(static_cast<float>(size) * scale));
}

template <class Out, class Through, class In = std::int64_t>
constexpr MapLoop kConvertingLoop = unary_scalar_loop<Out, In, converted_through<Out, Through, In>>;

MapLoop integer_cast_loop(DType type) {
  switch (type) {
    case DType::f32: return kConvertingLoop<float, float>;
    case DType::f16: return unary_scalar_loop<float, std::int64_t, integer_to_f16>;
    case DType::bf16: return unary_scalar_loop<float, std::int64_t, integer_to_bf16>;
    case DType::i8: return kConvertingLoop<float, std::int8_t>;
    case DType::u8: return kConvertingLoop<float, std::uint8_t>;
    case DType::boolean: return kConvertingLoop<float, bool>;
    case DType::i32: return kConvertingLoop<std::int64_t, std::int32_t>;
    default: return kConvertingLoop<std::int64_t, std::int64_t>;
  }
}

template <Opcode kOpcode>
void fold_integer_rows(void* out, const void* in, int rows, int length) {
  for (int row = 0; row < rows; ++row) {
    const std::int64_t* from = static_cast<const std::int64_t*>(in) + static_cast<std::ptrdiff_t>(row) * length;
    std::int64_t folded = from[0];
    for (int at = 1; at < length; ++at) folded = integer_arithmetic<kOpcode>(folded, from[at]);
    static_cast<std::int64_t*>(out)[row] = folded;
  }
}

template <Opcode kOpcode>
constexpr MapLoop kIntegerFunctionLoop = unary_scalar_loop<std::int64_t, std::int64_t, integer_function<kOpcode>>;
template <Opcode kOpcode>
constexpr MapLoop kIntegerArithmeticLoop = binary_scalar_loop<std::int64_t, std::int64_t, integer_arithmetic<kOpcode>>;
template <Opcode kOpcode>
constexpr MapLoop kIntegerComparisonLoop = binary_scalar_loop<float, std::int64_t, integer_comparison<kOpcode>>;

}  // namespace

float far_sine(float angle, bool cosine) { return static_cast<float>(wide::wide_sine(angle, cosine ? 1 : 0)); }

MapLoop integer_loop(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::index: return position_loop;
    case Opcode::cast: return integer_cast_loop(instruction.type);
    case Opcode::neg: return kIntegerFunctionLoop<Opcode::neg>;
    case Opcode::abs: return kIntegerFunctionLoop<Opcode::abs>;
    case Opcode::sign: return kIntegerFunctionLoop<Opcode::sign>;
    case Opcode::add: return kIntegerArithmeticLoop<Opcode::add>;
    case Opcode::sub: return kIntegerArithmeticLoop<Opcode::sub>;
    case Opcode::mul: return kIntegerArithmeticLoop<Opcode::mul>;
    case Opcode::div: return kIntegerArithmeticLoop<Opcode::div>;
    case Opcode::fmod: return kIntegerArithmeticLoop<Opcode::fmod>;
    case Opcode::min: return kIntegerArithmeticLoop<Opcode::min>;
    case Opcode::max: return kIntegerArithmeticLoop<Opcode::max>;
    case Opcode::equal: return kIntegerComparisonLoop<Opcode::equal>;
    case Opcode::not_equal: return kIntegerComparisonLoop<Opcode::not_equal>;
    case Opcode::less: return kIntegerComparisonLoop<Opcode::less>;
    case Opcode::less_equal: return kIntegerComparisonLoop<Opcode::less_equal>;
    case Opcode::select: return integer_select_loop;
    default: return nullptr;
  }
}

MapLoop scalar_float_loop(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::cast:
      if (instruction.type == DType::i32) return unary_scalar_loop<std::int64_t, float, truncated_float<std::int32_t>>;
      return unary_scalar_loop<std::int64_t, float, truncated_float<std::int64_t>>;
    case Opcode::tan: return unary_scalar_loop<float, float, wide::tan>;
    case Opcode::asin: return unary_scalar_loop<float, float, wide::asin>;
    case Opcode::acos: return unary_scalar_loop<float, float, wide::acos>;
    case Opcode::atan: return unary_scalar_loop<float, float, wide::atan>;
    case Opcode::fmod: return binary_scalar_loop<float, float, float_remainder>;
    case Opcode::pow: return binary_scalar_loop<float, float, wide::pow>;
    default: return nullptr;
  }
}

MapLoop integer_move_loop(DType from, DType to) {
  if (from == DType::i32) return kConvertingLoop<std::int64_t, std::int64_t, std::int32_t>;
  if (to == DType::i32) return kConvertingLoop<std::int32_t, std::int32_t>;
  return kConvertingLoop<std::int64_t, std::int64_t>;
}

RowFoldLoop integer_row_fold_loop(Fold fold) {
  switch (fold) {
    case Fold::sum: return fold_integer_rows<Opcode::add>;
    case Fold::product: return fold_integer_rows<Opcode::mul>;
    case Fold::min: return fold_integer_rows<Opcode::min>;
    default: return fold_integer_rows<Opcode::max>;
  }
}

}  // namespace torshq::detail
