// The three modes, and what a pending tensor sees.
#include <thread>

#include "base/random.hpp"
#include "plan/plan_cache.hpp"
#include "support/graph_checks.hpp"
#include "tensor/handle.hpp"

namespace torshq::testing {
namespace {

struct MovingWeight {
  Tensor w = counting_tensor({3, 4});
  void move() { w.assign(counting_tensor({3, 4}, -3)); }
};

TEST_CASE_FIXTURE(MovingWeight, "an eager result keeps the value that it was computed from") {
  const Tensor h = 2 * w;
  move();
  const Tensor c = 10 * h;
  CHECK(launch_stats().last_nodes == 1);
  CHECK(c.to_vector() == counting(12, 20));
}

TEST_CASE_FIXTURE(MovingWeight, "a deferred read is one launch, which computes every held tensor on its way") {
  const ModeScope deferred(Mode::deferred);
  reset_launch_stats();
  const Tensor a = 2 * w;
  const Tensor b = 3 * a;
  const Tensor unrelated = w + 1;
  CHECK_FALSE((a.is_computed() || b.is_computed()));
  CHECK(b.to_vector() == counting(12, 6));
  CHECK(launches_at("deferred graph") == 1);
  CHECK(launches_at("op") == 0);
  CHECK(launch_stats().last_nodes == 2);
  CHECK(launch_stats().last_kernels == 1);
  CHECK((a.is_computed() && b.is_computed()));
  CHECK_FALSE(unrelated.is_computed());
  move();
  CHECK((10 * a).to_vector() == counting(12, 20));
  CHECK(launch_stats().last_nodes == 1);
}

TEST_CASE_FIXTURE(MovingWeight, "a pending op sees the inputs that it was given") {
  const ModeScope deferred(Mode::deferred);
  const Tensor y = 2 * w;
  move();
  CHECK(y.to_vector() == counting(12, 2));
}

TEST_CASE_FIXTURE(MovingWeight, "checked mode drains after every op") {
  const ModeScope checked(Mode::checked);
  const std::int64_t epoch = launch_stats().epoch;
  const Tensor y = 2 * w;
  CHECK(y.is_computed());
  CHECK(launch_stats().epoch == epoch + 1);
}

TEST_CASE_FIXTURE(MovingWeight, "views of views keep their bytes when the tensor moves") {
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    const ModeScope scope(mode);
    w.assign(counting_tensor({3, 4}));
    const Tensor once = transpose(w, 0, 1);
    const Tensor twice = transpose(once, 0, 1);
    move();
    const Floats transposed = {1, 5, 9, 2, 6, 10, 3, 7, 11, 4, 8, 12};
    CHECK(once.to_vector() == transposed);
    CHECK(twice.to_vector() == counting(12));
    for (const Tensor& view : {once, twice}) {
      reset_launch_stats();
      CHECK(contiguous(view).to_vector() == view.to_vector());
      CHECK(launch_stats().last_nodes == 1);
    }
  }
}

TEST_CASE_FIXTURE(MovingWeight, "a held product is computed even where it could be fused away") {
  const ModeScope deferred(Mode::deferred);
  const Tensor bias = counting_tensor({2}, 100);
  const Tensor x = tensor({1, 0, 0, 1, 1, 0, 0, 1}, {4, 2}, test_device());
  const Tensors stored = {matmul(w, x)};
  const Tensor copy = stored[0];
  CHECK_FALSE(copy.is_computed());
  const Floats expected = {104, 206, 112, 214, 120, 222};
  CHECK((stored[0] + bias).to_vector() == expected);
  CHECK(copy.is_computed());
  move();
  CHECK((copy + bias).to_vector() == expected);
}

TEST_CASE_FIXTURE(MovingWeight, "a conversion that changes nothing still gives a tensor of its own") {
  const Tensors same = {w.to(w.device()), w.to(DType::f32), dropout(w, 0.5F, false), reshape(w, {3, 4})};
  move();
  for (const Tensor& kept : same) CHECK(kept.to_vector() == counting(12));
}

TEST_CASE_FIXTURE(MovingWeight, "drain runs what is held and nothing else") {
  const ModeScope deferred(Mode::deferred);
  reset_launch_stats();
  static_cast<void>(exp(w * 3));
  drain();
  CHECK(launches_at("deferred graph") == 0);
  const Tensor held = w * 5;
  static_cast<void>(held + 1);
  drain();
  CHECK(held.is_computed());
  CHECK(launch_stats().last_nodes == 1);
}

TEST_CASE_FIXTURE(MovingWeight, "an eager op computes inputs that a deferred scope left pending") {
  Tensor left;
  {
    const ModeScope deferred(Mode::deferred);
    left = w * 2;
  }
  CHECK_FALSE(left.is_computed());
  CHECK((left * 2).is_computed());
  CHECK(left.to_vector() == counting(12, 2));
}

TEST_CASE("a queue that is never read drains itself") {
  const ModeScope deferred(Mode::deferred);
  Tensor total = zeros({1}, test_device());
  reset_launch_stats();
  for (int step = 0; step < 100000; ++step) total = total + 1;
  CHECK(launches_at("deferred graph") >= 2);
  CHECK(launch_stats().last_nodes < 50000);
  CHECK(total.item() == 100000);
}

TEST_CASE("a replayed plan draws new dropout masks, the same as eager mode's") {
  const Tensor x = counting_tensor({7, 31});
  const auto draw = [&](Mode mode) {
    const ModeScope scope(mode);
    manual_seed(5);
    std::vector<Floats> masks;
    for (int step = 0; step < 3; ++step) {
      reset_launch_stats();
      masks.push_back((dropout(x, 0.5F, true) + 1).to_vector());
    }
    CHECK(launch_stats().plans_built == 0);
    return masks;
  };
  const std::vector<Floats> masks = draw(Mode::deferred);
  CHECK(masks == draw(Mode::eager));
  CHECK(masks[0] != masks[1]);
  CHECK(masks[1] != masks[2]);
}

TEST_CASE("scalars and the position of a batch are data, not part of the plan") {
  const Tensor data = counting_tensor({8, 16});
  const ModeScope deferred(Mode::deferred);
  for (int step = 0; step < 4; ++step) {
    reset_launch_stats();
    const auto rate = static_cast<float>(step + 1);
    CHECK((narrow(data, 0, 2 * step, 2) * rate).to_vector() == counting(32, rate, static_cast<float>(32 * step + 1)));
    if (step > 0) CHECK(launch_stats().plans_built == 0);
  }
}

TEST_CASE("the plan cache is bounded, and keeps the plan that is in use") {
  const Tensor x = counting_tensor({600}, 1, Device::cpu());
  const ModeScope deferred(Mode::deferred);
  static_cast<void>(abs(x).to_vector());
  for (std::int64_t length = 1; length <= 600; ++length) {
    static_cast<void>((narrow(x, 0, 0, length) + 1).to_vector());
    reset_launch_stats();
    static_cast<void>(abs(x).to_vector());
    REQUIRE(launch_stats().plans_built == 0);
  }
  CHECK(detail::cached_plan_count() == detail::kMostCachedPlans);
}

TEST_CASE_FIXTURE(MovingWeight, "another thread may read a computed tensor but not a pending one") {
  const ModeScope deferred(Mode::deferred);
  const Tensor pending = w * 2;
  Floats seen;
  std::string read_error;
  std::string op_error;
  Mode mode_there = Mode::checked;
  std::thread([&] {
    mode_there = current_mode();
    seen = (w * 3).to_vector();
    read_error = message_of([&] { pending.to_vector(); });
    op_error = message_of([&] { relu(pending); });
  }).join();
  CHECK(mode_there == Mode::eager);
  CHECK(seen == counting(12, 3));
  CHECK(read_error.find("another thread") != std::string::npos);
  CHECK(op_error.find("relu: the tensor is still pending on another thread") != std::string::npos);
  CHECK(pending.to_vector() == counting(12, 2));
}

TEST_CASE("threads share plans and weights, and each gets its own results") {
  const Tensor weight = counting_tensor({40, 30}, 0.25F);
  std::vector<int> wrong(4);
  std::vector<std::thread> threads;
  threads.reserve(wrong.size());
  for (std::size_t index = 0; index < wrong.size(); ++index) {
    threads.emplace_back([&, index] {
      const Tensor x = counting_tensor({5, 30}, static_cast<float>(index));
      const Floats expected = sum(relu(linear(x, weight)) * 2, 0).to_vector();
      const ModeScope deferred(Mode::deferred);
      for (int step = 0; step < 50; ++step) {
        wrong[index] += sum(relu(linear(x, weight)) * 2, 0).to_vector() == expected ? 0 : 1;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == std::vector<int>(4));
}

TEST_CASE("tensors made for their shapes alone take no memory, and say so when used") {
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  Tensor huge;
  {
    const ShapesOnlyScope shapes_only;
    huge = parameter(randn({1 << 20, 1 << 16}, test_device()) * 0.02);
  }
  CHECK(huge.shape() == Shape{1 << 20, 1 << 16});
  CHECK(memory_stats(test_device()).bytes_in_use == before);
  CHECK_ERROR_SAYS(sum(huge), "sum: the tensor has a shape but no values");
  CHECK_ERROR_SAYS(select(select(huge, 0, 0), 0, 0).item(), "ShapesOnlyScope");
}

}  // namespace
}  // namespace torshq::testing
