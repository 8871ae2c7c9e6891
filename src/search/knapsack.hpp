// The multiple-choice knapsack, solved for every capacity at once.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

namespace torshq::detail {

struct KnapsackItem {
  std::size_t bytes = 0;
  double cost = 0;
  std::size_t time = 0;
};

// Of the ways to take one item from each group within the time limit, those that no other beats in both bytes and cost,
// by rising bytes and falling cost. It extends the unbeaten partial sums group by group (Nemhauser and Ullmann), which
// is exact. Should there be more than `most_sums` of those, it warns and treats sums of nearly equal bytes as equal.
class KnapsackFrontier {
 public:
  KnapsackFrontier(const std::vector<std::vector<KnapsackItem>>& groups, std::size_t time_limit,
                   std::size_t most_sums = 1 << 17);

  std::size_t size() const { return sums_.size(); }
  const KnapsackItem& total(std::size_t point) const { return sums_[point].total; }
  std::vector<std::size_t> choice(std::size_t point) const;  // an item of each group

 private:
  struct Link {
    std::uint32_t previous = 0, item = 0;
  };
  struct Sum {
    KnapsackItem total;
    Link link;
  };
  void keep_unbeaten(std::size_t time_limit, unsigned ignored_bits);

  std::vector<Sum> sums_;
  std::vector<std::vector<Link>> links_;  // by group, of the sums that were kept
};

}  // namespace torshq::detail
