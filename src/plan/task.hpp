// One kernel with its operands: what an op's lowering hands to the graph.
#pragma once
#include <cstdint>
#include <memory>

#include "base/small_vector.hpp"
#include "plan/value.hpp"

namespace torshq::detail {

//   KernelTask task(x.device(), Softmax{});
//   task.input(0, dense(x));
//   Value y = task.output(0, x.shape(), DType::f32);
//   task.submit();
struct KernelTask {
  // Has all the operand positions that the kernel's descriptor names, each absent.
  KernelTask(DeviceState& home, Kernel descriptor);
  // An empty Map.
  explicit KernelTask(DeviceState& home) : device(&home), kernel(blank_map()) {}

  void input(std::size_t position, Value value);
  // A new dense value. It may be used once the task is submitted.
  const Value& output(std::size_t position, const Shape& shape, DType dtype);
  // Checks the inputs' devices and states, then runs the kernel or queues it, as the mode says. Ends the task.
  void submit();

  DeviceState* device;
  Kernel kernel;
  SmallVector<Value, 2> inputs;
  SmallVector<Value, 1> outputs;
  SmallVector<Constant, 2> constants;  // a Map's, by the slots of its instructions

 private:
  // Value-initialization would clear the whole program, which takes a tenth of a tiny op's time.
  static Map blank_map() {
    Map map;
    return map;
  }
};

// A task that waits for a launch. It drops its inputs by being destroyed once it has run.
struct QueuedTask : Pinned {
  explicit QueuedTask(KernelTask&& queued) : task(std::move(queued)) {}

  KernelTask task;  // its outputs have no buffers: they are `results`
  SmallVector<std::weak_ptr<Buffer>, 1> results;
  unsigned output_mask = 0;         // which outputs are present
  const PoolState* pool = nullptr;  // of its results
  const char* op = "";
  std::uint64_t op_serial = 0;  // shared by the nodes of one op
  std::uint64_t sequence = 0;   // the order of issue
  std::uint64_t visit = 0;      // the last walk that reached it
  bool failed = false;
  std::shared_ptr<QueuedTask> next_to_free;
};

}  // namespace torshq::detail
