#include "plan/value.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/error.hpp"
#include "base/host.hpp"
#include "plan/frozen_trace.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

template <class Integer>
IntegerBounds bounds_of_integers(const void* host, std::int64_t count) {
  IntegerBounds bounds{INT64_MAX, INT64_MIN, INT64_MAX, INT64_MIN};
  for (std::int64_t index = 0; index < count; ++index) {
    Integer element = 0;
    std::memcpy(&element, static_cast<const std::byte*>(host) + index * std::int64_t{sizeof element}, sizeof element);
    const std::int64_t value = element;
    if (value > bounds.lo_of_rest && value < bounds.hi_of_rest) continue;
    if (value != bounds.lo) bounds.lo_of_rest = std::min(bounds.lo_of_rest, std::max(bounds.lo, value));
    if (value != bounds.hi) bounds.hi_of_rest = std::max(bounds.hi_of_rest, std::min(bounds.hi, value));
    bounds.lo = std::min(bounds.lo, value);
    bounds.hi = std::max(bounds.hi, value);
  }
  return bounds;
}

std::optional<IntegerBounds> bounds_of_elements(const void* host, std::int64_t count, DType dtype) {
  switch (dtype) {
    case DType::i64: return bounds_of_integers<std::int64_t>(host, count);
    case DType::i32: return bounds_of_integers<std::int32_t>(host, count);
    case DType::u8:
    case DType::boolean: return bounds_of_integers<std::uint8_t>(host, count);
    default: return std::nullopt;
  }
}

Value computed_value(const Shape& shape, DType dtype, DeviceState& device) {
  Value value = pending_value(shape, dtype, device);
  value.buffer->allocate();
  value.buffer->state = Buffer::State::computed;
  return value;
}

const std::byte* first_element(const Value& value) {
  return value.buffer->data + static_cast<std::size_t>(value.layout.offset) * dtype_size(value.dtype);
}

// A read is not an op, so this goes past the queue and its counters.
void gather_elements(const Value& value, DType dtype, void* target) {
  Kernel kernel = Map{value.numel(), 1, 1, {}};
  Program& program = std::get_if<Map>(&kernel)->program;
  program.code.push_back({Opcode::load, {}, value.dtype});
  if (dtype != value.dtype) program.code.push_back({Opcode::cast, {}, dtype});
  program.stores.push_back({static_cast<Register>(program.code.size() - 1)});
  const Layout layout = Layout::dense(value.shape());
  const Operand input{const_cast<std::byte*>(first_element(value)), &value.layout, value.dtype};
  const Operand output{target, &layout, dtype};
  const Team team;
  const Scratch::Frame frame(team.scratch());
  value.device().backend.execute(kernel, {{&input, 1}, {&output, 1}, {}, team});
}

}  // namespace

// A chain of pending work is as long as the program made it, so the outermost destructor frees it in a loop.
Buffer::~Buffer() {
  if (producer == nullptr || producer.use_count() > 1) return;
  static thread_local std::shared_ptr<QueuedTask>* doomed = nullptr;
  if (doomed != nullptr) {
    producer->next_to_free = std::move(*doomed);
    *doomed = std::move(producer);
    return;
  }
  std::shared_ptr<QueuedTask> list = std::move(producer);
  doomed = &list;
  while (list != nullptr) {
    const std::shared_ptr<QueuedTask> node = std::move(list);
    list = std::move(node->next_to_free);
  }
  doomed = nullptr;
}

void Buffer::allocate() {
  if (data != nullptr) return;
  if (pool != nullptr) {
    const std::size_t start = aligned_size(pool->used);
    if (start + bytes > pool->capacity) {
      fail("the pool is full: ", start + bytes, " bytes are needed, ", bytes, " of them for this tensor, and it has ",
           pool->capacity);
    }
    data = pool->block.data() + start;
    pool->used = start + bytes;
  } else if (bytes <= kInPlaceBytes && device.is_host()) {
    data = in_place;
  } else {
    block = MemoryBlock(device, bytes);
    data = block.data();
  }
}

Value pending_value(const Shape& shape, DType dtype, DeviceState& device) {
  const auto bytes = static_cast<std::uint64_t>(shape.numel()) * dtype_size(dtype);
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) fail("a tensor of shape ", shape, " does not fit in memory");
  return {std::make_shared<Buffer>(device, static_cast<std::size_t>(bytes)), Layout::dense(shape), dtype};
}

Value uploaded(const void* host, const Shape& shape, DType dtype, DeviceState& device) {
  Value value = computed_value(shape, dtype, device);
  Buffer& buffer = *value.buffer;
  if (buffer.bytes == 0) return value;
  buffer.bounds = bounds_of_elements(host, value.numel(), dtype);
  if (dtype == DType::boolean && buffer.bounds->hi > 1) {
    fail("a boolean tensor's bytes must be 0 or 1, but one is ", buffer.bounds->hi);
  }
  device.backend.upload(buffer.data, host, buffer.bytes);
  if (!device.is_host()) ++graph_thread().stats.uploads;
  return value;
}

Value wrapped(const void* host, const Shape& shape, DType dtype, std::shared_ptr<const void> owner) {
  Value value = pending_value(shape, dtype, device_state(Device::cpu()));
  Buffer& buffer = *value.buffer;
  // Only memory in a block is ever written over.
  buffer.data = host != nullptr ? static_cast<std::byte*>(const_cast<void*>(host)) : buffer.in_place;
  buffer.owner = std::move(owner);
  buffer.state = Buffer::State::computed;
  return value;
}

Value placeholder(const Shape& shape, DType dtype, DeviceState& device) {
  Value value = pending_value(shape, dtype, device);
  value.buffer->state = Buffer::State::placeholder;
  return value;
}

Value transferred(const char* op, const Value& value, DeviceState& device) {
  if (value.buffer->is(Buffer::State::placeholder)) return placeholder(value.shape(), value.dtype, device);
  if (value.device().is_host() && value.layout.is_dense()) {
    require_readable(op, *value.buffer);
    compute({value.buffer.get()});
    return uploaded(first_element(value), value.shape(), value.dtype, device);
  }
  Value on_host = computed_value(value.shape(), value.dtype, device_state(Device::cpu()));
  read_value(op, value, value.dtype, on_host.buffer->data);
  on_host.buffer->bounds = value.buffer->bounds;
  return device.is_host() ? on_host : uploaded(on_host.buffer->data, value.shape(), value.dtype, device);
}

void read_value(const char* op, const Value& value, DType dtype, void* host) {
  require_readable(op, *value.buffer);
  compute({value.buffer.get()});
  const std::size_t bytes = static_cast<std::size_t>(value.numel()) * dtype_size(dtype);
  if (bytes == 0) return;
  DeviceState& device = value.device();
  if (dtype == value.dtype && value.layout.is_dense()) {
    device.backend.download(host, first_element(value), bytes);
  } else if (device.is_host() && reinterpret_cast<std::uintptr_t>(host) % dtype_size(dtype) == 0) {
    gather_elements(value, dtype, host);
  } else {
    const MemoryBlock staging(device, bytes);
    gather_elements(value, dtype, staging.data());
    device.backend.download(host, staging.data(), bytes);
  }
  if (!device.is_host()) ++graph_thread().stats.downloads;
}

void require_live(const char* op, const Buffer& buffer) {
  if (buffer.pool_was_reset()) fail(op, ": the tensor was in a pool that has since been reset");
}

void require_usable(const char* op, const Buffer& buffer) {
  require_live(op, buffer);
  switch (buffer.state.load(std::memory_order_acquire)) {
    case Buffer::State::computed: return;
    case Buffer::State::pending:
      if (buffer.thread == graph_thread().token) return;
      fail(op, ": the tensor is still pending on another thread, which must read it or call drain() first");
    case Buffer::State::placeholder:
      fail(op,
           ": the tensor has a shape but no values: it was made in a ShapesOnlyScope and has not been loaded, or it "
           "is a float weight that convert() dropped");
    case Buffer::State::lost:
      fail(op,
           ": the tensor's value was lost when a launch failed while updating it in place; assign or load it again");
  }
}

void require_readable(const char* op, const Buffer& buffer) {
  if (buffer.symbolic && freezes_model()) {
    fail(op,
         ": a branch, a size or an order follows the values of the model's inputs, but in a Runner and in generated ",
         "C the steps and shapes are fixed beforehand");
  }
  if (buffer.symbolic) {
    fail(op,
         ": the tensor depends on a Runner's inputs, or on those of a model that is being saved, so it has no value; ",
         "a frozen model cannot read its tensors");
  }
  require_usable(op, buffer);
  ++graph_thread().host_reads;
}

}  // namespace torshq::detail
