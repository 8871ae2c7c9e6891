// What any form of a layer would cost at the model's outputs, judged on a few samples without running the model again.
#pragma once
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "search/progress.hpp"
#include "search/replay.hpp"
#include "search/rubric.hpp"

namespace torshq::detail {

inline double decibels_of(double divergence) { return 0 - 10 * std::log10(divergence); }  // never -0

// The mean square of what a static range rounds away and clips. It is 0 for any other input.
class InputNoise {
 public:
  void add(const FormPointer& layer, const std::string& use, const Tensor& x);
  double mean() const { return count_ > 0 ? squares_.item<double>() / count_ : 0; }

 private:
  Tensor squares_;
  double count_ = 0;
};

// It keeps each layer's input, and the gradient of a random direction at the outputs by the layer's result. The square
// of that gradient times an error is, on average, the squared error that reaches the outputs.
// Use it under an InferenceScope.
class LayerErrors {
 public:
  // On about `samples` samples from all over the data, or as many as fit in a gigabyte. `rubric` is a divergence's.
  LayerErrors(Module& model, LayerIndex& index, const Dataset& data, const Rubric& rubric, std::int64_t samples,
              ProgressReporter& progress);

  // With this one layer quantized: the sum of the divergences of the parts.
  double divergence(std::size_t layer, const FormPointer& form) const;
  double input_noise(std::size_t layer, const FormPointer& form) const;
  std::size_t parts() const { return parts_.size(); }

 private:
  struct Call {
    LayerSample sample;
    std::string use;
    Tensor x, gradient;
    Tensor exact;  // the float result times the gradient, summed over the channels
  };
  struct Trace {
    std::vector<std::vector<Call>> calls;  // by layer
    std::size_t bytes = 0;
  };

  std::vector<Batch> pick_samples(const Dataset& data, std::int64_t samples);
  PartScorer scorer_of(const ScorePart& part, const Batch& batch, const Tensors& outputs) const;
  Tensor along_random_direction(const Batch& batch, const Tensors& outputs) const;
  Trace trace(const Batch& batch) const;
  Tensor projected(std::size_t layer, const Tensor& result, const Tensor& gradient) const;
  double local_divergence(std::size_t layer, const FormPointer& form) const;

  Module& model_;
  LayerIndex& index_;
  Feed feed_;
  MetricRule rule_;
  std::vector<ScorePart> parts_;  // the rubric's that have a gradient, and any carried state, for the calls to come
  std::vector<double> energies_;  // of each part, for one sample
  std::vector<Trace> traces_;
  std::int64_t samples_ = 0;
};

}  // namespace torshq::detail
