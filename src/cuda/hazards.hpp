// Which launches of a plan must wait for which. Different slots may share memory, so it depends on their addresses.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/span.hpp"

namespace torshq::detail::gpu {

struct Access {
  std::size_t slot;
  bool writes;
};

struct ByteRange {
  std::uint64_t begin = 0, end = 0;
};

class Hazards {
 public:
  explicit Hazards(std::size_t slots = 0) : slots_(slots), overlaps_(slots * slots), aliases_(slots), ranges_(slots) {}

  // Notes which slots overlap at these addresses. True if two do for the first time: an earlier order is then unsafe.
  bool note(Span<ByteRange> ranges);

  // For each launch, the fewest earlier ones that it must follow to be safe at all addresses noted so far.
  std::vector<std::vector<std::size_t>> order(Span<std::vector<Access>> launches) const;

 private:
  struct Moved {
    std::size_t slot;
    ByteRange range;
    std::uint64_t furthest_end;  // of this one and those before it
  };
  bool note_overlap(std::size_t a, std::size_t b);

  std::size_t slots_;
  std::vector<bool> overlaps_;  // [slots, slots]
  std::vector<std::vector<std::size_t>> aliases_;
  std::vector<ByteRange> ranges_;  // as last noted
  std::vector<Moved> moved_;       // by address
};

}  // namespace torshq::detail::gpu
