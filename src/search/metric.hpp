// Scoring a model on data, and comparing tensors.
#pragma once
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/module.hpp"
#include "train/dataset.hpp"

namespace torshq {
class Metric;

namespace detail {
struct MetricRule;
const MetricRule& rule_of(const Metric& metric);
}  // namespace detail

// Judges a model's first output. Logits have their classes on the last axis, as in [batch, time, classes]. Labels lack
// that axis, and those that are -100 do not count.
class Metric {
 public:
  enum class Better { higher, lower };

  static Metric accuracy(int top = 1);  // the share of labels that are among the `top` largest logits
  static Metric cross_entropy();
  static Metric perplexity();
  static Metric mse();
  static Metric mae();

  // These compare with the float model's outputs, and need no labels.
  static Metric divergence();     // the squared error over the float outputs' energy: for outputs of any kind
  static Metric kl_divergence();  // of the softmax of logits, in nats
  static Metric agreement();      // the share of predicted classes that stay the same

  // "accuracy", "top5", "cross_entropy", "perplexity", "mse", "mae", "divergence", "kl_divergence" or "agreement".
  static Metric parse(const std::string& name);

  // The mean of all the values, which have the samples on their first axis.
  static Metric per_sample(std::string name, Better better,
                           std::function<Tensor(const Tensor& output, const Batch& batch)> values);
  // The mean over batches, weighted by their samples. Confidence intervals then rest on the batches, and are rougher.
  static Metric per_batch(std::string name, Better better,
                          std::function<double(const Tensor& output, const Batch& batch)> value);

  const std::string& name() const;
  Better better() const;
  bool needs_float_model() const;

 private:
  friend const detail::MetricRule& detail::rule_of(const Metric& metric);
  explicit Metric(detail::MetricRule rule);

  std::shared_ptr<const detail::MetricRule> rule_;
};

// Runs the model as in eval() and leaves its mode alone. Every sample counts the same, whatever its batch's size.
// A metric that needs the float model takes the one that a QuantizedModel wraps.
double evaluate(Module& model, const Dataset& data, const Metric& metric);

// At 95%, from the differences sample by sample.
struct ConfidenceInterval {
  double lo = 0, hi = 0;
};

struct Comparison {
  double baseline = 0, score = 0;
  double drop = 0;                             // positive is worse, whichever way the metric points
  std::optional<ConfidenceInterval> interval;  // of the drop; it takes two samples or more
};
// Scores both in one pass. `original` stands for the float model.
Comparison compare(Module& original, Module& changed, const Dataset& data, const Metric& metric);

// The median time of a forward pass as in eval(), in milliseconds, until its outputs are computed.
double measure_latency(Module& model, const Tensors& inputs);

// These throw for different shapes, or no elements.
double match_rate(const Tensor& original, const Tensor& quantized, float tolerance = 1e-6F);
double mean_squared_error(const Tensor& original, const Tensor& quantized);
double snr_db(const Tensor& original, const Tensor& quantized);  // infinite for equal tensors

}  // namespace torshq
