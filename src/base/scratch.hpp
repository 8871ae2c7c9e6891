// Working memory for CPU kernels. It only grows, so a second run of the same work allocates nothing.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/scoped.hpp"

namespace torshq::detail {

class Scratch : Pinned {
 public:
  Scratch() = default;
  ~Scratch();

  // Uninitialized and aligned to kAlignment; valid until the innermost Frame ends.
  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<std::size_t>(count) * sizeof(T)));
  }

  class Frame : Pinned {
   public:
    [[nodiscard]] explicit Frame(Scratch& scratch) : scratch_(scratch), block_(scratch.block_), used_(scratch.used_) {}
    ~Frame() {
      scratch_.block_ = block_;
      scratch_.used_ = used_;
    }

   private:
    Scratch& scratch_;
    std::size_t block_, used_;
  };

 private:
  struct Block {
    std::byte* memory;
    std::size_t bytes;
  };
  void* take_bytes(std::size_t bytes);

  std::vector<Block> blocks_;
  std::size_t block_ = 0;  // the block in use
  std::size_t used_ = 0;   // of that block
};

}  // namespace torshq::detail
