#include "plan/plan_cache.hpp"

#include <list>
#include <unordered_map>

#include "base/instances.hpp"
#include "plan/lock.hpp"
#include "plan/profile.hpp"

namespace torshq::detail {
namespace {

struct PlanCache {
  static constexpr std::size_t kMostKeyWords = std::size_t{4} << 20U;  // a plan's size goes with its key's

  struct Entry {
    std::uint64_t hash;
    std::vector<std::int64_t> key;
    std::shared_ptr<const Plan> plan;
  };

  void trim() {
    while ((entries.size() > kMostCachedPlans && roomy_scopes == 0) ||
           (key_words > kMostKeyWords && entries.size() > 1)) {
      auto place = by_hash.equal_range(entries.front().hash).first;
      while (place->second != entries.begin()) ++place;
      by_hash.erase(place);
      key_words -= entries.front().key.size();
      entries.pop_front();
    }
  }

  GraphMutex mutex;
  std::list<Entry> entries;  // the last used comes last
  std::unordered_multimap<std::uint64_t, std::list<Entry>::iterator> by_hash;
  std::size_t key_words = 0, roomy_scopes = 0;
};

// Fletcher's sums, which need no multiplication for each word. Keys are compared in full anyway.
std::uint64_t hash_plan_key(const std::vector<std::int64_t>& key) {
  std::uint64_t sum = 0;
  std::uint64_t sum_of_sums = 0;
  for (const std::int64_t word : key) {
    sum += static_cast<std::uint64_t>(word);
    sum_of_sums += sum;
  }
  return sum * 0x9E3779B97F4A7C15ULL + sum_of_sums;
}

}  // namespace

Plan make_plan(Backend& backend, Draft draft, bool profiled) {
  optimize(draft, backend);
  Plan plan{place_results(draft), nullptr, draft.step_count()};
  if (profiled) {
    plan.executable = profiled_executable(backend, std::move(draft));
  } else {
    std::vector<Step> steps;
    steps.reserve(draft.steps.size());
    for (Step& step : draft.steps) steps.push_back(std::move(step));
    plan.executable = backend.compile(std::move(steps));
  }
  return plan;
}

std::shared_ptr<const Plan> find_plan(const std::vector<std::int64_t>& key) {
  const std::uint64_t hash = hash_plan_key(key);
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  for (auto [place, end] = cache.by_hash.equal_range(hash); place != end; ++place) {
    if (place->second->key != key) continue;
    cache.entries.splice(cache.entries.end(), cache.entries, place->second);
    return place->second->plan;
  }
  return nullptr;
}

void keep_plan(std::vector<std::int64_t> key, std::shared_ptr<const Plan> plan) {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  const std::uint64_t hash = hash_plan_key(key);
  std::list<PlanCache::Entry> added;  // joins the others only once nothing can throw
  added.push_back({hash, std::move(key), std::move(plan)});
  cache.by_hash.emplace(hash, added.begin());
  cache.key_words += added.front().key.size();
  cache.entries.splice(cache.entries.end(), added);
  cache.trim();
}

RoomyPlanCache::RoomyPlanCache() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  ++cache.roomy_scopes;
}

RoomyPlanCache::~RoomyPlanCache() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  --cache.roomy_scopes;
  cache.trim();
}

void forget_cached_plans() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  cache.by_hash.clear();
  cache.entries.clear();
  cache.key_words = 0;
}

std::size_t cached_plan_count() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  return cache.entries.size();
}

}  // namespace torshq::detail
