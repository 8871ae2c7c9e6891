#include "plan/weight_forms.hpp"

#include <algorithm>
#include <vector>

#include "base/instances.hpp"
#include "plan/lock.hpp"

namespace torshq::detail {
namespace {

struct WeightFormsMutex : GraphMutex {};

}  // namespace

struct WeightForms::Form {
  std::vector<std::int64_t> key;
  MemoryBlock memory;
  Form* older;
};

std::shared_ptr<WeightForms> WeightForms::of(Buffer& weight) {
  auto fresh = std::make_shared<WeightForms>();
  const GraphLock lock(process_instance<WeightFormsMutex>());
  if (std::shared_ptr<WeightForms> known = weight.forms.lock()) return known;
  weight.forms = fresh;
  return fresh;
}

WeightForms::~WeightForms() {
  for (const Form* form = newest_.load(); form != nullptr;) delete std::exchange(form, form->older);
}

// Threads that fill the same form at once each add theirs.
void* WeightForms::find(Span<std::int64_t> key, std::size_t bytes, FunctionRef<void(void*)> fill) {
  for (const Form* form = newest_.load(); form != nullptr; form = form->older) {
    if (std::equal(key.begin(), key.end(), form->key.begin(), form->key.end())) return form->memory.data();
  }
  auto form = std::make_unique<Form>(
      Form{{key.begin(), key.end()}, MemoryBlock(device_state(Device::cpu()), bytes), newest_.load()});
  fill(form->memory.data());
  while (!newest_.compare_exchange_weak(form->older, form.get())) {
  }
  return form.release()->memory.data();
}

PlanForms::PlanForms(const std::vector<SlotHome>& homes) {
  for (const SlotHome& home : homes)
    by_slot_.push_back(home.buffer != nullptr ? held_.emplace_back(WeightForms::of(*home.buffer)).get() : nullptr);
}

}  // namespace torshq::detail
