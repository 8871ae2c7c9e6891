#include "support/devices.hpp"

#include <cstring>
#include <mutex>
#include <set>
#include <vector>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"
#include "cpu/cpu_backend.hpp"
#include "plan/devices.hpp"

namespace torshq::testing {
namespace {

using detail::cpu_backend;

// Flips an address bit that no process maps.
void* flipped(const void* address) {
  constexpr std::uintptr_t kBit = std::uintptr_t{1} << (sizeof(void*) == 8 ? 54U : 31U);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return address == nullptr ? nullptr : reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) ^ kBit);
}

class MockBackend final : public detail::Backend {
 public:
  void* allocate(std::size_t bytes) override {
    if (strikes(counts.allocations, MockFailure::Of::allocation)) return nullptr;
    void* memory = cpu_backend().allocate(bytes);
    if (memory != nullptr) std::memset(memory, 0xFF, bytes);  // NaN, for whatever reads before it writes
    const std::lock_guard lock(mutex);
    if (memory != nullptr) blocks_.insert(memory);
    return flipped(memory);
  }
  void release(void* memory) noexcept override {
    const std::lock_guard lock(mutex);
    blocks_.erase(flipped(memory));
    cpu_backend().release(flipped(memory));
  }

  void upload(void* target, const void* host, std::size_t bytes) override {
    count_or_fail(counts.uploads, MockFailure::Of::any_call);
    std::memcpy(flipped(target), host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override {
    count_or_fail(counts.downloads, MockFailure::Of::any_call);
    std::memcpy(host, flipped(source), bytes);
  }

  std::size_t packed_bytes(const detail::CodeMatrix& matrix) const override {
    return cpu_backend().packed_bytes(matrix);
  }

  void execute(const detail::Kernel& kernel, const detail::KernelCall& call) override {
    count_or_fail(counts.kernels, MockFailure::Of::kernel);
    cpu_backend().execute(kernel, {on_host(call.inputs), on_host(call.outputs), call.constants, call.team});
  }

  std::unique_ptr<detail::Executable> compile(std::vector<detail::Step> steps) override {
    count_or_fail(counts.compilations, MockFailure::Of::compilation);
    return Backend::compile(std::move(steps));
  }

  std::mutex mutex;
  MockCounts counts;
  MockFailure* failure = nullptr;

 private:
  static std::vector<detail::Operand> on_host(detail::Span<detail::Operand> operands) {
    std::vector<detail::Operand> translated(operands.begin(), operands.end());
    for (detail::Operand& operand : translated) operand.data = flipped(operand.data);
    return translated;
  }

  bool strikes(std::int64_t& count, MockFailure::Of call) {
    const std::lock_guard lock(mutex);
    ++count;
    return failure != nullptr && failure->strikes(call);
  }
  void count_or_fail(std::int64_t& count, MockFailure::Of call) {
    if (strikes(count, call)) detail::fail("mock status 700");
  }

  std::set<void*> blocks_;  // a leak checker cannot follow the flipped addresses that the block cache keeps
};

MockBackend& mock() { return detail::process_instance<MockBackend>(); }

}  // namespace

Device mock_device() {
  static const Device device = register_backend(mock());
  return device;
}

Device test_device() {
  static const std::string name = detail::environment_variable("TORSHQ_TEST_DEVICE");
  if (name.empty() || name == "cpu") return Device::cpu();
  if (name == "mock") return mock_device();
  if (name == "cuda") return Device::cuda();
  detail::fail("TORSHQ_TEST_DEVICE must be cpu, mock or cuda, but is \"", name, "\"");
}

MockCounts mock_counts() {
  const std::lock_guard lock(mock().mutex);
  return mock().counts;
}

MockFailure::MockFailure(std::int64_t nth, Of kind) : countdown_(nth), kind_(kind) { mock().failure = this; }
MockFailure::~MockFailure() { mock().failure = nullptr; }

}  // namespace torshq::testing
