// What the tests of f32 matmuls and convolutions share: strided operands, and checks on every ISA and thread count.
#pragma once
#include <cmath>
#include <map>

#include "support/kernel_harness.hpp"

namespace product_checks {

using harness::Array;
using torshq::DType;
using torshq::Shape;
using torshq::detail::Epilogue;
using torshq::detail::Kernel;
using torshq::detail::Layout;

// Random values at the places that the strides name, and NaN between them.
inline Array strided(const Shape& shape, const Shape& strides, std::uint64_t seed) {
  std::vector<std::int64_t> places(shape.numel() == 0 ? 0 : 1, 0);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::size_t before = places.size();
    for (std::int64_t at = 1; at < shape[axis]; ++at) {
      for (std::size_t place = 0; place < before; ++place) places.push_back(places[place] + at * strides[axis]);
    }
  }
  const std::int64_t size = places.empty() ? 0 : places.back() + 1;
  const std::vector<float> random = harness::random_floats(size, seed);
  std::vector<float> values(random.size(), NAN);
  for (const std::int64_t place : places) values.data()[place] = random.data()[place];
  return Array({size}, values).viewed({shape, strides});
}

inline Array dense(const Shape& shape, std::uint64_t seed) {
  return {shape, harness::random_floats(shape.numel(), seed)};
}

// A result in double precision, with the squares of each element's terms, by which its rounding error scales.
struct Reference {
  explicit Reference(const Shape& extents)
      : shape(extents), sums(static_cast<std::size_t>(extents.numel())), squares(sums) {}

  void add(std::int64_t place, double term) {
    sums.data()[place] += term;
    squares.data()[place] += term * term;
  }

  // Passes for f32 sums in any order, and fails for one wrong term, or for arithmetic a digit less precise.
  void check(const std::vector<float>& values) const {
    double largest = 0, total_error = 0, total_squares = 0;
    for (const double square : squares) largest = std::max(largest, square);
    std::size_t wrong = 0;
    for (std::size_t at = 0; at < sums.size(); ++at) {
      const double error = values[at] - sums[at];
      wrong += std::fabs(error) <= 5e-6 * std::sqrt(largest) ? 0U : 1U;
      total_error += error * error;
      total_squares += squares[at];
    }
    CHECK(wrong == 0);
    CHECK(std::sqrt(total_error) <= 1e-6 * std::sqrt(total_squares));
  }

  Shape shape;
  std::vector<double> sums, squares;
};

inline std::vector<Array> without_epilogue(const Array& first, const Array& second) {
  std::vector<Array> inputs(Epilogue::kInputs);
  inputs.push_back(first);
  inputs.push_back(second);
  return inputs;
}

inline std::vector<float> product_of(const Kernel& kernel, const Array& first, const Array& second,
                                     const Shape& shape) {
  Array output(shape, DType::f32);
  output.misaligned = first.misaligned;
  return harness::run(kernel, without_epilogue(first, second), {output, {}})[0].values();
}

// Close to the reference on every ISA, and the same bits with any number of threads.
inline void check_product(const Kernel& kernel, const Array& first, const Array& second, const Reference& reference) {
  std::map<std::string, std::vector<float>> with_one_thread;
  harness::for_each_isa_and_thread_count([&] {
    const std::vector<float> values = product_of(kernel, first, second, reference.shape);
    const auto [earlier, is_first] = with_one_thread.emplace(torshq::cpu_isa(), values);
    if (is_first) {
      reference.check(values);
    } else {
      CHECK((std::memcmp(values.data(), earlier->second.data(), values.size() * sizeof(float)) == 0));
    }
  });
}

// What the stages whose operands are present give, one rounding at a time.
inline std::vector<float> after_stages(std::vector<float> values, const std::vector<Array>& inputs,
                                       const Epilogue& epilogue) {
  for (const unsigned stage : {Epilogue::kBias, Epilogue::kScale, Epilogue::kShift, Epilogue::kResidual}) {
    const std::vector<float> operand = inputs[stage].values();
    for (std::size_t at = 0; at < values.size() && inputs[stage].present; ++at) {
      const float other = operand[at % operand.size()];
      values[at] = stage == Epilogue::kScale ? values[at] * other : values[at] + other;
    }
  }
  if (epilogue.activation == Epilogue::Activation::clip) {
    for (float& value : values) value = std::clamp(value, epilogue.clip_lo, epilogue.clip_hi);
  }
  if (epilogue.activation == Epilogue::Activation::hardswish) {
    for (float& value : values) value *= std::clamp(value + 3, 0.0F, 6.0F) / 6;
  }
  return values;
}

// With these stages, each choice of outputs has exactly what the stages give on the plain product.
template <class Descriptor>
void check_stages(const Descriptor& plain, const Array& first, const Array& second, const Shape& shape,
                  std::initializer_list<unsigned> stages, Epilogue::Activation activation) {
  Descriptor fused = plain;
  fused.epilogue = {activation, -1, 6, 0, 255};
  std::vector<Array> inputs = without_epilogue(first, second);
  for (const unsigned stage : stages)
    inputs[stage] = dense(stage == Epilogue::kResidual ? shape : Shape{shape[-1]}, 10 + stage);
  inputs[Epilogue::kCodeScale] = Array({1}, std::vector<float>{0.02F});
  inputs[Epilogue::kCodeZero] = Array({1}, std::vector<float>{30});

  harness::for_each_isa_and_thread_count([&] {
    const Array values(shape, after_stages(product_of(plain, first, second, shape), inputs, fused.epilogue));
    std::vector<std::uint8_t> codes;
    for (const float value : values.values()) {
      codes.push_back(static_cast<std::uint8_t>(std::clamp(std::nearbyint(value / 0.02F) + 30, 0.F, 255.F)));
    }
    const Array floats(shape, DType::f32), bytes(shape, DType::u8);
    const std::vector<Array> both = harness::run(fused, inputs, {floats, bytes});
    CHECK((both[0].bytes == values.bytes));
    CHECK((both[1].bytes == codes));
    CHECK((harness::run(fused, inputs, {floats, {}})[0].bytes == values.bytes));
    CHECK((harness::run(fused, inputs, {{}, bytes})[1].bytes == codes));
  });
}

template <class Descriptor>
void check_epilogue(const Descriptor& plain, const Array& first, const Array& second, const Shape& shape) {
  using E = Epilogue;
  check_stages(plain, first, second, shape, {E::kBias, E::kScale, E::kShift, E::kResidual}, E::Activation::clip);
  check_stages(plain, first, second, shape, {E::kBias, E::kScale, E::kShift}, E::Activation::clip);
  for (const E::Activation activation : {E::Activation::none, E::Activation::clip, E::Activation::hardswish})
    check_stages(plain, first, second, shape, {E::kBias}, activation);
  check_stages(plain, first, second, shape, {E::kScale}, E::Activation::none);
}

// Draws from small lists, so that a test meets many combinations without listing them.
class Chooser {
 public:
  explicit Chooser(std::uint64_t seed) : seed_(seed) {}

  int between(int lo, int hi) {
    return lo + static_cast<int>(torshq::detail::mix_bits(seed_, draws_++) % static_cast<unsigned>(hi - lo + 1));
  }
  int among(std::initializer_list<int> options) {
    return options.begin()[between(0, static_cast<int>(options.size()) - 1)];
  }

 private:
  std::uint64_t seed_, draws_ = 0;
};

}  // namespace product_checks
