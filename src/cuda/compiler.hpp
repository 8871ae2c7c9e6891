// Compiles generated code with NVRTC, for the card that is there.
#pragma once
#include <cstddef>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/span.hpp"
#include "cuda/routine.hpp"
#include "cuda/runtime.hpp"

namespace torshq::detail::gpu {

// The best architecture that NVRTC has for a card, and that is no higher than `limit`. 0 if there is none.
Target choose_target(int card_architecture, int limit, int multiprocessors);

// Machine code, or PTX when the target is not native. Needs no GPU.
std::string compile_task(const Task& task, const Target& target);

// One kernel, loaded on one card.
class CompiledCode : Pinned {
 public:
  CompiledCode(const std::string& image, const Task& task, int card);
  void* function() const { return kernel_; }

 private:
  Owned<cudaLibrary_t, cudaLibraryUnload> library_;
  cudaKernel_t kernel_ = nullptr;
};

class ModuleCache : Pinned {
 public:
  ModuleCache(const Target& target, int card) : target_(target), card_(card) {}

  // Gives each task that has source its module. What is new is compiled in parallel.
  void attach(Span<Task*> tasks);
  std::size_t size() const { return modules_.size(); }
  // Unloads those that no task holds. The card must be idle.
  void trim();

 private:
  Target target_;
  int card_;
  std::unordered_map<std::string, std::shared_ptr<const CompiledCode>> modules_;  // by source
};

}  // namespace torshq::detail::gpu
