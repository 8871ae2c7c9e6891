// The forms that CPU kernels keep of a weight. They last as long as a plan holds them.
#pragma once
#include <atomic>
#include <memory>

#include "kernels/kept_forms.hpp"
#include "plan/value.hpp"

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

}  // namespace torshq::detail
