// One GPU: its stream, its compiled routines and their workspace.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/blas.hpp"
#include "cuda/compiler.hpp"

namespace torshq::detail::gpu {

// Null when the card has no memory left.
void* allocate_on_card(std::size_t bytes);

// An operand whose first element has this alignment.
View view_of(std::size_t place, DType dtype, const Layout& layout, std::size_t alignment);

// The word that a binding to a constant stands for.
std::uint64_t constant_word(const AddressSlot& binding, Span<Constant> constants);

// All work goes through one stream, in the order in which threads get a Turn.
class Card : Pinned {
 public:
  Card(int index, CUcontext context, const Target& target);

  // Every other member is for the holder of one.
  class Turn : Pinned {
   public:
    [[nodiscard]] explicit Turn(Card& card) : lock_(card.mutex_), scope_(card.context_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    CardScope scope_;
  };

  CUcontext context() const { return context_; }
  const Target& target() const { return target_; }
  cudaStream_t stream() const { return stream_.get(); }
  void synchronize() const;

  // Ready to launch.
  std::vector<std::shared_ptr<const Routine>> routines(Span<Signature> signatures);
  // Valid until a larger one is asked for.
  std::uint64_t workspace(std::size_t bytes);

  void launch(const Task& task, const std::uint64_t* words) const;
  // A cuBLASLt task's launches, recorded and not run.
  Graph record(const Task& task, const std::uint64_t* words) const;

 private:
  void prepare(std::vector<Task*>& tasks);
  void bound_caches();

  std::mutex mutex_;
  int index_;
  CUcontext context_;
  Target target_;
  Stream stream_, recording_stream_;
  BlasHandle blas_;
  ModuleCache modules_;
  std::size_t module_limit_;
  std::map<std::vector<std::int64_t>, std::shared_ptr<const Routine>> routines_;
  Owned<void*, cudaFree> workspace_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace torshq::detail::gpu
