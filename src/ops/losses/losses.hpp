// Loss functions. An output and its target have the same shape unless a comment says otherwise: they never broadcast.
#pragma once
#include <cstdint>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {

// batch_mean divides the sum by the extent of the first axis. The mean of no elements is NaN.
enum class Reduction { mean, sum, batch_mean, none };

Tensor mse_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor huber_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean, float delta = 1);
Tensor smooth_l1_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean,
                      float beta = 1);
// The pinball loss, max(q * e, (q - 1) * e) with e = target - output. The output is [..., quantiles], and the target
// [...] or [..., 1].
Tensor quantile_loss(const Tensor& output, const Tensor& target, const std::vector<float>& quantiles,
                     Reduction reduction = Reduction::mean);

struct ClassLossOptions {
  Reduction reduction = Reduction::mean;  // over labels, the mean divides by the weights of those not ignored
  Tensor weight = {};                     // [classes]; it gets no gradient
  std::int64_t ignore_index = -100;
  float label_smoothing = 0;
};
// Logits are [classes] or [n, classes, ...]. The target is i32 or i64 labels, which lack the axis of the classes, or
// probabilities of the logits' shape.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const ClassLossOptions& options = {});
Tensor cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction);
// The same for scores that are log-probabilities already.
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, const ClassLossOptions& options = {});
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, Reduction reduction);

// Logarithms are at least -100, and a probability outside [0, 1] gives NaN. Weights broadcast, and get no gradient.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction = Reduction::mean,
                            const Tensor& weight = {});
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean, const Tensor& weight = {},
                                        const Tensor& positive_weight = {});

// target * (log(target) - log_probabilities). Reduction::batch_mean gives the divergence of a row.
Tensor kl_div(const Tensor& log_probabilities, const Tensor& target, Reduction reduction = Reduction::mean,
              bool log_target = false);

}  // namespace torshq
