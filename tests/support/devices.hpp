// The devices that tests run on.
#pragma once
#include <cstddef>
#include <cstdint>

#include "base/device.hpp"

namespace torshq::testing {

// From TORSHQ_TEST_DEVICE: "cpu" (the default), "mock" or "cuda".
Device test_device();

// A back end with memory of its own. Its addresses cannot be followed on the host, so code that bypasses it crashes.
Device mock_device();

struct MockCounts {
  std::int64_t allocations = 0, uploads = 0, downloads = 0, compilations = 0, kernels = 0;
  std::int64_t calls() const { return allocations + uploads + downloads + compilations + kernels; }
};
MockCounts mock_counts();

// While it lives, the mock's `nth` call from now (1 is the next) of the chosen kind fails, once, with "mock status
// 700".
class MockFailure {
 public:
  enum class Of { any_call, allocation, compilation, kernel };
  explicit MockFailure(std::int64_t nth, Of kind = Of::any_call);
  MockFailure(const MockFailure&) = delete;
  MockFailure& operator=(const MockFailure&) = delete;
  ~MockFailure();

  bool happened() const { return countdown_ <= 0; }
  // For the mock: whether this call is the one.
  bool strikes(Of call) { return (kind_ == Of::any_call || kind_ == call) && --countdown_ == 0; }

 private:
  std::int64_t countdown_;
  Of kind_;
};

}  // namespace torshq::testing
