// Scoring a model on data, and comparing tensors.
#pragma once
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/module.hpp"
#include "train/dataset.hpp"

namespace torshq {
class Metric;

namespace detail {
struct MetricRule;
const MetricRule& rule_of(const Metric& metric);
}  // namespace detail

// A metric that compares with the float model judges every output, and gives the worst one's score. One that needs
// targets judges the output that they fit. Padding, masked entries and labels that are -100 do not count.
class Metric {
 public:
  enum class Better { higher, lower };
  enum class OutputKind { labels, logits, probabilities };  // log-probabilities are logits

  static Metric accuracy(int top = 1);  // the share of labels that are among the `top` largest logits
  static Metric cross_entropy();
  static Metric perplexity();
  static Metric mse();
  static Metric mae();

  // These compare with the float model's outputs, and need no labels.
  static Metric divergence();         // the squared error over the float outputs' energy: for outputs of any kind
  static Metric kl_divergence();      // of the softmax of logits, in nats
  static Metric agreement();          // the share of predicted classes that stay the same
  static Metric cosine_similarity();  // the mean over the vectors along the last axis: for embeddings

  // By the name of one of the functions above, or "top5".
  static Metric parse(const std::string& name);
  // Divergence without targets, accuracy for labels of any form, and else mse. Throws if that cannot be told.
  static Metric suited_to(Module& model, const Dataset& data);

  // The mean of all the values, which have the samples on their first axis.
  static Metric per_sample(std::string name, Better better,
                           std::function<Tensor(const Tensor& output, const Batch& batch)> values);
  // The mean over batches, weighted by their samples. Confidence intervals then rest on the batches, and are rougher.
  static Metric per_batch(std::string name, Better better,
                          std::function<double(const Tensor& output, const Batch& batch)> value);

  // These three give a changed copy, and chain. Once any output is chosen, no other counts. With a weight on any of
  // them, the score is their weighted mean.
  Metric with_output(const PortId& output, std::optional<double> weight = {}) const;
  // For where shapes and values do not tell. The axis is also the one along which cosine_similarity() finds its
  // vectors.
  Metric with_class_axis(int axis) const;
  Metric with_output_kind(OutputKind kind) const;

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

// Throws as evaluate() would if the metric does not fit the model or the targets. It looks at the data's start alone.
void check_metric(Module& model, const Dataset& data, const Metric& metric);

// At 95%, from the differences sample by sample. For a share, it allows for flips that the samples did not show.
struct ConfidenceInterval {
  double lo = 0, hi = 0;
};

struct OutputScore {
  std::string output;  // a loaded model's name for it, or else "output", "output_1"...
  std::string metric;  // "divergence" for an output that the comparison's own metric cannot judge
  double score = 0, drop = 0;
};

struct Comparison {
  double baseline = 0, score = 0;
  double drop = 0;                             // positive is worse, whichever way the metric points
  std::optional<ConfidenceInterval> interval;  // of the drop; it takes two samples or more
  std::vector<OutputScore> outputs = {};
  std::vector<std::string> doubts = {};  // why these figures may mislead

  template <std::size_t kMember>  // a structured binding takes the first four
  const auto& get() const {
    return std::get<kMember>(std::tie(baseline, score, drop, interval));
  }
};
// Scores both in one pass. `original` stands for the float model. Each doubt is a warning too.
Comparison compare(Module& original, Module& changed, const Dataset& data, const Metric& metric);

// The median time of a forward pass as in eval(), in milliseconds, until its outputs are computed.
double measure_latency(Module& model, const Tensors& inputs);

// These throw for different shapes, or no elements.
double match_rate(const Tensor& original, const Tensor& quantized, float tolerance = 1e-6F);
double mean_squared_error(const Tensor& original, const Tensor& quantized);
double snr_db(const Tensor& original, const Tensor& quantized);  // infinite for equal tensors

}  // namespace torshq

template <>
struct std::tuple_size<torshq::Comparison> : std::integral_constant<std::size_t, 4> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::Comparison> {
  using type = std::remove_reference_t<decltype(torshq::Comparison().get<kMember>())>;
};
