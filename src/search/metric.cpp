#include "search/metric.hpp"

#include <cmath>
#include <limits>

#include "base/bytes.hpp"
#include "search/metric_rule.hpp"

namespace torshq {
namespace detail {
namespace {

struct TensorDifference {
  TensorDifference(const char* asker, const Tensor& original, const Tensor& quantized, double tolerance = 0) {
    if (original.shape() != quantized.shape()) {
      fail(asker, ": the shapes ", original.shape(), " and ", quantized.shape(), " differ");
    }
    if (original.numel() == 0) fail(asker, ": tensors of shape ", original.shape(), " have no elements");
    const std::vector<double> wanted = original.to_vector<double>(), got = quantized.to_vector<double>();
    count = static_cast<double>(wanted.size());
    for (std::size_t place = 0; place < wanted.size(); ++place) {
      const double error = wanted[place] == got[place] ? 0 : wanted[place] - got[place];
      matches += std::abs(error) <= tolerance ? 1 : 0;
      signal += std::isinf(wanted[place]) ? 0 : wanted[place] * wanted[place];
      noise += error * error;
    }
  }

  double count = 0, matches = 0, signal = 0, noise = 0;
};

}  // namespace
}  // namespace detail

const detail::MetricRule& detail::rule_of(const Metric& metric) { return *metric.rule_; }

Metric::Metric(detail::MetricRule rule) : rule_(std::make_shared<detail::MetricRule>(std::move(rule))) {}

Metric Metric::accuracy(int top) {
  if (top < 1) detail::fail("Metric::accuracy: top must be 1 or more, but is ", top);
  return Metric({top == 1 ? "accuracy" : detail::text("top", top), Better::higher, detail::Formula::accuracy, top});
}

Metric Metric::cross_entropy() { return Metric({"cross_entropy", Better::lower, detail::Formula::cross_entropy}); }
Metric Metric::perplexity() { return Metric({"perplexity", Better::lower, detail::Formula::perplexity}); }
Metric Metric::mse() { return Metric({"mse", Better::lower, detail::Formula::squared_error}); }
Metric Metric::mae() { return Metric({"mae", Better::lower, detail::Formula::absolute_error}); }
Metric Metric::divergence() { return Metric({"divergence", Better::lower, detail::Formula::divergence}); }
Metric Metric::kl_divergence() { return Metric({"kl_divergence", Better::lower, detail::Formula::kl_divergence}); }
Metric Metric::agreement() { return Metric({"agreement", Better::higher, detail::Formula::agreement}); }
Metric Metric::cosine_similarity() { return Metric({"cosine_similarity", Better::higher, detail::Formula::cosine}); }

Metric Metric::parse(const std::string& name) {
  std::vector<std::string> names;
  for (const Metric& metric : {accuracy(), accuracy(5), cross_entropy(), perplexity(), mse(), mae(), divergence(),
                               kl_divergence(), agreement(), cosine_similarity()}) {
    if (metric.name() == name) return metric;
    names.push_back(metric.name());
  }
  detail::fail("there is no metric \"", name, "\"; those built in are ", detail::quoted_list(names));
}

Metric Metric::per_sample(std::string name, Better better,
                          std::function<Tensor(const Tensor& output, const Batch& batch)> values) {
  if (!values) detail::fail("Metric::per_sample: the function of \"", name, "\" is empty");
  return Metric({std::move(name), better, detail::Formula::custom, 1, std::move(values)});
}

Metric Metric::per_batch(std::string name, Better better,
                         std::function<double(const Tensor& output, const Batch& batch)> value) {
  if (!value) detail::fail("Metric::per_batch: the function of \"", name, "\" is empty");
  return Metric({std::move(name), better, detail::Formula::custom, 1, {}, std::move(value)});
}

Metric Metric::with_output(const PortId& output, std::optional<double> weight) const {
  if (weight && !(*weight > 0 && std::isfinite(*weight))) {
    detail::fail("Metric: an output's weight must be positive and finite, but is ", *weight);
  }
  detail::MetricRule rule = *rule_;
  rule.outputs.push_back({output, weight});
  return Metric(std::move(rule));
}

Metric Metric::with_class_axis(int axis) const {
  detail::MetricRule rule = *rule_;
  if (!rule.of_classes() && rule.formula != detail::Formula::cosine) detail::fail(name(), " takes no class axis");
  rule.class_axis = axis;
  return Metric(std::move(rule));
}

Metric Metric::with_output_kind(OutputKind kind) const {
  detail::MetricRule rule = *rule_;
  if (!rule.of_classes()) detail::fail(name(), " takes no kind of output, as it is not a metric of classes");
  rule.output_kind = kind;
  return Metric(std::move(rule));
}

const std::string& Metric::name() const { return rule_->name; }
Metric::Better Metric::better() const { return rule_->better; }
bool Metric::needs_float_model() const { return rule_->needs_reference(); }

double match_rate(const Tensor& original, const Tensor& quantized, float tolerance) {
  if (!(tolerance >= 0)) detail::fail("match_rate: the tolerance must be 0 or more, but is ", tolerance);
  const detail::TensorDifference difference("match_rate", original, quantized, tolerance);
  return difference.matches / difference.count;
}

double mean_squared_error(const Tensor& original, const Tensor& quantized) {
  const detail::TensorDifference difference("mean_squared_error", original, quantized);
  return difference.noise / difference.count;
}

double snr_db(const Tensor& original, const Tensor& quantized) {
  const detail::TensorDifference difference("snr_db", original, quantized);
  if (difference.noise == 0) return std::numeric_limits<double>::infinity();
  return 10 * std::log10(difference.signal / difference.noise);
}

}  // namespace torshq
