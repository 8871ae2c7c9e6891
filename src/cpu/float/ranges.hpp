// Cutting index ranges into blocks and tasks.
#pragma once
#include <algorithm>
#include <cstdint>

#include "base/shape.hpp"
#include "base/threads.hpp"

namespace torshq::detail::f32 {

using Index = std::int64_t;

inline constexpr Index kLineFloats = 16;  // a cache line, and the widest vector

struct IndexRange {
  Index first = 0, count = 0;

  Index end() const { return first + count; }
};

// [0, total) in nearly equal parts that start at multiples of `unit`. There is always a part, and none is empty unless
// the total is.
class Split {
 public:
  Split(Index total, Index parts, Index unit = 1)
      : total_(total),
        unit_(unit),
        units_(divide_up(total, unit)),
        parts_(std::max<Index>(1, std::min(parts, units_))) {}
  // The fewest parts of at most `size`, which is a multiple of the unit.
  static Split by_size(Index total, Index size, Index unit = 1) { return {total, divide_up(total, size), unit}; }

  Index parts() const { return parts_; }
  Index largest() const { return std::min(total_, divide_up(units_, parts_) * unit_); }
  IndexRange operator[](Index part) const {
    if (parts_ == 1) return {0, total_};
    return {start(part), start(part + 1) - start(part)};
  }

 private:
  Index start(Index part) const { return std::min(total_, divide_up(units_ * part, parts_) * unit_); }

  Index total_, unit_, units_, parts_;
};

// How many threads work of this many multiply-adds can keep busy for longer than it takes to hand it to them.
inline Index useful_threads(const Team& team, double multiply_adds) {
  constexpr double kLeastShare = 400e3;
  return static_cast<Index>(std::clamp(multiply_adds / kLeastShare, 1.0, static_cast<double>(team.size())));
}

inline double volume(Index a, Index b, Index c = 1) {
  return static_cast<double>(a) * static_cast<double>(b) * static_cast<double>(c);
}

// Team::run, without waking anybody when one thread is enough.
inline void run_tasks(const Team& team, Index threads, Index count, FunctionRef<void(Index, Scratch&)> task) {
  if (threads > 1 && count > 1) return team.run(count, task);
  for (Index index = 0; index < count; ++index) {
    const Scratch::Frame frame(team.scratch());
    task(index, team.scratch());
  }
}

}  // namespace torshq::detail::f32
