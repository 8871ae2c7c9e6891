#include "cuda/hazards.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace torshq::detail::gpu {
namespace {

// A set of launches.
class LaunchSet {
 public:
  explicit LaunchSet(std::size_t launches) : words_(launches / 64 + 1) {}

  bool has(std::size_t launch) const { return (words_[launch / 64] >> (launch % 64) & 1U) != 0; }
  void add(std::size_t launch) { words_[launch / 64] |= std::uint64_t{1} << (launch % 64); }
  void add(const LaunchSet& earlier) {
    for (std::size_t word = 0; word < earlier.words_.size(); ++word) words_[word] |= earlier.words_[word];
  }

 private:
  std::vector<std::uint64_t> words_;
};

// The launches that have touched a slot since it was last written, that one included.
struct SlotHistory {
  std::vector<std::size_t> writer, readers;
};

}  // namespace

// Few slots move between two launches, and only a pair that holds one of them can be new.
bool Hazards::note(Span<ByteRange> ranges) {
  moved_.clear();
  for (std::size_t slot = 0; slot < slots_; ++slot) {
    const ByteRange &range = ranges[slot], before = std::exchange(ranges_[slot], range);
    if (range.begin < range.end && (range.begin != before.begin || range.end != before.end))
      moved_.push_back({slot, range, 0});
  }
  std::sort(moved_.begin(), moved_.end(), [](const Moved& a, const Moved& b) { return a.range.begin < b.range.begin; });
  std::uint64_t furthest = 0;
  for (Moved& moved : moved_) moved.furthest_end = furthest = std::max(furthest, moved.range.end);

  bool found = false;
  for (std::size_t slot = 0; slot < slots_; ++slot) {
    const ByteRange& range = ranges[slot];
    if (range.begin >= range.end) continue;
    const auto starts_before_end = [&](const Moved& moved) { return moved.range.begin < range.end; };
    auto other = std::make_reverse_iterator(std::partition_point(moved_.begin(), moved_.end(), starts_before_end));
    for (; other != moved_.rend() && other->furthest_end > range.begin; ++other) {
      if (other->slot != slot && other->range.end > range.begin) found |= note_overlap(slot, other->slot);
    }
  }
  return found;
}

bool Hazards::note_overlap(std::size_t a, std::size_t b) {
  if (overlaps_[a * slots_ + b]) return false;
  overlaps_[a * slots_ + b] = true;
  overlaps_[b * slots_ + a] = true;
  aliases_[a].push_back(b);
  aliases_[b].push_back(a);
  return true;
}

std::vector<std::vector<std::size_t>> Hazards::order(Span<std::vector<Access>> launches) const {
  std::vector<SlotHistory> history(slots_);
  std::vector<LaunchSet> ancestors;
  std::vector<std::vector<std::size_t>> parents(launches.size());
  for (std::size_t launch = 0; launch < launches.size(); ++launch) {
    LaunchSet conflicts(launch);
    for (const Access& access : launches[launch]) {
      const auto meet = [&](std::size_t slot) {
        for (const std::size_t writer : history[slot].writer) conflicts.add(writer);
        if (!access.writes) return;
        for (const std::size_t reader : history[slot].readers) conflicts.add(reader);
      };
      meet(access.slot);
      std::for_each(aliases_[access.slot].begin(), aliases_[access.slot].end(), meet);
    }
    LaunchSet before(launch);
    for (std::size_t other = launch; other-- > 0;) {
      if (!conflicts.has(other) || before.has(other)) continue;
      parents[launch].push_back(other);
      before.add(other);
      before.add(ancestors[other]);
    }
    ancestors.push_back(std::move(before));
    for (const Access& access : launches[launch]) {
      if (access.writes) {
        history[access.slot] = {{launch}, {}};
      } else {
        history[access.slot].readers.push_back(launch);
      }
    }
  }
  return parents;
}

}  // namespace torshq::detail::gpu
