// Where a tensor's memory lives.
#pragma once
#include <string>

namespace torshq {
namespace detail {
struct DeviceAccess;
}  // namespace detail

class Device {
 public:
  Device() = default;  // the CPU
  static Device cpu() { return {}; }
  // Throws when torshq_cuda.cu is not linked or there is no such GPU.
  static Device cuda(int index = 0);
  static Device cuda_if_available(int index = 0);

  bool is_cpu() const { return kind_ == Kind::cpu; }
  bool is_cuda() const { return kind_ == Kind::cuda; }
  int index() const { return index_; }
  std::string str() const { return is_cpu() ? "cpu" : (is_cuda() ? "cuda:" : "custom:") + std::to_string(index_); }

  bool operator==(const Device& other) const { return kind_ == other.kind_ && index_ == other.index_; }
  bool operator!=(const Device& other) const { return !(*this == other); }

 private:
  friend struct detail::DeviceAccess;
  enum class Kind { cpu, cuda, custom };
  Device(Kind kind, int index) : kind_(kind), index_(index) {}

  Kind kind_ = Kind::cpu;
  int index_ = 0;
};

}  // namespace torshq
