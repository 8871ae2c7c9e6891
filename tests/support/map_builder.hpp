// Writes a Map's program together with its operands, and says what it should give, one position at a time.
#pragma once
#include <cmath>
#include <limits>

#include "base/half.hpp"
#include "support/kernel_harness.hpp"

namespace harness {

using torshq::detail::Fold;
using torshq::detail::in_integer_lane;
using torshq::detail::Instruction;
using torshq::detail::Opcode;
using torshq::detail::Register;

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// A long double holds every f32 and, where it has 64 bits of precision or more, every int64.
using Exact = long double;

inline std::int64_t offset_of(const Layout& layout, std::int64_t position) {
  std::int64_t offset = layout.offset;
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    offset += position % layout.shape[axis] * layout.strides[axis];
    position /= layout.shape[axis];
  }
  return offset;
}

inline Exact element_at(const Array& array, std::int64_t position) {
  const auto read = [&](auto element) {
    std::memcpy(&element, &array.bytes[static_cast<std::size_t>(offset_of(array.layout, position)) * sizeof element],
                sizeof element);
    return element;
  };
  switch (array.dtype) {
    case DType::f32: return read(0.0F);
    case DType::f16: return torshq::detail::f16_to_float(read(std::uint16_t{}));
    case DType::bf16: return torshq::detail::bf16_to_float(read(std::uint16_t{}));
    case DType::i8: return read(std::int8_t{});
    case DType::i32: return read(std::int32_t{});
    case DType::i64: return static_cast<Exact>(read(std::int64_t{}));
    default: return read(std::uint8_t{});
  }
}

inline bool same_value(Exact a, Exact b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

inline Exact reference_cast(Exact a, DType type) {
  if (type == DType::boolean) return a != 0 ? 1 : 0;
  const auto real = static_cast<float>(a);
  if (type == DType::f32) return real;
  if (type == DType::f16) return torshq::detail::f16_to_float(torshq::detail::float_to_f16(real));
  if (type == DType::bf16) return torshq::detail::bf16_to_float(torshq::detail::float_to_bf16(real));
  const std::int64_t whole = std::isnan(a)   ? 0
                             : a >= 0x1p63L  ? INT64_MAX
                             : a <= -0x1p63L ? INT64_MIN
                                             : static_cast<std::int64_t>(a);
  if (type == DType::i8) return static_cast<std::int8_t>(whole);
  if (type == DType::u8) return static_cast<std::uint8_t>(whole);
  return type == DType::i32 ? static_cast<std::int32_t>(whole) : static_cast<Exact>(whole);
}

inline Exact reference_integer(Opcode opcode, std::int64_t a, std::int64_t b) {
  const auto wrapped = [](std::uint64_t value) { return static_cast<Exact>(static_cast<std::int64_t>(value)); };
  const auto x = static_cast<std::uint64_t>(a), y = static_cast<std::uint64_t>(b);
  switch (opcode) {
    case Opcode::neg: return wrapped(0 - x);
    case Opcode::abs: return wrapped(a < 0 ? 0 - x : x);
    case Opcode::add: return wrapped(x + y);
    case Opcode::sub: return wrapped(x - y);
    case Opcode::mul: return wrapped(x * y);
    case Opcode::div: return b == 0 ? 0 : b == -1 ? wrapped(0 - x) : static_cast<Exact>(a / b);
    default: return b == 0 || b == -1 ? 0 : static_cast<Exact>(a % b);
  }
}

inline float reference_float(const Instruction& step, float a, float b, float c) {
  const auto code = [&] { return std::nearbyint(a / b) + c; };
  const auto clamped = [&](float value) { return value < step.lo ? step.lo : value > step.hi ? step.hi : value; };
  const volatile float product = a * b;
  switch (step.opcode) {
    case Opcode::neg: return -a;
    case Opcode::abs: return std::fabs(a);
    case Opcode::floor: return std::floor(a);
    case Opcode::ceil: return std::ceil(a);
    case Opcode::round: return std::nearbyint(a);
    case Opcode::sqrt: return std::sqrt(a);
    case Opcode::ceil_pow2: {
      float power = 0x1p-126F;
      while (power < a && power < 0x1p127F) power *= 2;
      return power;
    }
    case Opcode::clip: return clamped(a);
    case Opcode::add: return a + b;
    case Opcode::sub: return a - b;
    case Opcode::mul: return product;
    case Opcode::div: return a / b;
    case Opcode::fmod: return std::fmod(a, b);
    case Opcode::scale_shift: return product + c;
    case Opcode::quantize: return std::isnan(code()) ? c : clamped(code());
    case Opcode::fake_quantize: return (clamped(code()) - c) * b;
    case Opcode::in_code_range: return step.lo <= code() && code() <= step.hi ? 1.0F : 0.0F;
    default: FAIL("no exact reference for ", std::string(opcode_name(step.opcode))); return 0;
  }
}

inline Exact reference_operation(const Instruction& step, Exact a, Exact b, Exact c) {
  switch (step.opcode) {
    case Opcode::cast: return reference_cast(a, step.type);
    case Opcode::sign: return a > 0 ? 1 : a < 0 ? -1 : 0;
    case Opcode::min: return std::isnan(a) || a < b ? a : b;
    case Opcode::max: return std::isnan(a) || a > b ? a : b;
    case Opcode::equal: return a == b ? 1 : 0;
    case Opcode::not_equal: return a != b ? 1 : 0;
    case Opcode::less: return a < b ? 1 : 0;
    case Opcode::less_equal: return a <= b ? 1 : 0;
    case Opcode::select: return a != 0 ? b : c;
    default:
      if (in_integer_lane(step.type))
        return reference_integer(step.opcode, static_cast<std::int64_t>(a), static_cast<std::int64_t>(b));
      return reference_float(step, static_cast<float>(a), static_cast<float>(b), static_cast<float>(c));
  }
}

class MapBuilder {
 public:
  explicit MapBuilder(std::int64_t count) : MapBuilder(1, 1, count) {}
  MapBuilder(std::int64_t outer, std::int64_t reduced, std::int64_t inner) : map{outer, reduced, inner, {}} {}

  Register load(const Array& input) {
    inputs.push_back(input);
    return push({Opcode::load, {}, input.dtype, static_cast<std::uint32_t>(inputs.size() - 1)});
  }
  Register constant(float value) { return with_constant(Opcode::constant, DType::f32, Constant{value}); }
  Register integer(std::int64_t value) { return with_constant(Opcode::constant, DType::i64, integer_constant(value)); }
  Register uniform(std::int64_t key) { return with_constant(Opcode::uniform, DType::f32, integer_constant(key)); }
  Register index() { return push({Opcode::index, {}, DType::i64}); }
  Register cast(Register a, DType type) { return push({Opcode::cast, {a}, type}); }

  Register op(Opcode opcode, std::vector<Register> operands, float lo = 0, float hi = 0) {
    const bool boolean = (opcode >= Opcode::equal && opcode <= Opcode::less_equal) || opcode == Opcode::in_code_range;
    const DType type = boolean ? DType::boolean : in_integer_lane(type_of(operands.back())) ? DType::i64 : DType::f32;
    operands.resize(3);
    return push({opcode, {operands[0], operands[1], operands[2]}, type, 0, lo, hi});
  }

  Array& store(Register source, Fold fold = Fold::none) {
    map.program.stores.push_back({source, fold});
    return outputs.emplace_back(Shape{fold == Fold::none ? map.count() : map.outer * map.inner}, type_of(source));
  }

  DType type_of(Register source) const { return map.program.code[source].type; }
  std::vector<Array> run(Backend& backend = torshq::detail::cpu_backend()) const {
    return harness::run(backend, map, inputs, outputs, constants);
  }

  // Each output's elements, for a program of exact instructions. Folded sums and products are not rounded.
  std::vector<std::vector<Exact>> expected() const {
    std::vector<std::vector<Exact>> results(outputs.size());
    for (std::int64_t position = 0; position < map.count(); ++position) {
      const std::vector<Exact> registers = registers_at(position);
      const auto folded =
          static_cast<std::size_t>(position / (map.reduced * map.inner) * map.inner + position % map.inner);
      for (std::size_t place = 0; place < outputs.size(); ++place) {
        const auto [source, fold] = map.program.stores[place];
        if (fold == Fold::none || folded == results[place].size()) {
          results[place].push_back(registers[source]);
          continue;
        }
        Exact& total = results[place][folded];
        const Instruction extreme{fold == Fold::min ? Opcode::min : Opcode::max};
        total = fold == Fold::sum       ? total + registers[source]
                : fold == Fold::product ? total * registers[source]
                                        : reference_operation(extreme, total, registers[source], 0);
      }
    }
    return results;
  }

  // Folded floats may be off by `tolerance` times their size. All else must be exact.
  void compare(const std::vector<Array>& actual, const std::vector<std::vector<Exact>>& wanted,
               double tolerance = 0) const {
    for (std::size_t place = 0; place < wanted.size(); ++place) {
      const bool rounded = map.program.stores[place].fold != Fold::none && !in_integer_lane(actual[place].dtype);
      for (std::size_t at = 0; at < wanted[place].size(); ++at) {
        const Exact got = element_at(actual[place], static_cast<std::int64_t>(at)), want = wanted[place][at];
        if (same_value(got, want) || (rounded && std::fabs(got - want) <= tolerance * std::fabs(want))) continue;
        FAIL_CHECK("output ", place, " at ", at, " is ", got, ", not ", want);
        break;
      }
    }
  }

  torshq::detail::Map map;
  std::vector<Array> inputs, outputs;
  std::vector<Constant> constants;

 private:
  static Constant integer_constant(std::int64_t value) {
    Constant result{};
    result.integer = value;
    return result;
  }

  Register with_constant(Opcode opcode, DType type, Constant value) {
    constants.push_back(value);
    return push({opcode, {}, type, static_cast<std::uint32_t>(constants.size() - 1)});
  }

  Register push(const Instruction& step) {
    map.program.code.push_back(step);
    return static_cast<Register>(map.program.code.size() - 1);
  }

  Exact source_value(const Instruction& step, std::int64_t position) const {
    if (step.opcode == Opcode::load) return element_at(inputs[step.slot], position);
    if (step.opcode == Opcode::index) return static_cast<Exact>(position);
    const Constant value = constants[step.slot];
    if (step.opcode == Opcode::uniform)
      return torshq::detail::random_uniform(static_cast<std::uint64_t>(value.integer),
                                            static_cast<std::uint64_t>(position));
    return in_integer_lane(step.type) ? static_cast<Exact>(value.integer) : value.real;
  }

  std::vector<Exact> registers_at(std::int64_t position) const {
    std::vector<Exact> registers(map.program.code.size());
    Exact* next = registers.data();
    for (const Instruction& step : map.program.code) {
      const Register* from = step.operands;
      *next++ = operand_count(step.opcode) == 0
                    ? source_value(step, position)
                    : reference_operation(step, registers[from[0]], registers[from[1]], registers[from[2]]);
    }
    return registers;
  }
};

inline Array random_array(const Shape& shape, std::uint64_t seed, float lo = -1, float hi = 1) {
  return {shape, random_floats(shape.numel(), seed, lo, hi)};
}

template <class T>
Array vector_of(const std::vector<T>& elements, DType type = dtype_of<T>()) {
  return {{static_cast<std::int64_t>(elements.size())}, elements, type};
}

inline Array broadcast(const Array& array, const Shape& shape) {
  return array.viewed(array.layout.broadcast_to(shape));
}
inline Array permuted(const Array& array, const Shape& order) { return array.viewed(array.layout.permuted(order)); }

}  // namespace harness
