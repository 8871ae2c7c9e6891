#include "search/knapsack.hpp"

#include <algorithm>
#include <limits>
#include <tuple>

#include "base/error.hpp"
#include "base/host.hpp"

namespace torshq::detail {

KnapsackFrontier::KnapsackFrontier(const std::vector<std::vector<KnapsackItem>>& groups, std::size_t time_limit,
                                   std::size_t most_sums)
    : sums_(1) {
  unsigned ignored_bits = 0;
  for (const std::vector<KnapsackItem>& group : groups) {
    std::vector<Sum> extended;
    for (std::uint32_t previous = 0; previous < sums_.size(); ++previous) {
      const KnapsackItem& before = sums_[previous].total;
      for (std::uint32_t number = 0; number < group.size(); ++number) {
        const KnapsackItem& item = group[number];
        if (item.time > time_limit - before.time) continue;
        extended.push_back(
            {{before.bytes + item.bytes, before.cost + item.cost, before.time + item.time}, {previous, number}});
      }
    }
    sums_ = std::move(extended);
    const bool time_matters = &group != &groups.back();
    if (!time_matters) {
      for (Sum& sum : sums_) sum.total.time = 0;
    }
    keep_unbeaten(time_limit, ignored_bits);
    while (sums_.size() > std::max(most_sums, time_limit + 1)) keep_unbeaten(time_limit, ++ignored_bits);
    std::vector<Link>& links = links_.emplace_back();
    links.reserve(sums_.size());
    for (const Sum& sum : sums_) links.push_back(sum.link);
  }
  if (ignored_bits > 0) {
    warn(text("search: there are too many recipes to weigh exactly, so sizes within ",
              byte_count(std::uint64_t{1} << ignored_bits), " of each other count as equal"));
  }
}

void KnapsackFrontier::keep_unbeaten(std::size_t time_limit, unsigned ignored_bits) {
  const auto order = [&](const Sum& sum) {
    return std::make_tuple(sum.total.bytes >> ignored_bits, sum.total.cost, sum.total.time, sum.link.previous,
                           sum.link.item);
  };
  std::sort(sums_.begin(), sums_.end(), [&](const Sum& a, const Sum& b) { return order(a) < order(b); });
  // Of the sums so far, none of which is larger: the least cost within each time.
  std::vector<double> least(time_limit + 1, std::numeric_limits<double>::infinity());
  std::size_t kept = 0;
  for (const Sum& sum : sums_) {
    const KnapsackItem total = sum.total;
    if (least[total.time] <= total.cost) continue;
    for (std::size_t time = total.time; time <= time_limit && least[time] > total.cost; ++time)
      least[time] = total.cost;
    sums_[kept++] = sum;
  }
  sums_.resize(kept);
}

std::vector<std::size_t> KnapsackFrontier::choice(std::size_t point) const {
  std::vector<std::size_t> items(links_.size());
  for (std::size_t group = links_.size(); group-- > 0;) {
    items[group] = links_[group][point].item;
    point = links_[group][point].previous;
  }
  return items;
}

}  // namespace torshq::detail
