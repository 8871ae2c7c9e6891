// Values, which never change, and the buffers behind them.
#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "plan/devices.hpp"

namespace torshq::detail {

struct QueuedTask;
class WeightForms;

struct PoolState {
  DeviceState& device;
  MemoryBlock block;
  std::size_t capacity;
  std::size_t used = 0;
  std::uint64_t generation = 0;  // resets so far
};

// No element of an integer buffer lies outside [lo, hi]. It lets indices be checked without being read.
struct IntegerBounds {
  std::int64_t lo = 0, hi = 0;
  // The bounds of the elements other than lo, and other than hi: labels often mark "ignored" with an outlying value.
  std::int64_t lo_of_rest = INT64_MIN, hi_of_rest = INT64_MAX;
};

struct Buffer : Pinned {
  enum class State : std::uint8_t {
    pending,
    computed,
    placeholder,  // a shape with no values
    lost,         // a launch failed after it began to write over this
  };
  static constexpr std::size_t kInPlaceBytes = 64;

  Buffer(DeviceState& home, std::size_t size) : device(home), bytes(size) {}
  ~Buffer();

  bool is(State expected) const { return state.load(std::memory_order_acquire) == expected; }
  bool pool_was_reset() const { return pool != nullptr && pool->generation != pool_generation; }
  // Gives it memory, unless it has some.
  void allocate();

  DeviceState& device;
  std::size_t bytes;
  std::byte* data = nullptr;
  std::atomic<State> state{State::pending};
  bool symbolic = false;     // an input of a frozen plan, or something computed from one
  std::uint64_t thread = 0;  // on which it is pending
  // While pending. A node lives only as long as one of its results, so work that nobody holds is never run.
  std::shared_ptr<QueuedTask> producer;
  const Buffer* replaces = nullptr;  // a hint, never followed: this may be written over that buffer
  std::optional<IntegerBounds> bounds;
  std::weak_ptr<WeightForms> forms;
  std::uint64_t origin = 0;  // the id of the recorded result that it was made for, if any

  // `data` points into one of these.
  MemoryBlock block;
  std::shared_ptr<const void> owner;
  std::shared_ptr<PoolState> pool;
  std::uint64_t pool_generation = 0;
  alignas(16) std::byte in_place[kInPlaceBytes];
};

struct Value {
  std::shared_ptr<Buffer> buffer;  // null: absent
  Layout layout;
  DType dtype = DType::f32;

  bool present() const { return buffer != nullptr; }
  const Shape& shape() const { return layout.shape; }
  int rank() const { return layout.rank(); }
  std::int64_t numel() const { return layout.numel(); }
  DeviceState& device() const { return buffer->device; }
  Value viewed(const Layout& other) const { return {buffer, other, dtype}; }
  Value permuted(const Shape& order) const { return viewed(layout.permuted(order)); }
};

// Dense, with neither memory nor a producer yet.
Value pending_value(const Shape& shape, DType dtype, DeviceState& device);
// Dense and computed: a copy of the host's memory.
Value uploaded(const void* host, const Shape& shape, DType dtype, DeviceState& device);
// Dense and computed: the host's memory itself, kept alive by `owner` if there is one.
Value wrapped(const void* host, const Shape& shape, DType dtype, std::shared_ptr<const void> owner);
Value placeholder(const Shape& shape, DType dtype, DeviceState& device);
// A computed copy on another device.
Value transferred(const char* op, const Value& value, DeviceState& device);
// Computes the value and writes its elements to the host in row-major order, cast to `dtype`.
void read_value(const char* op, const Value& value, DType dtype, void* host);

// Throws for a buffer of a pool that was reset.
void require_live(const char* op, const Buffer& buffer);
// Throws, with the cause, unless this thread can compute the buffer or it is computed.
void require_usable(const char* op, const Buffer& buffer);
// The same, and it is not symbolic.
void require_readable(const char* op, const Buffer& buffer);

}  // namespace torshq::detail
