// Attention on integers, against its definition in docs/arithmetic.md.
#include "formats/integer_attention.hpp"

#include <cmath>

#include "autograd/tape.hpp"
#include "ops/layers/attention.hpp"
#include "ops/shape/indexing.hpp"
#include "support/graph_checks.hpp"
#include "support/kernel_harness.hpp"

namespace torshq::testing {
namespace {

using detail::AttentionBits;

// Query, key, mask and value.
Tensor attend(Tensors operands, AttentionBits bits, bool causal = false, Device device = test_device()) {
  detail::AttentionWeightsOp weights;
  weights.causal = causal;
  for (Tensor& operand : operands) operand = operand.defined() ? operand.to(device) : operand;
  return detail::apply_one(detail::on_integers(weights, bits), operands).to(Device::cpu());
}

bool same_bits(const Tensor& a, const Tensor& b) {
  const Floats first = a.to_vector(), second = b.to_vector();
  return a.shape() == b.shape() && std::equal(first.begin(), first.end(), second.begin(), [](float x, float y) {
           return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
         });
}

Tensor tokens(std::int64_t rows, std::int64_t width) {
  return transpose(randn({2, rows, 3, width}) * exp(randn({2, rows, 3, 1})), 1, 2);
}

// One query, in plain C++. Only the two elementary functions are the library's.
Floats by_definition(Floats query, const Floats& keys, const Floats& values, float key_max, float value_max) {
  const std::size_t width = query.size(), count = keys.size() / width;
  const auto of = [](Tensor (*function)(const Tensor&), float x) { return function(full({}, x)).item<float>(); };
  const auto scale_of = [&](const Floats& rows, std::size_t row, float qmax) {
    float size = 0;
    for (std::size_t at = 0; at < width; ++at) size = std::max(size, std::abs(rows[row * width + at]));
    return size / qmax;
  };
  for (float& x : query) x *= static_cast<float>(1 / std::sqrt(static_cast<double>(width)));
  const float lo = std::min(0.0F, *std::min_element(query.begin(), query.end()));
  const float scale = (std::max(0.0F, *std::max_element(query.begin(), query.end())) - lo) / 255;
  const float zero = std::nearbyint(-lo / scale);
  Floats scores;
  float top = -HUGE_VALF;
  for (std::size_t key = 0; key < count; ++key) {
    double sum = 0;
    for (std::size_t at = 0; at < width; ++at) {
      const float code = std::clamp(std::nearbyint(query[at] / scale) + zero, 0.0F, 255.0F);
      sum += double{code - zero} * double{std::nearbyint(keys[key * width + at] / scale_of(keys, key, key_max))};
    }
    scores.push_back(static_cast<float>(sum) * (scale * scale_of(keys, key, key_max)));
    top = std::max(top, scores[key] + of(log, scale_of(values, key, value_max)));
  }
  const float peak = *std::max_element(scores.begin(), scores.end()), step = of(exp, top - peak) / 255;
  double total = 0;
  Floats sums(width);
  for (std::size_t key = 0; key < count; ++key) {
    const float weight = of(exp, scores[key] - peak), own = scale_of(values, key, value_max);
    total += std::nearbyint(double{weight} * 0x1p44) * 0x1p-44;
    const float code = std::min(std::nearbyint(weight * own * (1 / step)), 255.0F);
    for (std::size_t at = 0; at < width; ++at) sums[at] += code * std::nearbyint(values[key * width + at] / own);
  }
  for (float& sum : sums) sum *= step * static_cast<float>(1 / total);
  return sums;
}

TEST_CASE("integer attention has the bits of its definition, and is near float attention") {
  const Tensor queries = randn({9, 20}) * 2, key = randn({70, 20}), value = randn({70, 20}) * exp(randn({70, 1}));
  for (const auto& [bits, key_max, value_max] : {std::tuple{AttentionBits{8, 8}, 127.0F, 127.0F}, {{4, 2}, 7, 1}}) {
    const Tensor result = attend({queries, key, {}, value}, bits);
    for (std::int64_t row = 0; row < 9; ++row) {
      CHECK(select(result, 0, row).to_vector() ==
            by_definition(select(queries, 0, row).to_vector(), key.to_vector(), value.to_vector(), key_max, value_max));
    }
  }
  const Tensor exact = scaled_dot_product_attention(queries, key, value);
  const Tensor error = attend({queries, key, {}, value}, {8, 8}) - exact;
  CHECK((sum(square(error)) / sum(square(exact))).item<double>() < 1e-3);
}

// The mock has no kernel for it, and so takes it step by step.
TEST_CASE("the kernel and the steps give the same bits, on each instruction set and in any layout") {
  for (const auto& [queries, keys, width, out] : {std::tuple{1, 70, 64, 64}, {5, 3, 7, 1}, {61, 530, 18, 83}}) {
    const Tensor query = tokens(queries, width), key = tokens(keys, width);
    const Tensor value = transpose(randn({2, 1, out, keys}), 2, 3);
    for (const Tensor& mask : {Tensor(), rand({2, 1, 1, keys}) > 0.3, randn({queries, keys})}) {
      for (const AttentionBits bits : {AttentionBits{8, 8}, {7, 0}, {0, 3}}) {
        const bool causal = !mask.defined() || bits.keys == 7;
        const Tensors operands = {query, key, mask, bits.keys == 7 && !mask.defined() ? Tensor() : value};
        const Tensor steps = attend(operands, bits, causal, mock_device());
        const auto check = [&] { CHECK(same_bits(attend(operands, bits, causal), steps)); };
        harness::for_each_isa(check);
        harness::for_each_thread_count(check);
      }
    }
  }
}

TEST_CASE("integer attention treats zeros, extremes and what is not finite alike on both routes") {
  const Tensor sizes = tensor({0, 1e-44F, 1e-38F, 1e-20F, 1, 1e18F, 3e38F, HUGE_VALF, NAN}, {9});
  const Tensor odd = clamp(randn({9, 6, 5}), -1, 1) * where(rand({9, 6, 1}) > 0.5, reshape(sizes, {9, 1, 1}), 1);
  const Tensor plain = randn({9, 6, 5}), mask = log(rand({9, 6, 6}) * (rand({9, 6, 1}) > 0.2).to(DType::f32));
  for (const Tensors& operands :
       {Tensors{odd, plain, mask, plain}, Tensors{plain, odd, mask, plain}, Tensors{plain, plain, mask, odd},
        Tensors{plain, plain, narrow(odd, 2, 0, 1), plain}}) {
    const Tensor steps = attend(operands, {8, 8}, false, mock_device());
    harness::for_each_isa([&] { CHECK(same_bits(attend(operands, {8, 8}), steps)); });
  }
  CHECK(same_bits(attend({plain, plain, full({6}, 0, DType::boolean), plain}, {8, 8}), zeros({9, 6, 5})));
  CHECK(same_bits(attend({plain, zeros({0, 5}), {}, zeros({0, 4})}, {8, 8}), zeros({9, 6, 4})));
  CHECK(attend({zeros({0, 5}), plain, {}, plain}, {8, 8}).shape() == Shape{9, 0, 5});
}

TEST_CASE("integer attention's sums are exact beyond 24 bits, and beyond 32") {
  for (const std::int64_t keys : {32768, 70001}) {
    const Tensor result = attend({ones({1, 4}), ones({keys, 4}), {}, full({keys, 2}, 127)}, {8, 8});
    const auto sum = static_cast<float>(keys * 255 * 127), inverse = static_cast<float>(1 / static_cast<double>(keys));
    CHECK(result.to_vector() == Floats(2, sum * (1.0F / 255 * inverse)));
  }
}

TEST_CASE("a query's result depends on neither masked keys, nor later tokens, nor its batch") {
  const Tensor query = tokens(50, 16), key = tokens(50, 16), value = tokens(50, 16);
  const Tensor at_once = attend({query, key, {}, value}, {8, 8}, true);
  const auto in_cache = [](const Tensor& x) { return concat({tokens(5, 16) * 100, x, tokens(22, 16) * 100}, 2); };
  const Tensor keys = in_cache(key), values = in_cache(value), places = arange(77) - 5;
  for (const std::int64_t token : {0, 1, 17, 49}) {
    const Tensor seen = logical_and(places >= 0, places <= token);
    for (const Tensor& mask : {seen, where(seen, zeros({77}), -1e9)}) {
      const auto second = [](const Tensor& x) { return select(x, 0, 1); };
      const Tensor step = attend({second(narrow(query, 2, token, 1)), second(keys), mask, second(values)}, {8, 8});
      CHECK(same_bits(step, second(narrow(at_once, 2, token, 1))));
    }
  }
}

TEST_CASE("the gradient passes straight through integer attention") {
  const Tensors operands = {parameter(randn({3, 8, 12})), parameter(randn({10, 12})), parameter(randn({8, 10})),
                            parameter(randn({2, 1, 10, 6}))};
  const Tensor direction = randn({2, 3, 8, 6});
  const auto gradients = [&](bool on_integers) {
    Tape tape;
    const Tensor y = on_integers
                         ? attend(operands, {8, 8}, true)
                         : scaled_dot_product_attention(operands[0], operands[1], operands[3], {operands[2], true});
    return tape.gradients(sum(y * direction), operands);
  };
  const Tensors found = gradients(true), wanted = gradients(false);
  for (std::size_t input = 0; input < 4; ++input)
    CHECK((sum(square(found[input] - wanted[input])) / sum(square(wanted[input]))).item<double>() < 1e-3);
}

}  // namespace
}  // namespace torshq::testing
