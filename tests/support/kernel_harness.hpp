// Runs one kernel on any back end, from arrays on the host, and checks that it wrote nothing but its outputs.
#pragma once
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "base/random.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/cpu_isa.hpp"
#include "kernels/backend.hpp"

namespace harness {

using torshq::DType;
using torshq::Shape;
using torshq::detail::Backend;
using torshq::detail::Constant;
using torshq::detail::Kernel;
using torshq::detail::Layout;

// Fills guards and blank outputs. As a float it is NaN, so that reading it shows too.
inline constexpr std::uint8_t kUnwritten = 0xFF;

template <class T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, float>) return DType::f32;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? DType::i8 : DType::u8;
  return sizeof(T) == 2 ? DType::f16 : sizeof(T) == 4 ? DType::i32 : DType::i64;
}

// An operand. The default one is absent.
struct Array {
  Array() = default;
  // An output.
  Array(const Shape& shape, DType type)
      : present(true),
        dtype(type),
        layout(Layout::dense(shape)),
        bytes(static_cast<std::size_t>(shape.numel()) * dtype_size(type), kUnwritten) {}
  template <class T>
  Array(const Shape& shape, const std::vector<T>& elements, DType type = dtype_of<T>()) : Array(shape, type) {
    REQUIRE(bytes.size() == elements.size() * sizeof(T));
    if (!bytes.empty()) std::memcpy(bytes.data(), elements.data(), bytes.size());
  }

  // The same buffer through other strides.
  Array viewed(const Layout& view) const {
    Array result = *this;
    result.layout = view;
    return result;
  }

  // An output in the very memory of an input.
  Array over_input(int place) const {
    Array result = *this;
    result.shared_input = place;
    return result;
  }

  // The whole buffer, in memory order.
  template <class T = float>
  std::vector<T> values() const {
    std::vector<T> elements(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(elements.data(), bytes.data(), bytes.size());
    return elements;
  }

  bool present = false;
  DType dtype = DType::f32;
  Layout layout;
  std::vector<std::uint8_t> bytes;
  int shared_input = -1;
  bool misaligned = false;  // aligned to its dtype only
};

// An array in a back end's memory, between guards.
class GuardedBuffer : torshq::detail::Pinned {
 public:
  GuardedBuffer(Backend& backend, const Array& array)
      : backend_(backend),
        front_(kGuard + (array.misaligned ? dtype_size(array.dtype) : 0)),
        size_(array.bytes.size()) {
    std::vector<std::uint8_t> image(front_ + size_ + kGuard, kUnwritten);
    std::copy(array.bytes.begin(), array.bytes.end(), image.data() + front_);
    memory_ = backend.allocate(image.size());
    REQUIRE(memory_ != nullptr);
    backend.upload(memory_, image.data(), image.size());
  }
  ~GuardedBuffer() { backend_.release(memory_); }

  void* data() const { return static_cast<std::uint8_t*>(memory_) + front_; }

  std::vector<std::uint8_t> read() const {
    std::vector<std::uint8_t> image(front_ + size_ + kGuard);
    backend_.download(image.data(), memory_, image.size());
    const std::uint8_t *first = image.data() + front_, *last = first + size_;
    const auto intact = [](const std::uint8_t* guard) {
      return std::count(guard, guard + kGuard, kUnwritten) == kGuard;
    };
    CHECK_MESSAGE(intact(first - kGuard), "a kernel wrote before an operand");
    CHECK_MESSAGE(intact(last), "a kernel wrote past an operand");
    return {first, last};
  }

 private:
  static constexpr int kGuard = 256;
  Backend& backend_;
  std::size_t front_, size_;
  void* memory_ = nullptr;
};

// Compiles the kernel as a plan of one step, runs it, and returns the outputs.
inline std::vector<Array> run(Backend& backend, const Kernel& kernel, const std::vector<Array>& inputs,
                              std::vector<Array> outputs, const std::vector<Constant>& constants = {}) {
  using torshq::detail::SlotUse;
  std::vector<std::unique_ptr<GuardedBuffer>> buffers;
  std::vector<void*> slots;
  torshq::detail::Step step{kernel, {}, {}};
  const auto use_of = [&](const Array& array) -> SlotUse {
    if (!array.present) return {};
    if (array.shared_input >= 0)
      return {step.inputs.at(static_cast<std::size_t>(array.shared_input)).slot, array.dtype, array.layout};
    buffers.push_back(std::make_unique<GuardedBuffer>(backend, array));
    slots.push_back(buffers.back()->data());
    return {static_cast<std::int32_t>(slots.size() - 1), array.dtype, array.layout};
  };
  for (const Array& input : inputs) step.inputs.push_back(use_of(input));
  for (const Array& output : outputs) step.outputs.push_back(use_of(output));

  const torshq::detail::Team team;
  torshq::detail::Launch launch{slots, constants, team};
  backend.compile({step})->run(launch);
  backend.synchronize();

  const auto read = [&](const SlotUse& use) { return buffers[static_cast<std::size_t>(use.slot)]->read(); };
  for (std::size_t place = 0; place < outputs.size(); ++place) {
    if (outputs[place].present) outputs[place].bytes = read(step.outputs[place]);
  }
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    const auto shares = [&](const Array& output) { return output.shared_input == static_cast<int>(place); };
    if (!inputs[place].present || std::any_of(outputs.begin(), outputs.end(), shares)) continue;
    CHECK_MESSAGE((read(step.inputs[place]) == inputs[place].bytes), "a kernel changed input ", place);
  }
  return outputs;
}

inline std::vector<Array> run(const Kernel& kernel, const std::vector<Array>& inputs, const std::vector<Array>& outputs,
                              const std::vector<Constant>& constants = {}) {
  return run(torshq::detail::cpu_backend(), kernel, inputs, outputs, constants);
}

template <class Body>
void for_each_isa(const Body& body) {
  const torshq::detail::AtExit restore([before = torshq::cpu_isa()] { torshq::set_cpu_isa(before); });
  for (const std::string& isa : torshq::available_cpu_isas()) {
    CAPTURE(isa);
    torshq::set_cpu_isa(isa);
    body();
  }
}

template <class Body>
void for_each_thread_count(const Body& body) {
  const torshq::detail::AtExit restore([before = torshq::num_threads()] { torshq::set_num_threads(before); });
  for (const int threads : {1, 2, 3}) {
    CAPTURE(threads);
    torshq::set_num_threads(threads);
    body();
  }
}

template <class Body>
void for_each_isa_and_thread_count(const Body& body) {
  for_each_thread_count([&] { for_each_isa(body); });
}

// Uniform in [lo, hi).
inline std::vector<float> random_floats(std::int64_t count, std::uint64_t seed, float lo = -1, float hi = 1) {
  std::vector<float> values(static_cast<std::size_t>(count));
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] = lo + (hi - lo) * (static_cast<float>(torshq::detail::mix_bits(seed, at) >> 40U) * 0x1p-24F);
  }
  return values;
}

// Uniform in [lo, hi].
template <class T>
std::vector<T> random_integers(std::int64_t count, std::uint64_t seed, std::int64_t lo, std::int64_t hi) {
  std::vector<T> values(static_cast<std::size_t>(count));
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] =
        static_cast<T>(lo + static_cast<std::int64_t>(torshq::detail::mix_bits(seed, at) >> 1U) % (hi - lo + 1));
  }
  return values;
}

}  // namespace harness
