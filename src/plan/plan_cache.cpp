#include "plan/plan_cache.hpp"

#include <list>
#include <unordered_map>

#include "base/instances.hpp"
#include "plan/lock.hpp"
#include "plan/profile.hpp"

namespace torshq::detail {
namespace {

struct PlanCache {
  struct Entry {
    std::size_t bytes() const { return work->bytes + key.size() * sizeof key[0]; }

    std::uint64_t hash;
    std::vector<std::int64_t> key;
    std::shared_ptr<const CachedWork> work;
  };
  // Freeing an entry takes other locks, so those that are dropped wait in a list of the caller's.
  using Entries = std::list<Entry>;

  Entries::iterator find(std::uint64_t hash, const std::vector<std::int64_t>& key) {
    for (auto [place, end] = by_hash.equal_range(hash); place != end; ++place) {
      if (place->second->key == key) return place->second;
    }
    return entries.end();
  }

  void drop(Entries::iterator entry, Entries& dropped) {
    auto place = by_hash.equal_range(entry->hash).first;
    while (place->second != entry) ++place;
    by_hash.erase(place);
    bytes -= entry->bytes();
    dropped.splice(dropped.end(), entries, entry);
  }

  void trim(Entries& dropped) {
    while ((entries.size() > kMostCachedPlans && roomy_scopes == 0) ||
           (bytes > kMostCachedPlanBytes && entries.size() > 1))
      drop(entries.begin(), dropped);
  }

  GraphMutex mutex;
  Entries entries;  // the last used comes last
  std::unordered_multimap<std::uint64_t, Entries::iterator> by_hash;
  std::size_t bytes = 0, roomy_scopes = 0;
};

void forget_cached_plans_if(FunctionRef<bool(std::int64_t owner)> test) {
  auto& cache = process_instance<PlanCache>();
  PlanCache::Entries dropped;
  const GraphLock lock(cache.mutex);
  for (auto next = cache.entries.begin(); next != cache.entries.end();) {
    const auto entry = next++;
    if (test(entry->key[0])) cache.drop(entry, dropped);
  }
}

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
  Plan plan{{}, place_results(draft), nullptr, draft.step_count()};
  plan.bytes = sizeof plan + plan.placement.temporaries.capacity() * sizeof(Placement::Temporary);
  for (const Step& step : draft.steps) plan.bytes += bytes_held_by(step);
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

std::shared_ptr<const CachedWork> find_cached_work(const std::vector<std::int64_t>& key) {
  const std::uint64_t hash = hash_plan_key(key);
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  const auto entry = cache.find(hash, key);
  if (entry == cache.entries.end()) return nullptr;
  cache.entries.splice(cache.entries.end(), cache.entries, entry);
  return entry->work;
}

void keep_work(const std::vector<std::int64_t>& key, std::shared_ptr<const CachedWork> work) {
  auto& cache = process_instance<PlanCache>();
  const std::uint64_t hash = hash_plan_key(key);
  PlanCache::Entries added, dropped;  // it joins the others only once nothing can throw
  added.push_back({hash, key, std::move(work)});
  const GraphLock lock(cache.mutex);
  if (const auto known = cache.find(hash, added.front().key); known != cache.entries.end()) cache.drop(known, dropped);
  cache.by_hash.emplace(hash, added.begin());
  cache.bytes += added.front().bytes();
  cache.entries.splice(cache.entries.end(), added);
  cache.trim(dropped);
}

RoomyPlanCache::RoomyPlanCache() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  ++cache.roomy_scopes;
}

RoomyPlanCache::~RoomyPlanCache() {
  auto& cache = process_instance<PlanCache>();
  PlanCache::Entries dropped;
  const GraphLock lock(cache.mutex);
  --cache.roomy_scopes;
  cache.trim(dropped);
}

void forget_cached_plans_of(std::int64_t owner) {
  forget_cached_plans_if([owner](std::int64_t found) { return found == owner; });
}

void forget_cached_plans() {
  forget_cached_plans_if([](std::int64_t /*owner*/) { return true; });
}

std::size_t cached_plan_bytes() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  return cache.bytes;
}

std::size_t cached_plan_count() {
  auto& cache = process_instance<PlanCache>();
  const GraphLock lock(cache.mutex);
  return cache.entries.size();
}

}  // namespace torshq::detail
