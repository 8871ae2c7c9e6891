// What a drop is likely to be on other data.
//
// Among many noisy drops the best looking are the lucky ones. The divergence hardly varies from sample to sample, and
// drops are roughly proportional to it. So the trials give that proportion, it gives a prior for each drop, and the
// measurement updates the prior. Choosing by a posterior, unlike choosing by the measurement, does not bias it.
#pragma once
#include <vector>

namespace torshq::detail {

struct DropEvidence {
  double drop = 0, standard_error = 0, divergence = 0;
};

struct DropBelief {
  double mean = 0, deviation = 0;

  // The drop lies below it with this probability.
  double bound(double confidence) const;
};

class DropModel {
 public:
  explicit DropModel(const std::vector<DropEvidence>& trials);

  DropBelief belief(const DropEvidence& evidence) const;
  // For adding up over layers: never negative, so that luck in one layer pays for no harm in another.
  double cost(const DropEvidence& evidence) const;

 private:
  double error_of(const DropEvidence& evidence) const;

  double least_error_ = 0;  // that any trial showed: one in which no sample changed its score is not certain either
  double slope_ = 0, slope_error_ = 0;
};

}  // namespace torshq::detail
