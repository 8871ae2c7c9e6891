// The checkpoint file: safetensors, with "model." and "optimizer." tensors, and the rest as JSON in its metadata.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "train/fit.hpp"

namespace torshq::detail {

// The samples' losses so far: `settled` on the host, and `recent` as it stood on the device.
struct LossTotals {
  double settled = 0;
  float recent = 0;
  std::int64_t batches = 0, samples = 0;
};

// How far fit() has come.
struct FitPosition {
  std::int64_t batches_per_epoch = 0;
  std::vector<EpochReport> epochs = {};
  LossTotals this_epoch = {};
  Tensors carried = {};  // the last step's outputs that are recurrent state; the others are undefined
};

// `position` may be null. To read one, give its batches_per_epoch, which the file must agree with.
void write_checkpoint(const std::string& path, const Module& model, const Optimizer& optimizer,
                      const FitPosition* position);
void read_checkpoint(const std::string& path, Module& model, Optimizer& optimizer, FitPosition* position);
// Gives every rank what a checkpoint of rank 0 would hold.
void share_checkpoint(Collectives& ranks, Module& model, Optimizer& optimizer, FitPosition& position);

}  // namespace torshq::detail
