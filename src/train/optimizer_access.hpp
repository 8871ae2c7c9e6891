// What checkpoints and estimates need of an optimizer.
#pragma once
#include <string>

#include "runtime/state_loader.hpp"
#include "train/optimizers.hpp"

namespace torshq::detail {

struct OptimizerAccess {
  static const std::string& name(const Optimizer& optimizer) { return optimizer.name_; }
  static void plan_load(Optimizer& optimizer, const std::string& prefix, StateLoader& loader) {
    optimizer.plan_load(prefix, loader);
  }

  // At its end, puts back the step counts and moments. The parameters are not its concern.
  class Restorer : Pinned {
   public:
    [[nodiscard]] explicit Restorer(Optimizer& optimizer)
        : slots_(optimizer.slots_, std::vector<Optimizer::Slot>(optimizer.slots_)), moments_(moments_of(optimizer)) {}

   private:
    static Tensors moments_of(const Optimizer& optimizer) {
      Tensors moments;
      for (const auto& slot : optimizer.slots_) moments.insert(moments.end(), slot.moments.begin(), slot.moments.end());
      return moments;
    }

    Override<std::vector<Optimizer::Slot>> slots_;
    StateRestorer moments_;
  };
};

}  // namespace torshq::detail
