// Runs a kernel on the GPU and on the CPU, and compares the two.
#pragma once
#include <cmath>

#include "base/half.hpp"
#include "support/kernel_harness.hpp"

namespace gpu_test {

using harness::Array;
using harness::Backend;
using harness::Constant;
using harness::DType;
using harness::Kernel;
using harness::Layout;
using harness::Shape;

inline Backend* find_gpu() {
  std::string why_not;
  return torshq::detail::cuda_backend(0, why_not);
}
inline Backend& gpu() { return *find_gpu(); }

#define TORSHQ_GPU_CASE(name) TEST_CASE(name* doctest::skip(gpu_test::find_gpu() == nullptr))

inline Array floats(const Shape& shape, std::uint64_t seed, float lo = -1, float hi = 1) {
  return {shape, harness::random_floats(shape.numel(), seed, lo, hi)};
}

template <class T>
Array integers(const Shape& shape, std::uint64_t seed, std::int64_t lo, std::int64_t hi) {
  return {shape, harness::random_integers<T>(shape.numel(), seed, lo, hi)};
}

inline Array misaligned(Array array) {
  array.misaligned = true;
  return array;
}

inline Array permuted(const Array& array, const Shape& order) { return array.viewed(array.layout.permuted(order)); }

inline std::vector<float> widened(const Array& array) {
  if (array.dtype == DType::f32) return array.values();
  std::vector<float> values;
  for (const std::uint16_t bits : array.values<std::uint16_t>()) {
    values.push_back(array.dtype == DType::f16 ? torshq::detail::f16_to_float(bits)
                                               : torshq::detail::bf16_to_float(bits));
  }
  return values;
}

// How far a float may be from the CPU's: `relative` times its own size, plus `overall` times the largest finite one.
// With neither, the bits are the same, except that any NaN equals any other.
struct Tolerance {
  double relative = 0, overall = 0;
};

inline void compare(const Array& found, const Array& expected, Tolerance tolerance = {}) {
  if (!is_floating(expected.dtype)) {
    const auto first = std::mismatch(found.bytes.begin(), found.bytes.end(), expected.bytes.begin()).first;
    CHECK_MESSAGE((first == found.bytes.end()), "byte ", first - found.bytes.begin(), " of ",
                  expected.layout.shape.str());
    return;
  }
  const std::vector<float> ours = widened(found), theirs = widened(expected);
  double largest = 0;
  for (const float value : theirs)
    largest = std::isfinite(value) ? std::max(largest, std::fabs(double{value})) : largest;
  const bool exact = tolerance.relative == 0 && tolerance.overall == 0;
  std::size_t wrong = 0, first = 0;
  for (std::size_t at = theirs.size(); at-- > 0;) {
    const float a = ours[at], b = theirs[at];
    const bool same = (std::isnan(a) && std::isnan(b)) || (a == b && (!exact || std::signbit(a) == std::signbit(b)));
    const double allowed = tolerance.relative * std::fabs(b) + tolerance.overall * largest;
    if (same || (!exact && std::isfinite(b) && std::fabs(double{a} - b) <= allowed)) continue;
    ++wrong;
    first = at;
  }
  if (theirs.empty()) return;
  CHECK_MESSAGE(wrong == 0, "element ", first, " of ", expected.layout.shape.str(), " is ", ours[first], ", not ",
                theirs[first]);
}

// Returns the GPU's outputs.
inline std::vector<Array> check_against_cpu(const Kernel& kernel, const std::vector<Array>& inputs,
                                            const std::vector<Array>& outputs, Tolerance tolerance = {},
                                            const std::vector<Constant>& constants = {}) {
  std::vector<Array> found = harness::run(gpu(), kernel, inputs, outputs, constants);
  const std::vector<Array> expected = harness::run(kernel, inputs, outputs, constants);
  for (std::size_t output = 0; output < outputs.size(); ++output) {
    CAPTURE(output);
    if (outputs[output].present) compare(found[output], expected[output], tolerance);
  }
  return found;
}

// An epilogue's inputs, all present, for a result of this shape.
inline std::vector<Array> every_stage(const Shape& result) {
  return {floats({result[-1]}, 11), floats({result[-1]}, 12),      floats({result[-1]}, 13),
          floats(result, 14),       floats({1}, 15, 0.02F, 0.03F), integers<float>({1}, 16, 20, 40)};
}

inline std::int64_t window_count(std::int64_t extent, const torshq::detail::Window& window, int axis) {
  return (extent + 2 * window.padding[axis] - window.dilation[axis] * (window.size[axis] - 1) - 1) /
             window.stride[axis] +
         1;
}

inline Shape windowed(const Shape& images, const torshq::detail::Window& window, std::int64_t channels) {
  return {images[0], window_count(images[1], window, 0), window_count(images[2], window, 1), channels};
}

inline torshq::detail::Window square(int size, int stride, int padding) {
  return {{size, size}, {stride, stride}, {padding, padding}};
}

// Builds a Map's program. Each function returns the register that it wrote.
struct Assembler {
  using Opcode = torshq::detail::Opcode;
  using Register = torshq::detail::Register;

  explicit Assembler(std::int64_t outer, std::int64_t reduced = 1, std::int64_t inner = 1)
      : map{outer, reduced, inner, {}} {}

  Register emit(const torshq::detail::Instruction& instruction) {
    map.program.code.push_back(instruction);
    return static_cast<Register>(map.program.code.size() - 1);
  }
  Register leaf(Opcode opcode, std::uint32_t slot, DType type = DType::f32) { return emit({opcode, {}, type, slot}); }
  Register load(std::uint32_t slot, DType type = DType::f32) { return leaf(Opcode::load, slot, type); }
  Register apply(Opcode opcode, DType type, Register a, Register b = 0, Register c = 0, float lo = 0, float hi = 0) {
    return emit({opcode, {a, b, c}, type, 0, lo, hi});
  }
  void store(Register source, torshq::detail::Fold fold = torshq::detail::Fold::none) {
    map.program.stores.push_back({source, fold});
    const bool folded = fold != torshq::detail::Fold::none;
    outputs.emplace_back(folded ? Shape{map.outer, map.inner} : Shape{map.count()}, map.program.code[source].type);
  }

  torshq::detail::Map map;
  std::vector<Array> outputs;
};

// A kernel with a CodedResult gives the codes that the CPU makes of its `floats`.
template <class Coding>
void check_coded_result(const Coding& kernel, std::vector<Array> inputs, const Array& floats, std::size_t outputs = 1,
                        float code_scale = 0.0123F) {
  const Array scale({1}, std::vector<float>{code_scale}), zero({1}, std::vector<float>{99});
  inputs.insert(inputs.end(), {scale, zero});
  std::vector<Array> results(outputs);
  results[0] = Array(floats.layout.shape, DType::u8);
  Assembler program(floats.layout.numel());
  const auto value = program.load(0), step = program.load(1), middle = program.load(2);
  program.store(
      program.apply(Assembler::Opcode::quantize, DType::u8, value, step, middle, kernel.coded.lo, kernel.coded.hi));
  const Layout repeated = scale.layout.broadcast_to({floats.layout.numel()});
  compare(harness::run(gpu(), kernel, inputs, results)[0],
          harness::run(program.map, {floats, scale.viewed(repeated), zero.viewed(repeated)}, program.outputs)[0]);
}

}  // namespace gpu_test
