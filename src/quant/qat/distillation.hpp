// Training a quantized model to give its float model's outputs.
#pragma once
#include <memory>
#include <optional>

#include "train/fit.hpp"

namespace torshq {

struct DistillationOptions {
  enum class Match {
    logits,  // the divergence of the softmax over the last axis, at `temperature`, times its square
    values,  // the mean squared difference
  };
  Match match = Match::logits;
  float temperature = 2;
  // With a task loss the result is (1 - weight) * task + weight * distillation. Without one no labels are needed.
  std::optional<Loss> task = {};
  float weight = 0.5F;
};

// A loss for fit(). The teacher runs as in eval(), on its own device, and is never changed.
Loss distillation_loss(std::shared_ptr<Module> teacher, const DistillationOptions& options = {});

}  // namespace torshq
