// A Map's program, prepared for one launch and interpreted a block of positions at a time.
//
// Whatever is the same at every position is computed once, and whatever repeats with a short period (a value for each
// channel) is computed once into a table. The rest becomes a list of loops over registers that stay in the first-level
// cache. Dense inputs and outputs serve as registers where they are.
#pragma once
#include <cstddef>
#include <cstdint>
#include <new>

#include "cpu/map/loops.hpp"
#include "cpu/walk.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {

// The most positions in a block. The order of a float sum depends on it.
inline constexpr int kMapBlock = 512;

// A list of bounded length in scratch memory.
template <class T>
class ScratchList {
 public:
  void reserve(Scratch& scratch, std::size_t capacity) {
    first_ = scratch.take<T>(static_cast<std::int64_t>(capacity));
  }
  T& push(const T& item) { return *new (first_ + count_++) T(item); }
  T pop() { return first_[--count_]; }
  int size() const { return count_; }
  T& operator[](int index) const { return first_[index]; }
  T* begin() const { return first_; }
  T* end() const { return first_ + count_; }

 private:
  T* first_ = nullptr;
  int count_ = 0;
};

// A slot is a place in a thread's table of addresses.
struct MapPlan {
  static constexpr int kPositionSlot = 0;  // the block's first position, as an int64

  struct Slot {
    const void* fixed = nullptr;
    std::int64_t private_bytes = 0;  // or a buffer of the thread's own
  };
  // A slot that follows the position through dense memory, or through a table.
  struct Stream {
    int slot;
    const std::byte* data;
    std::int64_t element_size;
  };
  struct StridedInput {
    int slot;
    Walk walk;
  };
  struct Step {
    MapLoop loop;
    int out, in[3];
    LoopSettings settings;
  };
  struct FoldedOutput {
    int slot;
    Fold fold;
    const Operand* output;
  };

  std::int64_t count = 0;
  std::int64_t period = 0;  // of the tables
  ScratchList<Slot> slots;
  ScratchList<Stream> streams, tables;
  ScratchList<StridedInput> strided;
  ScratchList<Step> steps;
  ScratchList<FoldedOutput> folds;

  std::int64_t cost_per_position() const { return steps.size() + streams.size() + 2 * strided.size() + folds.size(); }
};

// False when there is nothing left to run: a Map of one block with no fold is finished in the planning.
bool plan_map(const Program& program, std::int64_t count, const KernelCall& call, MapPlan& plan);
// False, with nothing done, unless the Map takes many bytes to bytes.
bool run_by_byte_tables(const Map& map, const KernelCall& call);

// One thread's registers.
class MapMachine {
 public:
  // Blocks will start `pace` positions apart. Beyond kMapBlock, they are strips of rows and leave gaps.
  MapMachine(const MapPlan& plan, Scratch& scratch, std::int64_t pace);

  // Writes the plain outputs for up to kMapBlock positions.
  void run(std::int64_t first, int count);
  const void* address(int slot) const { return addresses_[slot]; }

 private:
  // The positions [first, last) of a strided input.
  struct Staged {
    std::byte* data;
    std::int64_t capacity, first, last;
  };
  // A few cache lines that a later block will need.
  struct Prefetch {
    int slot;
    std::int64_t bytes_ahead;
  };
  void plan_prefetches(Scratch& scratch, std::int64_t pace);
  const Prefetch* prefetch_share(const Prefetch* next) const;
  const void* fetch(const Walk& walk, Staged& staged, int count) const;

  const MapPlan& plan_;
  const void** addresses_;
  Staged* staged_;
  ScratchList<Prefetch> prefetches_;
  int prefetches_per_step_ = 0;
  std::int64_t position_ = 0;
};

void run_folding_map(const Map& map, const MapPlan& plan, const Team& team);
void run_exact_folds(const Map& map, const MapPlan& plan, const Team& team);
// The results of folding no elements.
void fill_empty_folds(const Map& map, const KernelCall& call);

}  // namespace torshq::detail
