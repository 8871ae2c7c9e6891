// The parts of a decoder: rotary embedding, shared heads, and the cache.
#include "nn/key_value_cache.hpp"

#include <cmath>

#include "autograd/tape.hpp"
#include "nn/helpers.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/rotary.hpp"
#include "ops/shape/indexing.hpp"
#include "plan/memory.hpp"

namespace torshq::testing {
namespace {

Tensor drawn(const Shape& shape) { return randn(shape).to(test_device()); }
Tensor each_head_thrice(const Tensor& x) { return flatten(expand(unsqueeze(x, 2), {-1, -1, 3, -1, -1}), 1, 2); }

TEST_CASE("rotary embedding turns each pair by its angle, and leaves the rest") {
  const Tensor x = drawn({2, 3, 7});
  const Tensor angles = unsqueeze(arange(3, test_device()) * 500, 1) * rotary_frequencies(6, 1000, test_device());
  const std::vector<float> given = x.to_vector();
  for (const bool interleaved : {false, true}) {
    const std::vector<float> turned = rotary_embedding(x, cos(angles), sin(angles), interleaved).to_vector();
    for (std::size_t row = 0; row < 6; ++row) {
      for (std::size_t pair = 0; pair < 3; ++pair) {
        const double angle = static_cast<double>(row % 3 * 500) * std::pow(1000, -static_cast<double>(pair) / 3);
        const std::size_t a = 7 * row + (interleaved ? 2 * pair : pair), b = a + (interleaved ? 1 : 3);
        CHECK(std::abs(turned[a] - (given[a] * std::cos(angle) - given[b] * std::sin(angle))) < 1e-4);
        CHECK(std::abs(turned[b] - (given[a] * std::sin(angle) + given[b] * std::cos(angle))) < 1e-4);
      }
      CHECK(turned[7 * row + 6] == given[7 * row + 6]);
    }
  }
  CHECK_THROWS_WITH_AS(rotary_embedding(drawn({3, 4}), angles, angles), doctest::Contains("[3, 4]"), Error);
  CHECK_THROWS_WITH_AS(rotary_frequencies(5), doctest::Contains("must be even"), Error);
}

TEST_CASE("nine query heads share three key heads, under any mask") {
  const ExactScope exact;
  const Tensor query = drawn({2, 9, 4, 8}), key = parameter(drawn({2, 3, 6, 8})), value = drawn({2, 3, 6, 5});
  for (const Tensor& mask : {Tensor(), drawn({4, 6}), drawn({2, 1, 1, 6}) > -1, drawn({9, 4, 6})}) {
    const AttentionOptions options{mask, true};
    CHECK(equal(attention_weights(query, key, options), attention_weights(query, each_head_thrice(key), options)));
    Tape first;
    const Tensor shared = scaled_dot_product_attention(query, key, value, options);
    const Tensor gradient = first.gradients(sum(square(shared)), {key})[0];
    Tape second;
    const Tensor repeated =
        scaled_dot_product_attention(query, each_head_thrice(key), each_head_thrice(value), options);
    CHECK(allclose(gradient, second.gradients(sum(square(repeated)), {key})[0], 1e-4, 1e-5));
    CHECK(equal(shared, repeated));
  }
  CHECK_THROWS_WITH_AS(attention_weights(drawn({2, 8, 4, 8}), key), doctest::Contains("[2, 8]"), Error);
}

TEST_CASE("an f32 query takes half-precision keys, and an f32 input half-precision weights") {
  for (const DType half : {DType::f16, DType::bf16}) {
    const Tensor x = parameter(drawn({4, 8})), held = parameter(drawn({6, 8}).to(half));
    const Tensor wide = held.to(DType::f32), bias = drawn({6}).to(half);
    CHECK(equal(scaled_dot_product_attention(x, held, held), scaled_dot_product_attention(x, wide, wide)));
    CHECK(equal(linear(x, held, bias), linear(x, wide, bias.to(DType::f32))));
    Tape tape;
    const Tensors gradients = tape.gradients(sum(linear(x, held)), {x, held});
    CHECK(allclose(gradients[0], expand(sum(wide, 0), {4, 8}), 1e-5, 1e-5));
    CHECK(allclose(gradients[1].to(DType::f32), expand(sum(x, 0), {6, 8}), 1e-2, 1e-5));
    CHECK_THROWS_WITH_AS(linear(held, x), doctest::Contains("f32"), Error);
  }
}

TEST_CASE("the CPU's attention does not read the masked end of a cache") {
  const Tensor query = randn({1, 9, 1, 64}), key = randn({1, 3, 16, 64}), value = randn({1, 3, 16, 64});
  const auto in_cache = [](const Tensor& x) { return pad(x, {0, 0, 0, 8176}, PadMode::constant, std::nan("")); };
  const Tensor seen = arange(8192) < 16;
  for (const Tensor& mask : {seen, where(seen, zeros({1}), -HUGE_VAL)}) {
    CHECK(equal(scaled_dot_product_attention(query, in_cache(key), in_cache(value), {mask}),
                scaled_dot_product_attention(query, key, value)));
  }
}

TEST_CASE("a cache of each dtype gives the same bits at once and in pieces, close to attention without one") {
  const ExactScope exact;
  const Tensor query = drawn({2, 6, 70, 8}), key = drawn({2, 2, 70, 8}), value = drawn({2, 2, 70, 8});
  const Tensor plain = scaled_dot_product_attention(query, key, value, {{}, true});
  for (const auto& [dtype, most_error] : {std::pair(DType::f32, 0.0), {DType::f16, 1e-3}, {DType::i8, 1e-2}}) {
    const auto attended = [&, dtype = dtype](const std::vector<std::int64_t>& ends) {
      KeyValueCache cache(2, {2, 2, 8}, dtype, test_device());
      Tensors pieces;
      std::int64_t first = 0;
      for (const std::int64_t end : ends) {
        cache = KeyValueCache(cache.tensors());
        cache.reserve(end);
        const auto part = [&](const Tensor& x) { return slice(x, 2, first, end); };
        pieces.push_back(cache.attend(1, part(query), part(key), part(value), arange(first, end, 1, test_device())));
        first = end;
      }
      CHECK(cache.tensors()[0].dtype() == dtype);
      return concat(pieces, 2);
    };
    const Tensor whole = attended({70});
    CHECK(equal(attended({1, 63, 64, 65, 70}), whole));
    CHECK((norm(whole - plain) / norm(plain)).item<double>() <= most_error);
  }
}

TEST_CASE("a cache's room follows its length, and it refuses what does not fit") {
  KeyValueCache cache(1, {1, 1, 4}, DType::f16, test_device());
  const Tensor one = drawn({1, 1, 1, 4}), first = arange(1, test_device());
  CHECK_THROWS_WITH_AS(cache.attend(0, one, one, one, first), doctest::Contains("call reserve()"), Error);
  for (const std::int64_t length : {1, 64, 65, 1100, 8193}) {
    cache.reserve(length);
    CHECK(cache.capacity() >= length);
    CHECK(cache.capacity() < length + std::max<std::int64_t>(64, length / 8));
  }
  CHECK_THROWS_WITH_AS(cache.attend(1, one, one, one, first), doctest::Contains("no layer 1"), Error);
  CHECK_THROWS_WITH_AS(cache.attend(0, one, one, one, arange(2)), doctest::Contains("positions [2]"), Error);
  CHECK_THROWS_AS(cache.attend(0, one, one, one, first + cache.capacity()).to_vector(), Error);
  CHECK_THROWS_WITH_AS(KeyValueCache(1, {1, 1, 4}, DType::i32), doctest::Contains("i32"), Error);
  CHECK_THROWS_WITH_AS(KeyValueCache(Tensors{one}), doctest::Contains("not what tensors() gives"), Error);
}

}  // namespace
}  // namespace torshq::testing
