// The forms that CPU kernels keep of a weight. They last as long as a plan holds them.
#pragma once
#include <atomic>
#include <memory>
#include <vector>

#include "kernels/kept_forms.hpp"
#include "plan/frozen_draft.hpp"

namespace torshq::detail {

class WeightForms final : public KeptForms {
 public:
  // The same for all plans that read this buffer, so that a model holds one copy however many shapes it has seen.
  static std::shared_ptr<WeightForms> of(Buffer& weight);
  ~WeightForms();

  // Finding a form that exists takes no lock and allocates nothing.
  void* find(Span<std::int64_t> key, std::size_t bytes, FunctionRef<void(void*)> fill) override;

 private:
  struct Form;
  std::atomic<Form*> newest_{nullptr};
};

// Those of a frozen plan's weights.
class PlanForms {
 public:
  PlanForms() = default;
  explicit PlanForms(const std::vector<SlotHome>& homes);

  Span<KeptForms*> by_slot() const { return by_slot_; }

 private:
  std::vector<std::shared_ptr<WeightForms>> held_;
  std::vector<KeptForms*> by_slot_;
};

}  // namespace torshq::detail
