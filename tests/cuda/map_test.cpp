#include <limits>

#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::detail::Fold;
using torshq::detail::Opcode;
using torshq::detail::Register;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
constexpr DType kTypes[] = {DType::f32, DType::f16, DType::bf16, DType::i8,
                            DType::u8,  DType::i32, DType::i64,  DType::boolean};

std::vector<float> awkward_floats() {
  std::vector<float> values = {0,   -0.F,   1,       -1,     0.5F,   1.5F,      2.5F,       -2.5F,        45.5F,
                               7,   1e-42F, -1e-42F, 1e-30F, 3e38F,  -3e38F,    65519.F,    65520.F,      1.01171875F,
                               300, -129,   3e9F,    1e19F,  -1e19F, kInfinity, -kInfinity, std::nanf("")};
  for (const float value : harness::random_floats(38, 1, -8, 8)) values.push_back(value);
  return values;
}

std::vector<std::int64_t> awkward_integers() {
  return {0, 1, -1, 2, -7, 13, 127, 128, -129, 256, 16777217, 1LL << 31, -(1LL << 40) - 1, kLargest, -kLargest - 1};
}

// Two inputs that hold every pair of the values.
template <class T>
std::vector<Array> pairs_of(const std::vector<T>& values) {
  const auto count = static_cast<std::int64_t>(values.size());
  const Array array({count}, values);
  return {array.viewed({{count, count}, {1, 0}}), array.viewed({{count, count}, {0, 1}})};
}

DType result_type(Opcode opcode, DType operands) { return opcode >= Opcode::equal ? DType::boolean : operands; }

template <class T>
void check_opcodes(const std::vector<T>& values, std::initializer_list<Opcode> opcodes) {
  const std::vector<Array> inputs = pairs_of(values);
  const DType type = inputs[0].dtype;
  Assembler program(inputs[0].layout.numel());
  const Register a = program.load(0, type), b = program.load(1, type);
  for (const Opcode opcode : opcodes) program.store(program.apply(opcode, result_type(opcode, type), a, b, 0, -1, 6));
  check_against_cpu(program.map, inputs, program.outputs);
}

TORSHQ_GPU_CASE("exact float opcodes give the CPU's bits") {
  check_opcodes(awkward_floats(), {Opcode::neg,   Opcode::abs,   Opcode::sign,      Opcode::floor, Opcode::ceil,
                                   Opcode::round, Opcode::sqrt,  Opcode::ceil_pow2, Opcode::clip,  Opcode::add,
                                   Opcode::sub,   Opcode::mul,   Opcode::div,       Opcode::fmod,  Opcode::min,
                                   Opcode::max,   Opcode::equal, Opcode::not_equal, Opcode::less,  Opcode::less_equal});
}

TORSHQ_GPU_CASE("integer opcodes wrap, and divide by zero, as on the CPU") {
  check_opcodes(awkward_integers(), {Opcode::neg, Opcode::abs, Opcode::sign, Opcode::add, Opcode::sub, Opcode::mul,
                                     Opcode::div, Opcode::fmod, Opcode::min, Opcode::max, Opcode::equal,
                                     Opcode::not_equal, Opcode::less, Opcode::less_equal});
}

TORSHQ_GPU_CASE("the elementary functions give the CPU's bits") {
  const std::initializer_list<Opcode> functions = {
      Opcode::exp,  Opcode::log,  Opcode::log1p, Opcode::expm1,   Opcode::sin,       Opcode::cos,
      Opcode::tan,  Opcode::asin, Opcode::acos,  Opcode::atan,    Opcode::tanh,      Opcode::erf,
      Opcode::gelu, Opcode::silu, Opcode::pow,   Opcode::sigmoid, Opcode::gelu_tanh, Opcode::hardswish};
  check_opcodes(awkward_floats(), functions);
  constexpr std::int64_t kCount = 1 << 18;
  Assembler program(kCount);
  const Register a = program.load(0), b = program.load(1);
  for (const Opcode opcode : functions) program.store(program.apply(opcode, DType::f32, a, b));
  const Array any_bits({kCount}, harness::random_integers<std::uint32_t>(kCount, 1, 0, UINT32_MAX), DType::f32);
  for (const Array& x : {floats({kCount}, 1, -2, 2), floats({kCount}, 2, -120, 120), any_bits})
    check_against_cpu(program.map, {x, floats({kCount}, 3, -9, 9)}, program.outputs);
}

TORSHQ_GPU_CASE("every cast gives the CPU's bits") {
  const std::vector<Array> sources = {pairs_of(awkward_floats())[1], pairs_of(awkward_integers())[1]};
  for (const Array& source : sources) {
    Assembler first(source.layout.numel());
    const Register value = first.load(0, source.dtype);
    for (const DType type : kTypes) first.store(first.apply(Opcode::cast, type, value));
    const std::vector<Array> narrowed = check_against_cpu(first.map, {source}, first.outputs);

    Assembler second(source.layout.numel());
    for (std::uint32_t slot = 0; slot < narrowed.size(); ++slot) {
      const Register loaded = second.load(slot, narrowed[slot].dtype);
      for (const DType type : {DType::f32, DType::i32}) second.store(second.apply(Opcode::cast, type, loaded));
    }
    check_against_cpu(second.map, narrowed, second.outputs);
  }
}

TORSHQ_GPU_CASE("quantization, constants and random numbers give the CPU's bits") {
  std::vector<Array> inputs = pairs_of(awkward_floats());
  inputs[1] = Array({64}, harness::random_floats(64, 3, 0.01F, 8)).viewed(inputs[1].layout);
  Assembler program(inputs[0].layout.numel());
  const Register x = program.load(0), scale = program.load(1), zero = program.leaf(Opcode::constant, 0);
  const Register seven = program.leaf(Opcode::constant, 3), random = program.leaf(Opcode::uniform, 1);
  const Register inside = program.apply(Opcode::in_code_range, DType::boolean, x, scale, zero, 0, 255);
  const Register index = program.leaf(Opcode::index, 0, DType::i64),
                 offset = program.leaf(Opcode::constant, 2, DType::i64);
  program.store(inside);
  program.store(program.apply(Opcode::quantize, DType::u8, x, scale, zero, 0, 255));
  program.store(program.apply(Opcode::quantize, DType::i8, x, seven, zero, -8, 7));
  program.store(program.apply(Opcode::fake_quantize, DType::f32, x, scale, zero, -127, 127));
  program.store(program.apply(Opcode::scale_shift, DType::f32, x, scale, random));
  program.store(program.apply(Opcode::select, DType::i64, inside, index, offset));
  program.store(random);
  std::vector<Constant> constants(4);
  constants[0].real = 3;
  constants[1].integer = -0x123456789ABCDEF;
  constants[2].integer = -(1LL << 40);
  constants[3].real = 7;
  check_against_cpu(program.map, inputs, program.outputs, {}, constants);
}

void check_sum_of(const Array& a, const Array& b, bool in_place = false) {
  CAPTURE(a.layout.shape.str());
  Assembler program(a.layout.numel());
  const Register first = program.load(0);
  program.store(program.apply(Opcode::add, DType::f32, first, program.load(1)));
  program.outputs[0].misaligned = b.misaligned;
  if (in_place) program.outputs[0] = program.outputs[0].over_input(0);
  check_against_cpu(program.map, {a, b}, program.outputs);
}

TORSHQ_GPU_CASE("a map reads any strides at any alignment") {
  const Array block = floats({6, 10, 12}, 1), other = floats({720}, 2);
  check_sum_of(other, permuted(block, {2, 0, 1}), true);
  check_sum_of(misaligned(block), misaligned(permuted(block, {1, 0, 2})));
  check_sum_of(block.viewed({{6, 10, 12}, {0, 0, 1}}), block.viewed({{6, 10, 12}, {0, 1, 0}}));
  check_sum_of(block.viewed({{6, 10, 8}, {120, 12, 1}, 1}), block.viewed({{60, 8}, {0, 0}, 5}));
  check_sum_of(block.viewed({{3, 5, 7}, {120, 24, 1}}), block.viewed({{105}, {3}}));
  check_sum_of(floats({1}, 3), floats({}, 4));
  check_sum_of(floats({1500 * 1404}, 5), floats({1404}, 6).viewed({{1500, 1404}, {0, 1}}), true);
  check_sum_of(floats({1501, 1403}, 5), permuted(floats({1403, 1501}, 6), {1, 0}));
}

const std::vector<Shape> kFoldExtents = {{1, 1, 1},      {1, 7, 1},      {5, 33, 1},    {300, 10, 1}, {3, 4096, 1},
                                         {1, 300001, 1}, {2, 700000, 1}, {1, 64, 10},   {7, 3, 5},    {2, 1000, 36},
                                         {1, 40000, 32}, {3, 9001, 3},   {1, 2, 70000}, {4, 0, 3},    {1, 2100, 516}};

TORSHQ_GPU_CASE("float reductions match the CPU, with the same bits at any alignment") {
  for (const Shape& extents : kFoldExtents) {
    CAPTURE(extents.str());
    Assembler program(extents[0], extents[1], extents[2]);
    const Register x = program.load(0), square = program.apply(Opcode::mul, DType::f32, x, x);
    program.store(square, Fold::sum);
    program.store(square);
    program.store(x, Fold::min);
    program.store(x, Fold::max);
    const Array input = floats(extents, 1);
    const std::vector<Array> aligned = check_against_cpu(program.map, {input}, program.outputs, {1e-6});
    compare(harness::run(gpu(), program.map, {misaligned(input)}, program.outputs)[0], aligned[0]);
  }
}

TORSHQ_GPU_CASE("exact sums and products give the CPU's bits") {
  for (const Shape& extents : kFoldExtents) {
    CAPTURE(extents.str());
    Assembler program(extents[0], extents[1], extents[2]);
    program.map.exact = true;
    program.store(program.load(0), Fold::sum);
    const Register factor = program.load(1);
    for (const Fold fold : {Fold::product, Fold::min}) program.store(factor, fold);
    check_against_cpu(program.map, {floats(extents, 1), floats(extents, 2, 0.99F, 1.01F)}, program.outputs);
  }
}

TORSHQ_GPU_CASE("integer reductions are exact") {
  for (const Shape& extents : kFoldExtents) {
    CAPTURE(extents.str());
    Assembler program(extents[0], extents[1], extents[2]);
    const Register bytes = program.load(0, DType::i8), wide = program.apply(Opcode::cast, DType::i64, bytes);
    program.store(wide, Fold::sum);
    program.store(wide, Fold::product);
    program.store(wide, Fold::max);
    program.store(bytes, Fold::min);
    check_against_cpu(program.map, {integers<std::int8_t>(extents, 1, -128, 127)}, program.outputs);
  }
}

TORSHQ_GPU_CASE("a NaN reaches the minimum and the maximum") {
  std::vector<float> values = harness::random_floats(2 * 50000, 1);
  values[31234] = std::nanf("");
  Assembler program(2, 50000, 1);
  const Register x = program.load(0);
  program.store(x, Fold::min);
  program.store(x, Fold::max);
  const std::vector<Array> found = check_against_cpu(program.map, {Array({2, 50000}, values)}, program.outputs);
  CHECK(std::isnan(found[0].values()[0]));
}

TORSHQ_GPU_CASE("a reduction counts past 2^32") {
  constexpr std::int64_t kRepeats = 3LL << 28;
  Assembler program(1, kRepeats * 6, 1);
  program.store(program.load(0), Fold::sum);
  program.store(program.leaf(Opcode::index, 0, DType::i64), Fold::max);
  const Array input = Array({6}, std::vector<float>{1, 2, 3, 4, 5, 6}).viewed({{kRepeats, 6}, {0, 1}});
  const std::vector<Array> found = harness::run(gpu(), program.map, {input}, program.outputs);
  CHECK(found[0].values()[0] == static_cast<float>(kRepeats * 21));
  CHECK(found[1].values<std::int64_t>()[0] == kRepeats * 6 - 1);
}

}  // namespace
