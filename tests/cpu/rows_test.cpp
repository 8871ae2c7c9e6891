#include "cpu/isa/vector.hpp"
#include "support/map_builder.hpp"

namespace harness {
namespace {

using torshq::detail::Normalize;
using torshq::detail::Softmax;

// The largest error, each relative to the wanted value's size plus `floor`.
double worst_row_error(const Array& got, const std::vector<double>& wanted, double floor) {
  const std::vector<float> values = got.values();
  double worst = 0;
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    const double error = std::fabs(values[at] - wanted[at]) / (std::fabs(wanted[at]) + floor);
    if (std::isnan(error)) return kInf;
    worst = std::max(worst, error);
  }
  return worst;
}

TEST_CASE("a softmax's weights are exp's to the bit, down to the least subnormal") {
  std::vector<float> x;
  for (int step = 0; step < 6500; ++step) x.insert(x.end(), {0, -32 - 0.0137F * static_cast<float>(step)});
  const Shape shape = {static_cast<std::int64_t>(x.size()) / 2, 2};
  std::vector<float> expected;  // each total is 1, since the other weight is below 2^-45
  for (const float score : x) {
    using namespace torshq::detail::portable;
    expected.push_back(first_lane(exp(splat(score))));
  }
  harness::for_each_isa([&] { CHECK(run(Softmax{}, {{shape, x}}, {{shape, DType::f32}})[0].values() == expected); });
}

TEST_CASE("softmax: agrees with doubles at any length") {
  for (const Shape& shape : {Shape{3, 1}, Shape{500, 10}, Shape{2, 3, 77}, Shape{3, 30001}}) {
    const std::vector<float> x = random_floats(shape.numel(), 1, 95, 105);
    std::vector<double> probabilities, logarithms;
    for (auto row = x.begin(); row != x.end(); row += shape[-1]) {
      double total = 0;
      std::for_each(row, row + shape[-1], [&](double value) { total += std::exp(value); });
      std::for_each(row, row + shape[-1], [&](double value) {
        probabilities.push_back(std::exp(value) / total);
        logarithms.push_back(value - std::log(total));
      });
    }
    for_each_isa_and_thread_count([&] {
      CHECK(worst_row_error(run(Softmax{false}, {{shape, x}}, {{shape, DType::f32}})[0], probabilities, 0) < 5e-7);
      CHECK(worst_row_error(run(Softmax{true}, {{shape, x}}, {{shape, DType::f32}})[0], logarithms, 1) < 3e-7);
    });
  }
}

TEST_CASE("softmax: masked rows, far values and NaN") {
  const Array x({4, 2}, std::vector<float>{-kInf, -kInf, -30000, -30000, -kInf, 3, kNaN, -kInf});
  const float half = -0.693147182F;
  for_each_isa([&] {
    for (const bool logarithmic : {false, true}) {
      std::vector<float> y = run(Softmax{logarithmic}, {x}, {{{4, 2}, DType::f32}})[0].values();
      CHECK((std::isnan(y[6]) && std::isnan(y[7])));
      y.resize(6);
      CHECK((y == (logarithmic ? std::vector<float>{-kInf, -kInf, half, half, -kInf, 0}
                               : std::vector<float>{0, 0, 0.5F, 0.5F, 0, 1})));
    }
  });
}

void check_normalize(const Shape& shape, bool centered, float offset) {
  const std::int64_t length = shape[1];
  const std::vector<float> x = random_floats(shape.numel(), 1, offset - 1, offset + 1);
  const std::vector<float> weight = random_floats(length, 2), bias = random_floats(length, 3);
  std::vector<double> plain, affine, means, inverses;
  for (auto row = x.begin(); row != x.end(); row += length) {
    double sum = 0, squares = 0;
    std::for_each(row, row + length, [&](double value) { sum += value; });
    const double mean = means.emplace_back(centered ? sum / static_cast<double>(length) : 0);
    std::for_each(row, row + length, [&](double value) { squares += (value - mean) * (value - mean); });
    inverses.push_back(1 / std::sqrt(squares / static_cast<double>(length) + 1e-5));
    for (std::size_t at = 0; at < weight.size(); ++at) {
      plain.push_back((x[plain.size()] - mean) * inverses.back());
      affine.push_back(plain.back() * weight[at] + bias[at]);
    }
  }
  const Array y(shape, DType::f32), statistic({shape[0]}, DType::f32);
  for_each_isa_and_thread_count([&] {
    const Normalize kernel{centered, 1e-5F};
    CHECK(worst_row_error(run(kernel, {{shape, x}, {}, {}}, {y, {}, {}})[0], plain, 1) < 5e-7);
    const std::vector<Array> full =
        run(kernel, {{shape, x}, vector_of(weight), vector_of(bias)}, {y, statistic, statistic});
    CHECK(worst_row_error(full[0], affine, 1) < 5e-7);
    CHECK(worst_row_error(full[1], means, 1) < 2e-7);
    CHECK(worst_row_error(full[2], inverses, 0) < 3e-7);
  });
}

TEST_CASE("normalize: stays accurate when the mean is far from zero") {
  for (const Shape& shape : {Shape{3, 1}, Shape{300, 21}, Shape{5, 4099}}) {
    for (const bool centered : {true, false}) {
      for (const float offset : {0.0F, 50000.0F}) check_normalize(shape, centered, offset);
    }
  }
}

}  // namespace
}  // namespace harness
