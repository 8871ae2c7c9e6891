// Parts of a model's data: some samples of a batch, and samples held out from calibration.
#pragma once
#include <cstdint>
#include <optional>
#include <utility>

#include "train/feed.hpp"

namespace torshq::detail {

// Use it under an InferenceScope.
class SampleCutter {
 public:
  SampleCutter(Module& model, const Dataset& data);

  // Not if the model fixes the size of its batches, or goes on from one to the next.
  bool can_cut() const { return can_cut_; }
  Batch cut(const Batch& batch, std::int64_t first, std::int64_t count) const;
  std::int64_t batch_samples() const { return batch_samples_; }  // of the first
  std::int64_t rough_samples() const { return batch_samples_ * static_cast<std::int64_t>(data_.size()); }
  // About three quarters of the data and the rest, unless there is too little.
  std::optional<std::pair<Dataset, Dataset>> held_out() const;

 private:
  Dataset data_;
  Feed feed_;
  std::int64_t batch_samples_ = 0;
  bool can_cut_ = false;
};

}  // namespace torshq::detail
