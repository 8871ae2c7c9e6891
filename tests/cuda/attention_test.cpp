// Attention on the tensor cores, against its definition in f64.
#include <limits>

#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::detail::IntegerAttention;
using torshq::detail::RoundedAttention;

constexpr float kHidden = -std::numeric_limits<float>::infinity();

bool lacks_tensor_cores() { return find_gpu() == nullptr || !gpu().rounded_attention(); }

// An operand [batch, heads, rows, columns] with any strides.
struct Heads {
  explicit Heads(const Array& array) : layout(array.layout) {
    if (array.dtype != DType::boolean) values = array.values();
    for (std::size_t at = 0; array.dtype == DType::boolean && at < array.bytes.size(); ++at)
      values.push_back(array.bytes[at] != 0 ? 0 : kHidden);
  }
  float* line(std::int64_t head, std::int64_t row) {
    const Shape& strides = layout.strides;
    return values.data() + head / layout.shape[1] * strides[0] + head % layout.shape[1] * strides[1] + row * strides[2];
  }

  Layout layout;
  std::vector<float> values;
};

// [2, rows, 3, width] in memory.
Array tokens(std::int64_t rows, std::int64_t width, std::uint64_t seed) {
  return permuted(floats({2, rows, 3, width}, seed, -2, 2), {0, 2, 1, 3});
}

// The result and the gradients of the query, the key and the value, each [2, rows, 3, width].
std::vector<Array> by_definition(const RoundedAttention& attention, const std::vector<Array>& inputs) {
  Heads query(inputs[0]), key(inputs[1]), value(inputs[2]), mask(inputs[3]), by_y(inputs[RoundedAttention::kYGradient]);
  const std::int64_t queries = query.layout.shape[2], keys = key.layout.shape[2];
  const std::int64_t width = key.layout.shape[3], out = value.layout.shape[3];
  std::vector<Heads> results;
  for (const auto& [rows, columns] : {std::pair{queries, out}, {queries, width}, {keys, width}, {keys, out}})
    results.emplace_back(permuted(floats({2, rows, 3, columns}, 0, 0, 0), {0, 2, 1, 3}));
  const auto dot = [](const float* a, const float* b, std::int64_t count) {
    double sum = 0;
    for (std::int64_t at = 0; at < count; ++at) sum += double{a[at]} * b[at];
    return sum;
  };
  const auto add = [](float* to, double factor, const float* terms, std::int64_t count) {
    for (std::int64_t at = 0; at < count; ++at) to[at] += static_cast<float>(factor * terms[at]);
  };
  for (std::int64_t line = 0; line < 6 * queries; ++line) {
    const std::int64_t head = line / queries, row = line % queries;
    std::vector<double> weights;
    double peak = kHidden, total = 0;
    for (std::int64_t at = 0; at < (attention.causal ? row + 1 + keys - queries : keys); ++at) {
      weights.push_back(attention.scale * dot(query.line(head, row), key.line(head, at), width) +
                        (inputs[3].present ? mask.line(head, row)[at] : 0));
      peak = std::max(peak, weights.back());
    }
    if (peak == kHidden) continue;
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    std::int64_t at = 0;
    for (double& weight : weights) add(results[0].line(head, row), weight /= total, value.line(head, at++), out);
    const double overlap = dot(results[0].line(head, row), by_y.line(head, row), out);
    at = 0;
    for (const double weight : weights) {
      const double by_score =
          attention.scale * weight * (dot(by_y.line(head, row), value.line(head, at), out) - overlap);
      add(results[1].line(head, row), by_score, key.line(head, at), width);
      add(results[2].line(head, at), by_score, query.line(head, row), width);
      add(results[3].line(head, at++), weight, by_y.line(head, row), out);
    }
  }
  std::vector<Array> arrays;
  for (const Heads& result : results) arrays.emplace_back(result.layout.permuted({0, 2, 1, 3}).shape, result.values);
  return arrays;
}

void check_both_passes(DType type, bool causal, const Array& query, const Array& key, const Array& value,
                       const Array& mask = {}) {
  const std::int64_t queries = query.layout.shape[2], keys = key.layout.shape[2];
  CAPTURE(causal);
  CAPTURE(queries);
  CAPTURE(key.layout.shape.str());
  RoundedAttention attention{type, 1 / std::sqrt(static_cast<float>(key.layout.shape[3])), causal, false, 1};
  std::vector<Array> inputs = {query, key, value, mask, {}, {}, tokens(queries, value.layout.shape[3], 9)};
  if (mask.present) inputs[3].layout = mask.layout.broadcast_to({2, 3, queries, keys});
  const std::vector<Array> expected = by_definition(attention, inputs);
  const auto blank = [&](std::size_t result) { return Array(expected[result].layout.shape, DType::f32); };
  const Tolerance tolerance = {0, type == DType::bf16 ? 1.5e-2 : 2e-3};

  const std::vector<Array> forward =
      harness::run(gpu(), attention, inputs, {blank(0), Array({2, 3, queries, 2}, DType::f32), {}});
  compare(forward[0], expected[0], tolerance);
  RoundedAttention coding = attention;
  coding.coded = {0, 255};
  check_coded_result(coding, inputs, forward[0], 3);
  attention.gradient = true;
  inputs[RoundedAttention::kY] = permuted(forward[0], {0, 2, 1, 3});
  inputs[RoundedAttention::kRowStatistics] = forward[1];
  const std::vector<Array> gradients = harness::run(gpu(), attention, inputs, {blank(1), blank(2), blank(3)});
  for (std::size_t output = 0; output < 3; ++output) {
    CAPTURE(output);
    compare(gradients[output], expected[output + 1], tolerance);
  }
  compare(harness::run(gpu(), attention, inputs, {{}, blank(2), {}})[1], gradients[1]);
}

TEST_CASE("attention and its gradients, across tiles and the causal edge" * doctest::skip(lacks_tensor_cores())) {
  for (const auto& [queries, keys] : {std::pair{17, 3}, {64, 64}, {300, 300}, {70, 333}, {260, 90}}) {
    for (const bool causal : {false, true})
      check_both_passes(DType::bf16, causal, tokens(queries, 64, 1), tokens(keys, 64, 2), tokens(keys, 64, 3));
  }
}

TEST_CASE("attention at other widths, and with heads that share their keys" * doctest::skip(lacks_tensor_cores())) {
  for (const auto& [width, out] : {std::pair{8, 24}, {128, 128}, {72, 40}}) {
    const auto shared = [](const Array& one) {
      return one.viewed(one.layout.broadcast_to({2, 3, 200, one.layout.shape[3]}));
    };
    check_both_passes(DType::f16, true, misaligned(tokens(150, width, 1)), shared(floats({2, 1, 200, width}, 2)),
                      shared(floats({2, 1, 200, out}, 3)));
  }
}

TEST_CASE("attention under masks, with queries that see nothing" * doctest::skip(lacks_tensor_cores())) {
  const Array query = tokens(100, 32, 1), key = tokens(140, 32, 2), value = tokens(140, 32, 3);
  std::vector<std::uint8_t> padding(2 * 140, 1);
  std::fill_n(padding.begin(), 75, 0);
  check_both_passes(DType::f16, true, query, key, value, Array({2, 1, 1, 140}, padding, DType::boolean));
  std::vector<float> offsets = harness::random_floats(100 * 140, 4, -3, 3);
  std::fill_n(offsets.begin(), 210, kHidden);
  std::fill_n(offsets.begin() + 280, 200, std::numeric_limits<float>::lowest());
  check_both_passes(DType::f16, false, query, key, value, Array({100, 140}, offsets));
}

void check_integer_attention(const IntegerAttention& attention, const Array& query, const Array& key,
                             const Array& value, Array mask = {}) {
  CAPTURE(attention.causal);
  CAPTURE(key.layout.shape.str());
  const std::int64_t queries = query.layout.shape[2];
  if (mask.present) mask.layout = mask.layout.broadcast_to({2, 3, queries, key.layout.shape[2]});
  const std::vector<Array> inputs = {query, key, value, mask};
  const Array y = check_against_cpu(attention, inputs, {Array({2, 3, queries, value.layout.shape[3]}, DType::f32)})[0];
  IntegerAttention coding = attention;
  coding.coded = {3, 200};
  // The finer the codes, the more of them an estimate leaves in doubt.
  for (const float step : {0.0123F, 1e-3F}) check_coded_result(coding, inputs, y, 1, step);
}

TEST_CASE("integer attention gives the CPU's bits" * doctest::skip(lacks_tensor_cores())) {
  for (const auto& [queries, keys] :
       {std::pair{1, 70}, {64, 64}, {197, 197}, {70, 333}, {130, 9}, {3, 900}, {1430, 650}, {1500, 1530}}) {
    for (const bool causal : {false, true})
      check_integer_attention({0.4F, causal}, tokens(queries, 64, 1), tokens(keys, 64, 2), tokens(keys, 64, 3));
  }
  for (const auto& [width, out] : {std::pair{8, 24}, {128, 128}, {72, 40}}) {
    const auto shared = [](const Array& one) {
      return one.viewed(one.layout.broadcast_to({2, 3, 590, one.layout.shape[3]}));
    };
    check_integer_attention({-0.3F, true, 4, 2}, misaligned(tokens(50, width, 1)),
                            shared(floats({2, 1, 590, width}, 2)), shared(floats({2, 1, 590, out}, 3)));
  }
}

TEST_CASE("integer attention with sharp scores, and values of very unequal sizes" *
          doctest::skip(lacks_tensor_cores())) {
  for (const float octaves : {0.0F, 12.0F, 110.0F}) {
    std::vector<float> values = harness::random_floats(2 * 3 * 530 * 64, 3, -2, 2);
    const std::vector<float> sizes = harness::random_floats(2 * 3 * 530, 4, -octaves, octaves);
    for (std::size_t at = 0; at < values.size(); ++at) values[at] *= std::exp2(sizes[at / 64]);
    for (const float scale : {0.01F, 2.0F, 3e6F})
      check_integer_attention({scale, false}, tokens(400, 64, 1), tokens(530, 64, 2), Array({2, 3, 530, 64}, values));
  }
}

TEST_CASE("integer attention under masks, and with tokens of zeros, infinities and NaN" *
          doctest::skip(lacks_tensor_cores())) {
  const auto odd_tokens = [](std::int64_t rows, std::uint64_t seed) {
    std::vector<float> values = harness::random_floats(2 * 3 * rows * 32, seed, -2, 2);
    std::fill_n(values.begin() + 64, 32, 0.0F);
    values[300] = -kHidden;
    values[400] = std::nanf("");
    values[2500] = 3e38F;
    values[2501] = -3e38F;
    return Array({2, 3, rows, 32}, values);
  };
  const Array query = odd_tokens(40, 1), key = odd_tokens(75, 2), value = odd_tokens(75, 3);
  std::vector<std::uint8_t> padding(2 * 75, 1);
  std::fill_n(padding.begin(), 50, 0);
  check_integer_attention({1, true}, query, key, value, Array({2, 1, 1, 75}, padding, DType::boolean));
  std::vector<float> offsets = harness::random_floats(40 * 75, 4, -3, 3);
  std::fill_n(offsets.begin(), 100, kHidden);
  offsets[200] = std::nanf("");
  check_integer_attention({1, false}, query, key, value, Array({40, 75}, offsets));
  // Enough keys for estimates.
  offsets = harness::random_floats(40 * 600, 5, -3, 3);
  std::fill_n(offsets.begin(), 900, kHidden);
  std::fill_n(offsets.begin() + 1200, 600, std::numeric_limits<float>::lowest());
  offsets[2000] = std::nanf("");
  check_integer_attention({1, true}, query, odd_tokens(600, 2), odd_tokens(600, 3), Array({40, 600}, offsets));
}

}  // namespace
