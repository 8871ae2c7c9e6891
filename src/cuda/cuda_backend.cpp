// The CUDA back end, and how a GPU is found.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "base/error.hpp"
#include "base/half.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"
#include "cuda/lower.hpp"
#include "cuda/plan.hpp"

namespace torshq::detail {
namespace gpu {
namespace {

// A ring of page-locked memory, through which uploads pass without waiting for the work before them.
class Uploader : Pinned {
 public:
  void upload(std::byte* target, const std::byte* host, std::size_t bytes, cudaStream_t stream) {
    while (bytes > 0) {
      if (used_ == kPartBytes) advance(stream);
      const std::size_t length = std::min(bytes, kPartBytes - used_);
      std::byte* staged = static_cast<std::byte*>(parts_[part_].memory.get()) + used_;
      std::memcpy(staged, host, length);
      used_ += aligned_size(length);
      check(cudaMemcpyAsync(target, staged, length, cudaMemcpyHostToDevice, stream), "copying to the GPU");
      target += length;
      host += length;
      bytes -= length;
    }
  }

 private:
  static constexpr std::size_t kParts = 4, kPartBytes = 4 << 20;
  struct Part {
    Owned<void*, cudaFreeHost> memory;
    Event copied;
  };

  void advance(cudaStream_t stream) {
    if (parts_[part_].copied != nullptr)
      check(cudaEventRecord(parts_[part_].copied.get(), stream), "recording an event");
    Part& next = parts_[(part_ + 1) % kParts];
    if (next.copied == nullptr) {
      void* memory = nullptr;
      check(cudaMallocHost(&memory, kPartBytes), "allocating page-locked memory");
      next.memory.reset(memory);
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
      next.copied.reset(event);
    }
    check(cudaEventSynchronize(next.copied.get()), "work on the GPU");
    part_ = (part_ + 1) % kParts;
    used_ = 0;
  }

  Part parts_[kParts];
  std::size_t part_ = 0, used_ = kPartBytes;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, CUcontext context, const Target& target) : card_(index, context, target) {}

  void* allocate(std::size_t bytes) override {
    const Card::Turn turn(card_);
    return allocate_on_card(bytes);
  }

  // cudaFree waits for the work on the card.
  void release(void* memory) noexcept override {
    const CardScope scope(card_.context());
    check_quietly(cudaFree(memory), "freeing memory");
  }

  void upload(void* target, const void* host, std::size_t bytes) override {
    const Card::Turn turn(card_);
    uploader_.upload(static_cast<std::byte*>(target), static_cast<const std::byte*>(host), bytes, card_.stream());
  }

  void download(void* host, const void* source, std::size_t bytes) override {
    const CardScope scope(card_.context());
    check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, card_.stream()), "copying from the GPU");
    card_.synchronize();
  }

  void synchronize() override { card_.synchronize(); }
  bool half_matmul() const override { return true; }
  bool coded_results() const override { return true; }
  bool integer_attention(const IntegerAttention& kernel, std::int64_t width, std::int64_t out) const override {
    return fuses(kernel, width, out, card_.target());
  }
  bool rounded_attention() const override { return card_.target().has_tensor_cores(); }
  DType rounded_type(const Step& step, std::size_t input) const override {
    if (const auto* attention = std::get_if<RoundedAttention>(&step.kernel)) {
      const bool rounds =
          input <= RoundedAttention::kValue || input == RoundedAttention::kY || input == RoundedAttention::kYGradient;
      return rounds ? attention->type : DType::f32;
    }
    const auto* matmul = std::get_if<Matmul>(&step.kernel);
    if (matmul == nullptr || input < Matmul::kA) return DType::f32;
    return gpu::rounded_type(*matmul, step.inputs[Matmul::kA].layout.shape, step.inputs[Matmul::kB].layout.shape,
                             card_.target());
  }
  std::size_t packed_bytes(const CodeMatrix& matrix) const override { return packed_size(matrix); }

  void execute(const Kernel& kernel, const KernelCall& call) override {
    Signature signature{&kernel, {}, {}};
    SmallVector<std::uint64_t, Program::kMaxOperands + 1> addresses;
    const auto add_views = [&](Span<Operand> operands, std::vector<View>& views) {
      views.reserve(operands.size());
      for (const Operand& operand : operands) {
        const auto address = bit_cast<std::uint64_t>(operand.data);
        views.push_back(operand.present()
                            ? view_of(addresses.size(), operand.dtype, *operand.layout, alignment_of(address))
                            : View{});
        addresses.push_back(address);
      }
    };
    add_views(call.inputs, signature.inputs);
    add_views(call.outputs, signature.outputs);

    const Card::Turn turn(card_);
    const std::shared_ptr<const Routine> routine = card_.routines({&signature, 1})[0];
    addresses.push_back(card_.workspace(routine->workspace_bytes));
    for (const Task& task : routine->tasks) {
      words_ = task.words;
      for (const AddressSlot& binding : task.bindings) {
        words_[binding.word] = binding.kind == AddressSlot::Kind::address ? addresses[binding.index] + binding.offset
                                                                          : constant_word(binding, call.constants);
      }
      describe_matrices(task, words_.data());
      card_.launch(task, words_.data());
    }
  }

  std::unique_ptr<Executable> compile(std::vector<Step> steps) override { return make_plan(card_, std::move(steps)); }

 private:
  Card card_;
  Uploader uploader_;
  std::vector<std::uint64_t> words_;
};

// TORSHQ_CUDA_ARCH makes a card run the kernels of an older one: 80 for compute capability 8.0.
int architecture_limit(int card_architecture) {
  const std::string setting = environment_variable("TORSHQ_CUDA_ARCH");
  if (setting.empty()) return card_architecture;
  if (setting.size() > 3 || setting.find_first_not_of("0123456789") != std::string::npos) {
    fail("TORSHQ_CUDA_ARCH is \"", setting, "\", not a number such as 80");
  }
  return std::stoi(setting);
}

Backend* open_card(int index, std::string& why_not) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    why_not = status == cudaErrorInsufficientDriver ? "there is no NVIDIA driver, or it is too old: " : "";
    why_not += describe(status);
    return nullptr;
  }
  if (index < 0 || index >= count) {
    why_not = text("this machine has ", count, count == 1 ? " GPU" : " GPUs");
    return nullptr;
  }
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "asking about the GPU");
    return value;
  };
  const int architecture =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  const int limit = std::min(architecture, architecture_limit(architecture));
  const Target target = choose_target(architecture, limit, attribute(cudaDevAttrMultiProcessorCount));
  if (target.architecture == 0) {
    why_not = text("its compute capability is ", limit / 10, ".", limit % 10, ", and 7.5 is the least");
    return nullptr;
  }
  if (const cudaError_t status = cudaInitDevice(index, 0, 0); status != cudaSuccess) {
    why_not = describe(status);
    return nullptr;
  }
  CUcontext context = primary_context(index);
  const CardScope scope(context);
  return new CudaBackend(index, context, target);
}

struct OpenCards {
  std::mutex mutex;
  std::map<int, Backend*> by_index;
};

}  // namespace
}  // namespace gpu

Backend* cuda_backend(int index, std::string& why_not) {
  auto& cards = process_instance<gpu::OpenCards>();
  const std::lock_guard<std::mutex> lock(cards.mutex);
  Backend*& backend = cards.by_index[index];
  if (backend == nullptr) backend = gpu::open_card(index, why_not);
  return backend;
}

}  // namespace torshq::detail
