#include "base/scratch.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "base/out_of_memory.hpp"

namespace torshq::detail {

Scratch::~Scratch() {
  for (const Block& block : blocks_) host_release(block.memory);
}

void* Scratch::take_bytes(std::size_t bytes) {
  if (bytes > SIZE_MAX / 2) fail_for_memory("out of memory: a kernel needs ", byte_count(bytes), " to work in");
  bytes = aligned_size(bytes);
  for (std::size_t block = block_, used = used_; block < blocks_.size(); ++block, used = 0) {
    if (bytes <= blocks_[block].bytes - used) {
      block_ = block;
      used_ = used + bytes;
      return blocks_[block].memory + used;
    }
  }
  // Each block is at least half again as large as the last, so that growing requests strand little memory.
  constexpr std::size_t kFirstBlock = std::size_t{128} << 10U;
  const std::size_t size = std::max(bytes, blocks_.empty() ? kFirstBlock : aligned_size(blocks_.back().bytes / 2 * 3));
  blocks_.reserve(blocks_.size() + 1);
  auto* memory = static_cast<std::byte*>(host_allocate(size));
  if (memory == nullptr) fail_for_memory("out of memory: a kernel needs ", byte_count(size), " to work in");
  blocks_.push_back({memory, size});
  block_ = blocks_.size() - 1;
  used_ = bytes;
  return memory;
}

}  // namespace torshq::detail
