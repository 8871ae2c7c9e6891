#include "search/knapsack.hpp"

#include <doctest/doctest.h>

#include <map>
#include <string>
#include <utility>

#include "base/host.hpp"
#include "base/random.hpp"
#include "search/drop_model.hpp"

namespace torshq::detail {
namespace {

using Groups = std::vector<std::vector<KnapsackItem>>;

Groups random_groups(std::uint64_t key) {
  std::uint64_t draws = 0;
  const auto below = [&](std::uint32_t end) { return random_bits(key, draws++) % end; };
  Groups groups(6);
  for (std::vector<KnapsackItem>& group : groups) {
    for (std::uint32_t items = 1 + below(5); items > 0; --items)
      group.push_back({below(200), below(64) / 8.0, below(9)});
  }
  return groups;
}

KnapsackItem plus(const KnapsackItem& a, const KnapsackItem& b) {
  return {a.bytes + b.bytes, a.cost + b.cost, a.time + b.time};
}

std::map<std::size_t, double> frontier_by_enumeration(const Groups& groups, std::size_t time_limit) {
  std::vector<KnapsackItem> sums(1);
  for (const std::vector<KnapsackItem>& group : groups) {
    for (const KnapsackItem& before : std::exchange(sums, {})) {
      for (const KnapsackItem& item : group) sums.push_back(plus(before, item));
    }
  }
  std::map<std::size_t, double> least, frontier;
  for (const KnapsackItem& sum : sums) {
    if (sum.time <= time_limit && (least.count(sum.bytes) == 0 || sum.cost < least[sum.bytes]))
      least[sum.bytes] = sum.cost;
  }
  for (const auto& entry : least) {
    if (frontier.empty() || entry.second < frontier.rbegin()->second) frontier.insert(entry);
  }
  return frontier;
}

TEST_CASE("the knapsack's frontier is that of trying every combination") {
  for (std::uint64_t key = 0; key < 60; ++key) {
    const Groups groups = random_groups(key);
    const std::size_t time_limit = key % 50;
    const KnapsackFrontier frontier(groups, time_limit);
    std::map<std::size_t, double> found;
    for (std::size_t point = 0; point < frontier.size(); ++point) {
      const std::vector<std::size_t> choice = frontier.choice(point);
      KnapsackItem sum;
      for (std::size_t group = 0; group < groups.size(); ++group) sum = plus(sum, groups[group][choice[group]]);
      CHECK(sum.time <= time_limit);
      CHECK(sum.cost == frontier.total(point).cost);
      found[sum.bytes] = sum.cost;
    }
    CHECK(found == frontier_by_enumeration(groups, time_limit));
  }
}

TEST_CASE("a frontier too large to keep is thinned, with a warning") {
  Groups groups;
  for (std::size_t bit = 1; bit < 1024; bit *= 2) groups.push_back({{bit, 0}, {0, static_cast<double>(bit)}});
  std::string warning;
  set_log_sink([&](const std::string& message) { warning = message; });
  CHECK(KnapsackFrontier(groups, 0).size() == 1024);
  CHECK(warning.empty());
  const KnapsackFrontier thinned(groups, 0, 100);
  set_log_sink({});
  CHECK(thinned.size() == 64);
  CHECK(thinned.total(63).cost == 0);
  CHECK(warning.find("16 B") != std::string::npos);
}

TEST_CASE("a lucky drop is believed only as far as its divergence allows") {
  const DropModel model({{0.10, 0.004, 1.0}, {0.05, 0.003, 0.5}, {0.02, 0.003, 0.2}, {0, 0, 1e-5}});
  const DropEvidence lucky{-0.001, 0.004, 0.03}, unlucky{0.002, 0.004, 0.003};
  CHECK(model.belief(lucky).mean == doctest::Approx(0.0024).epsilon(0.1).scale(0));
  CHECK(model.cost(lucky) > 5 * model.cost(unlucky));
  CHECK(model.belief({0.05, 0.001, 0.001}).mean == doctest::Approx(0.05).epsilon(0.01).scale(0));
  CHECK(model.belief({0, 0, 0}).bound(0.99) == 0);
  CHECK(DropBelief{1, 2}.bound(0.975) == doctest::Approx(1 + 2 * 1.959964));
}

}  // namespace
}  // namespace torshq::detail
