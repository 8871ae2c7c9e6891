// Which outputs a metric judges, and in which ways.
#pragma once
#include <string>
#include <vector>

#include "search/doubts.hpp"

namespace torshq::detail {

struct Rubric {
  // From the float model's outputs for the first batch. If those are very few, it runs some more batches. Without
  // `compares` there are only the parts that score.
  Rubric(const Metric& metric, Module& model, const Dataset& data, const Batch& first, const Tensors& outputs,
         bool compares);

  // Adds, after each part that Measurement::sample_levels has a level for, one that turns loud samples down to it. The
  // tallies do that by themselves; a gradient needs each sample's weight beforehand.
  void level_samples(const std::vector<double>& levels);
  // Whether this part's score is what Trial::divergence holds.
  bool is_divergence(const ScorePart& part) const;
  // What could not be told of the outputs, each as a sentence.
  std::vector<std::string> assumptions() const;

  MetricRule rule;
  std::vector<ScorePart> parts;  // the first one scores
  DataEvidence evidence;
};

}  // namespace torshq::detail
