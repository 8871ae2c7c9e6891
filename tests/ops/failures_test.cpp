// Transfers, and back ends that fail.
#include "support/graph_checks.hpp"

namespace torshq::testing {
namespace {

TEST_CASE("a failed drain leaves its tensors pending, and a read retries") {
  const Tensor w = counting_tensor({3, 4}, 1, mock_device());
  const ModeScope deferred(Mode::deferred);
  const Tensor a = 2 * w;
  const Tensor b = 3 * a;
  const std::int64_t epoch = launch_stats().epoch;
  {
    const MockFailure failure(1, MockFailure::Of::kernel);
    CHECK_ERROR_SAYS(drain(), "mock status 700");
  }
  CHECK(launch_stats().epoch == epoch);

  const Tensor other = w + 1;
  drain();
  CHECK(other.is_computed());
  CHECK(launch_stats().epoch == epoch + 1);
  CHECK_FALSE((a.is_computed() || b.is_computed()));
  CHECK(b.to_vector() == counting(12, 6));
  CHECK(a.to_vector() == counting(12, 2));
}

TEST_CASE("new work that needs a failed tensor retries it at the next drain") {
  const ModeScope deferred(Mode::deferred);
  const Tensor failed = counting_tensor({3, 4}, 1, mock_device()) * 2;
  {
    const MockFailure failure(1, MockFailure::Of::kernel);
    CHECK_THROWS_AS(drain(), Error);
  }
  const Tensor later = failed * 2;
  drain();
  CHECK(later.is_computed());
  CHECK(later.to_vector() == counting(12, 4));
}

TEST_CASE("whichever call of the back end fails, nothing is lost and nothing leaks") {
  const auto job = [](const Tensor& host, std::int64_t variant) {
    const Tensor x = host.to(mock_device());
    return sum(relu(matmul(x, transpose(x, 0, 1)) - 900) + ones({variant, 1, 1}, mock_device()), {0, 2});
  };
  const Tensor host = counting_tensor({5, 7}, 1, Device::cpu());
  const std::size_t in_use = memory_stats(mock_device()).bytes_in_use;
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    std::int64_t nth = 1;
    for (bool failed = true; failed; ++nth) {
      const std::int64_t variant = nth + 40 * static_cast<std::int64_t>(mode);  // so that it compiles anew
      const Floats expected = job(host, variant).to_vector();
      release_cached_memory(mock_device());
      const ModeScope scope(mode);
      Tensor result;
      {
        const MockFailure failure(nth);
        const std::string message = message_of([&] { (result = job(host, variant)).to_vector(); });
        failed = failure.happened();
        const bool explained = message == "mock status 700" || message.find("out of memory on custom") == 0;
        CHECK_MESSAGE((explained || message == "nothing was thrown"), message);
        if (!failed) CHECK_FALSE(explained);
      }
      CHECK((result.defined() ? result : job(host, variant)).to_vector() == expected);
    }
    CHECK(nth > 6);
    CHECK(memory_stats(mock_device()).bytes_in_use == in_use);
  }
}

TEST_CASE("an update in place survives a failure before it, and is marked lost by one during it") {
  const ModeScope deferred(Mode::deferred);
  Tensor w = counting_tensor({5, 41}, 1, mock_device());
  w.assign(w * 2);
  {
    const MockFailure failure(1, MockFailure::Of::compilation);
    CHECK_ERROR_SAYS(drain(), "mock status 700");
  }
  CHECK(w.to_vector() == counting(205, 2));

  w.assign(w * 2);
  {
    const MockFailure failure(1, MockFailure::Of::kernel);
    CHECK_ERROR_SAYS(drain(), "mock status 700");
  }
  CHECK_ERROR_SAYS(w.to_vector(), "lost when a launch failed");
  w.assign(counting_tensor({5, 41}, 7, mock_device()));
  CHECK(w.to_vector() == counting(205, 7));
}

TEST_CASE("only moves and reads cross to a device, and each is counted") {
  const Tensor host = counting_tensor({3, 4}, 1, Device::cpu());
  reset_launch_stats();
  const MockCounts before = mock_counts();
  const Tensor there = host.to(mock_device());
  const Tensor result = transpose(there * 2 + there, 0, 1);
  CHECK(result.device() == mock_device());
  CHECK(launch_stats().downloads == 0);
  CHECK(result.to(Device::cpu()).to_vector() == transpose(host * 3, 0, 1).to_vector());
  CHECK(launch_stats().uploads == 1);
  CHECK(launch_stats().downloads == 1);
  CHECK(mock_counts().uploads == before.uploads + 1);
  CHECK(mock_counts().downloads == before.downloads + 1);
  CHECK_ERROR_SAYS(host + there, "add: the tensors are on different devices, cpu and custom:0");
}

TEST_CASE("one drain serves several devices") {
  const ModeScope deferred(Mode::deferred);
  const Tensor here = counting_tensor({3, 4}, 1, Device::cpu()) * 2;
  const Tensor there = counting_tensor({3, 4}, 1, mock_device()) * 3;
  const Tensor here_again = here * 2;
  drain();
  CHECK((there.is_computed() && here_again.is_computed()));
  CHECK(there.to_vector() == counting(12, 3));
  CHECK(here_again.to_vector() == counting(12, 4));
}

TEST_CASE("running out of memory is an error that leaves the library usable") {
  CHECK_ERROR_SAYS(zeros({1 << 30, 1 << 25}, test_device()), "out of memory");
  CHECK((counting_tensor({3, 40}) * 2).to_vector() == counting(120, 2));
}

TEST_CASE("a GPU that is not there is refused by name, or stood in for on request") {
  CHECK_ERROR_SAYS(Device::cuda(99), "cuda:99 is not available");
  CHECK(Device::cuda_if_available(99) == Device::cpu());
}

}  // namespace
}  // namespace torshq::testing
