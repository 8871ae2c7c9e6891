#include "cuda/hazards.hpp"

#include <algorithm>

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

bool Hazards::note(Span<ByteRange> ranges) {
  by_address_.clear();
  for (std::size_t slot = 0; slot < slots_; ++slot) {
    if (ranges[slot].begin < ranges[slot].end) by_address_.push_back(slot);
  }
  std::sort(by_address_.begin(), by_address_.end(),
            [&](std::size_t a, std::size_t b) { return ranges[a].begin < ranges[b].begin; });
  bool found = false;
  for (auto low = by_address_.begin(); low != by_address_.end(); ++low) {
    for (auto high = low + 1; high != by_address_.end() && ranges[*high].begin < ranges[*low].end; ++high) {
      if (overlaps_[*low * slots_ + *high]) continue;
      overlaps_[*low * slots_ + *high] = true;
      overlaps_[*high * slots_ + *low] = true;
      aliases_[*low].push_back(*high);
      aliases_[*high].push_back(*low);
      found = true;
    }
  }
  return found;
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
