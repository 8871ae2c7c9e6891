// The CPU's attention kernel, against the products and softmax that it stands for.
#include "base/random.hpp"
#include "base/threads.hpp"
#include "ops/layers/attention.hpp"
#include "support/graph_checks.hpp"

namespace torshq::testing {
namespace {

Tensor heads(std::int64_t rows, std::int64_t width) { return transpose(randn({2, rows, 3, width}), 1, 2); }

TEST_CASE("fused attention agrees with its parts, across blocks, masks and threads") {
  for (const auto& [queries, keys] : {std::pair{1, 70}, {5, 3}, {130, 2100}, {700, 300}}) {
    const Tensor query = heads(queries, 8);
    const Tensor key = heads(keys, 8);
    const Tensor value = randn({3, keys, 5});
    for (const Tensor& mask : {Tensor(), rand({2, 1, 1, keys}) > 0.3, randn({queries, keys})}) {
      for (const bool causal : {false, true}) {
        const AttentionOptions options{mask, causal};
        const Tensor fused = scaled_dot_product_attention(query, key, value, options);
        CHECK(launch_stats().last_kernels == 1);
        CHECK(allclose(fused, matmul(attention_weights(query, key, options), value), 1e-4, 1e-5));
        const int threads = num_threads();
        set_num_threads(threads == 1 ? 3 : 1);
        CHECK(equal(scaled_dot_product_attention(query, key, value, options), fused));
        set_num_threads(threads);
      }
    }
  }
}

TEST_CASE("exact attention has the bits of its parts, whether or not it packs its keys once") {
  manual_seed(1);
  const ExactScope exact;
  for (const auto& [queries, keys, width] : {std::tuple{24, 70, 19}, {25, 70, 19}, {150, 600, 70}, {26, 4200, 128}}) {
    const Tensor query = randn({2, queries, width}), key = randn({keys, width});
    const Tensor value = transpose(randn({width, keys}), 0, 1);
    for (const bool causal : {false, true}) {
      const AttentionOptions options{{}, causal};
      CHECK(equal(scaled_dot_product_attention(query, key, value, options),
                  matmul(attention_weights(query, key, options), value)));
    }
  }
}

TEST_CASE("attention in half precision rounds its weights as its parts do, and holds no scores") {
  manual_seed(1);
  const ExactScope exact;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const auto& [queries, keys] : {std::pair{3, 1100}, {130, 150}}) {
      const Tensor query = heads(queries, 8).to(dtype), key = heads(keys, 8).to(dtype);
      const AttentionOptions options{randn({queries, keys}).to(dtype), true};
      for (const Tensor& value : {heads(keys, 21).to(dtype), transpose(randn({5, keys}).to(dtype), 0, 1)}) {
        const Tensor fused = scaled_dot_product_attention(query, key, value, options);
        CHECK(fused.dtype() == dtype);
        CHECK(equal(fused, matmul(attention_weights(query, key, options), value)));
      }
    }
    const Tensor x = randn({1024, 4}).to(dtype);
    const std::size_t before = memory_stats().bytes_in_use;
    reset_peak_memory();
    static_cast<void>(scaled_dot_product_attention(x, x, x));
    CHECK(memory_stats().bytes_peak - before < 4 * sizeof(float) * 1024 * 4);
  }
}

TEST_CASE("fused attention never holds all the scores") {
  const Tensor x = randn({2048, 4});
  const std::size_t before = memory_stats().bytes_in_use;
  reset_peak_memory();
  static_cast<void>(scaled_dot_product_attention(x, x, x, {{}, true}));
  CHECK(memory_stats().bytes_peak - before == sizeof(float) * 2048 * 4);
}

}  // namespace
}  // namespace torshq::testing
