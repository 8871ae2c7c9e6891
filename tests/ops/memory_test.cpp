// Pools, the arena, and updates in place.
#include "support/graph_checks.hpp"
#include "tensor/handle.hpp"

namespace torshq::testing {
namespace {

const void* address_of(const Tensor& tensor) { return detail::value_of(tensor).buffer->data; }

TEST_CASE("a tensor from a pool that was reset is refused") {
  for (const Mode mode : {Mode::eager, Mode::deferred}) {
    const ModeScope scope(mode);
    const Tensor w = counting_tensor({3, 4});
    Pool pool(4096, test_device());
    Tensor read;
    Tensor unread;
    {
      const PoolScope pooled(pool);
      read = w * 2;
      unread = w * 3;
    }
    CHECK(read.to_vector() == counting(12, 2));
    CHECK(pool.bytes_in_use() >= 48);
    pool.reset();
    drain();
    CHECK(pool.bytes_in_use() == 0);
    for (const Tensor& stale : {read, unread}) {
      CHECK_ERROR_SAYS(stale.to_vector(), "pool");
      CHECK_ERROR_SAYS(stale + w, "add: the tensor was in a pool");
      CHECK_ERROR_SAYS(transpose(stale, 0, 1), "pool");
      CHECK_ERROR_SAYS(stale.to(mock_device()), "pool");
      CHECK_ERROR_SAYS(parameter(stale), "pool");
    }
  }
}

TEST_CASE("a full pool says how much was needed") {
  const Tensor w = counting_tensor({10, 20});
  Pool pool(1000, test_device());
  const PoolScope pooled(pool);
  const Tensor first = w * 2;
  CHECK_ERROR_SAYS(w * 3, "the pool is full: 1632 bytes are needed, 800 of them for this tensor, and it has 1000");
  CHECK(first.to_vector() == counting(200, 2));
  pool.reset();
  CHECK((w * 3).to_vector() == counting(200, 3));
}

TEST_CASE("parameters and assigned values outlive the pool that they were computed in") {
  for (const Mode mode : {Mode::eager, Mode::deferred}) {
    const ModeScope scope(mode);
    Tensor w = counting_tensor({3, 4});
    Pool pool(4096, test_device());
    const PoolScope pooled(pool);
    const Tensor made = parameter(w * 5);
    w.assign(w * 2);
    pool.reset();
    static_cast<void>(full({3, 40}, -1, DType::f32, test_device()).to_vector());
    CHECK(w.to_vector() == counting(12, 2));
    CHECK(made.to_vector() == counting(12, 5));
  }
}

TEST_CASE("a pool on another device is refused") {
  Pool pool(4096, mock_device());
  const PoolScope pooled(pool);
  CHECK_ERROR_SAYS(ones({2}), "the result is on cpu but the pool is on custom:0");
}

TEST_CASE("an assigned value takes the old one's memory only when nobody holds that") {
  const ModeScope deferred(Mode::deferred);
  Tensor w = counting_tensor({10, 20});
  const void* original = address_of(w);
  w.assign(w * 2);
  drain();
  CHECK(address_of(w) == original);

  const Tensor row = select(w, 0, 1);
  w.assign(w * 2);
  drain();
  CHECK(address_of(w) != original);
  CHECK(row.to_vector() == counting(20, 2, 21));
  CHECK(w.to_vector() == counting(200, 4));
}

TEST_CASE("a value is not written over while it is read at other positions, or later") {
  const ModeScope deferred(Mode::deferred);
  Tensor w = counting_tensor({20, 20});
  const Floats symmetric = (w + transpose(w, 0, 1)).to_vector();
  w.assign(w + transpose(w, 0, 1));
  CHECK(w.to_vector() == symmetric);

  Tensor v = counting_tensor({10, 20});
  Tensor old = v.detach();
  v.assign(v * 2);
  const Tensor later = matmul(old, transpose(v, 0, 1));
  old = {};
  drain();
  const Tensor fresh = counting_tensor({10, 20});
  CHECK(later.to_vector() == matmul(fresh, transpose(fresh * 2, 0, 1)).to_vector());
}

TEST_CASE("wrapped memory is never copied and never written") {
  const Floats memory = counting(200);
  const ModeScope deferred(Mode::deferred);
  Tensor w = wrap_memory(memory.data(), {10, 20}, DType::f32);
  CHECK(address_of(w) == memory.data());
  w.assign(w * 2);
  CHECK(w.to_vector() == counting(200, 2));
  CHECK(memory == counting(200));
}

TEST_CASE("a cache is updated in place, by one plan for every offset") {
  const ModeScope deferred(Mode::deferred);
  Tensor cache = counting_tensor({2, 6, 16}, 0);
  const void* original = address_of(cache);
  for (std::int64_t offset = 0; offset < 6; ++offset) {
    reset_launch_stats();
    cache = slice_update(cache, counting_tensor({2, 1, 16}, static_cast<float>(offset)), 1,
                         index_tensor({offset}, {}, test_device()));
    drain();
    if (offset > 0) CHECK(launch_stats().plans_built == 0);
    CHECK(launch_stats().downloads == 0);
  }
  CHECK(address_of(cache) == original);
  CHECK(select(select(cache, 0, 1), 1, 0).to_vector() == counting(6, 17, 0));
}

TEST_CASE("temporaries share the arena by lifetime, and the estimate is the peak") {
  constexpr std::size_t kActivation = sizeof(float) * 256 * 32;
  const Tensor weight = computed_randn({32, 32});
  const Tensor x = computed_randn({256, 32});
  const ModeScope deferred(Mode::deferred);
  Tensor y = x;
  for (int layer = 0; layer < 20; ++layer) y = tanh(linear(y, weight));
  const MemoryEstimate estimate = pending_memory();
  CHECK_FALSE(y.is_computed());
  CHECK(estimate.bytes_inputs == kActivation + sizeof(float) * 32 * 32);
  CHECK(estimate.bytes_results == kActivation);
  CHECK(estimate.bytes_temporaries == 2 * kActivation);

  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  reset_peak_memory(test_device());
  drain();
  CHECK(memory_stats(test_device()).bytes_peak - before == estimate.bytes_total - estimate.bytes_inputs);
}

TEST_CASE("freed blocks are reused, and the cache of them stays in proportion") {
  release_cached_memory(mock_device());
  static_cast<void>(ones({300, 500}, mock_device()));
  const std::int64_t allocations = memory_stats(mock_device()).allocations;
  static_cast<void>(ones({500, 300}, mock_device()));
  CHECK(memory_stats(mock_device()).allocations == allocations);

  for (std::int64_t rows = 256; rows <= 2048; rows += 32) static_cast<void>(ones({rows, 1024}, mock_device()));
  CHECK(memory_stats(mock_device()).bytes_cached < 48'000'000);  // some 130 MB were asked for, in all size classes
  release_cached_memory(mock_device());
  CHECK(memory_stats(mock_device()).bytes_cached == 0);
}

}  // namespace
}  // namespace torshq::testing
