#include "plan/devices.hpp"

#include <memory>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/instances.hpp"
#include "cpu/cpu_backend.hpp"
#include "plan/block_cache.hpp"
#include "plan/plan_cache.hpp"

namespace torshq {
namespace detail {

struct DeviceAccess {
  static Device cuda(int index) { return {Device::Kind::cuda, index}; }
  static Device custom(int index) { return {Device::Kind::custom, index}; }
};

namespace {

struct OpenDevice {
  OpenDevice(Device device, Backend& backend) : cache(device, backend), state{device, backend, cache} {}
  BlockCache cache;
  DeviceState state;
};

struct HostDevice : OpenDevice {
  HostDevice() : OpenDevice(Device::cpu(), cpu_backend()) {}
};

struct OtherDevices {
  DeviceState* find(Device device) const {
    for (const auto& entry : open) {
      if (entry->state.device == device) return &entry->state;
    }
    return nullptr;
  }

  GraphMutex mutex;
  std::vector<std::unique_ptr<OpenDevice>> open;
  int custom_count = 0;
};

bool open_cuda(int index, std::string& why_not) {
#ifdef TORSHQ_CUDA
  auto& devices = process_instance<OtherDevices>();
  const GraphLock lock(devices.mutex);
  const Device device = DeviceAccess::cuda(index);
  if (devices.find(device) != nullptr) return true;
  Backend* backend = cuda_backend(index, why_not);
  if (backend != nullptr) devices.open.push_back(std::make_unique<OpenDevice>(device, *backend));
  return backend != nullptr;
#else
  static_cast<void>(index);
  why_not = "this program was built without CUDA; define TORSHQ_CUDA and link torshq_cuda.cu";
  return false;
#endif
}

}  // namespace

DeviceState& device_state(Device device) {
  if (device.is_cpu()) return process_instance<HostDevice>().state;
  auto& devices = process_instance<OtherDevices>();
  const GraphLock lock(devices.mutex);
  return *devices.find(device);  // a Device is made only by opening it
}

Device register_backend(Backend& backend) {
  auto& devices = process_instance<OtherDevices>();
  const GraphLock lock(devices.mutex);
  const Device device = DeviceAccess::custom(devices.custom_count++);
  devices.open.push_back(std::make_unique<OpenDevice>(device, backend));
  return device;
}

}  // namespace detail

Device Device::cuda(int index) {
  std::string why_not;
  if (!detail::open_cuda(index, why_not)) detail::fail("cuda:", index, " is not available: ", why_not);
  return {Kind::cuda, index};
}

Device Device::cuda_if_available(int index) {
  std::string why_not;
  return detail::open_cuda(index, why_not) ? Device(Kind::cuda, index) : cpu();
}

MemoryStats memory_stats(Device device) { return detail::device_state(device).cache.stats(); }
void reset_peak_memory(Device device) { detail::device_state(device).cache.reset_peak(); }
void release_cached_memory(Device device) {
  if (device.is_cpu()) detail::forget_cached_plans();
  detail::device_state(device).cache.release_idle();
}
void synchronize(Device device) { detail::device_state(device).backend.synchronize(); }

}  // namespace torshq
