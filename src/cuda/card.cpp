#include "cuda/card.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/half.hpp"
#include "base/out_of_memory.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr std::size_t kMostRoutines = 8192, kSpareModules = 2048;

std::vector<std::int64_t> key_of(const Signature& signature) {
  std::vector<std::int64_t> key;
  key.reserve(64);
  append_key(*signature.kernel, key);
  key.push_back(static_cast<std::int64_t>(signature.inputs.size()));
  for (const std::vector<View>* views : {&signature.inputs, &signature.outputs}) {
    for (const View& view : *views) {
      key.push_back(view.present() ? static_cast<std::int64_t>(view.alignment * 256) + static_cast<int>(view.dtype)
                                   : 0);
      append_key(view.layout, key);
    }
  }
  return key;
}

}  // namespace

void* allocate_on_card(std::size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<std::size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    return nullptr;
  }
  check(status, "allocating memory");
  return memory;
}

View view_of(std::size_t place, DType dtype, const Layout& layout, std::size_t alignment) {
  return {static_cast<std::int32_t>(place), 0, alignment, dtype, {layout.shape, layout.strides}};
}

std::uint64_t constant_word(const AddressSlot& binding, Span<Constant> constants) {
  const Constant& constant = constants[binding.index];
  return binding.kind == AddressSlot::Kind::real ? bit_cast<std::uint32_t>(constant.real)
                                                 : static_cast<std::uint64_t>(constant.integer);
}

// The stream is a blocking one, so the program's own work on the default stream stays in order with ours.
Card::Card(int index, CUcontext context, const Target& target)
    : index_(index),
      context_(context),
      target_(target),
      stream_(make_stream(cudaStreamDefault)),
      recording_stream_(make_stream(cudaStreamNonBlocking)),
      modules_(target, index),
      module_limit_(kSpareModules) {}

void Card::synchronize() const {
  const CardScope scope(context_);
  check(cudaStreamSynchronize(stream()), "work on the GPU");
}

std::vector<std::shared_ptr<const Routine>> Card::routines(Span<Signature> signatures) {
  bound_caches();
  std::vector<std::shared_ptr<const Routine>> found;
  decltype(routines_) fresh;
  std::vector<Task*> tasks;
  for (const Signature& signature : signatures) {
    std::vector<std::int64_t> key = key_of(signature);
    if (const auto known = routines_.find(key); known != routines_.end()) {
      found.push_back(known->second);
      continue;
    }
    std::shared_ptr<const Routine>& entry = fresh[std::move(key)];
    if (entry == nullptr) {
      const auto routine = std::make_shared<Routine>(lower(signature, target_));
      for (Task& task : routine->tasks) tasks.push_back(&task);
      entry = routine;
    }
    found.push_back(entry);
  }
  if (!tasks.empty()) prepare(tasks);
  routines_.merge(fresh);
  return found;
}

void Card::prepare(std::vector<Task*>& tasks) {
  modules_.attach(tasks);
  for (Task* task : tasks) {
    if (task->blas_shape == nullptr) continue;
    if (blas_ == nullptr) blas_ = make_blas_handle();
    task->blas = std::make_shared<const BlasProduct>(blas_.get(), *task->blas_shape);
  }
}

// Plans keep what they use. The rest is made again when it is needed.
void Card::bound_caches() {
  if (routines_.size() > kMostRoutines || modules_.size() > module_limit_) routines_.clear();
  if (modules_.size() <= module_limit_) return;
  synchronize();
  modules_.trim();
  module_limit_ = modules_.size() + kSpareModules;
}

std::uint64_t Card::workspace(std::size_t bytes) {
  if (bytes > workspace_bytes_) {
    synchronize();
    workspace_bytes_ = 0;
    workspace_.reset();
    // Rounded up, so that it seldom grows.
    constexpr std::size_t kUnit = 8 << 20;
    const std::size_t rounded = (bytes + kUnit - 1) / kUnit * kUnit;
    workspace_.reset(allocate_on_card(rounded));
    if (workspace_ == nullptr)
      fail_for_memory("cuda:", index_, " is out of memory: a kernel needs ", byte_count(rounded), " to work in");
    workspace_bytes_ = rounded;
  }
  return bit_cast<std::uint64_t>(workspace_.get());
}

void Card::launch(const Task& task, const std::uint64_t* words) const {
  if (task.blas != nullptr) return task.blas->launch(words, stream());
  void* arguments = const_cast<std::uint64_t*>(words);
  const cudaError_t status = cudaLaunchKernel(task.module->function(), dim3(task.blocks[0], task.blocks[1]),
                                              dim3(task.threads), &arguments, task.shared_bytes, stream());
  if (status != cudaSuccess) fail("cuda: launching the kernel ", task.name, " failed: ", describe(status));
}

Graph Card::record(const Task& task, const std::uint64_t* words) const {
  cudaStream_t stream = recording_stream_.get();
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a matmul");
  Graph graph;
  cudaError_t status = cudaSuccess;
  {
    const AtExit end([&] {
      cudaGraph_t recorded = nullptr;
      status = cudaStreamEndCapture(stream, &recorded);
      graph.reset(recorded);
    });
    task.blas->launch(words, stream);
  }
  check(status, "recording a matmul");
  return graph;
}

}  // namespace torshq::detail::gpu
