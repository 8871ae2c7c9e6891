#include "search/drop_model.hpp"

#include <algorithm>
#include <cmath>

#include "search/tally.hpp"

namespace torshq::detail {
namespace {

// How far, relatively, a true drop strays from the proportion.
constexpr double kDropScatter = 0.5;

}  // namespace

double DropBelief::bound(double confidence) const { return mean + deviations_at(confidence) * deviation; }

// Weighted least squares through the origin. The weights depend on the slope, so it is iterated.
DropModel::DropModel(const std::vector<DropEvidence>& trials) {
  for (const DropEvidence& trial : trials) {
    if (trial.standard_error > 0 && (least_error_ == 0 || trial.standard_error < least_error_)) {
      least_error_ = trial.standard_error;
    }
  }
  if (least_error_ == 0) return;
  for (int round = 0; round < 20; ++round) {
    double products = 0, squares = 0;
    for (const DropEvidence& trial : trials) {
      const double spread = std::hypot(error_of(trial), kDropScatter * slope_ * trial.divergence);
      products += trial.drop / spread * (trial.divergence / spread);
      squares += trial.divergence / spread * (trial.divergence / spread);
    }
    if (squares == 0) return;
    slope_error_ = 1 / std::sqrt(squares);
    slope_ = std::max(products / squares, slope_error_ / 2);  // noise is not expected to help
  }
}

double DropModel::error_of(const DropEvidence& evidence) const {
  return std::max(evidence.standard_error, least_error_);
}

DropBelief DropModel::belief(const DropEvidence& evidence) const {
  if (slope_ == 0 || evidence.divergence == 0) return {evidence.drop, evidence.standard_error};
  const double error = error_of(evidence);
  // A drop that is clearly above the proportion shows that the proportion does not hold for it.
  const double expected = std::max(slope_ * evidence.divergence, evidence.drop - 2 * error);
  const double prior = std::hypot(kDropScatter * expected, slope_error_ * evidence.divergence);
  const double trust = prior * prior / (prior * prior + error * error);
  return {expected + trust * (evidence.drop - expected), std::sqrt(trust) * error};
}

double DropModel::cost(const DropEvidence& evidence) const {
  constexpr double kLeastShare = 0.25, kTieBreaker = 1e-12;
  return std::max(belief(evidence).mean, std::max(kLeastShare * slope_, kTieBreaker) * evidence.divergence);
}

}  // namespace torshq::detail
