#include "search/metric.hpp"

#include <cmath>
#include <limits>

#include "base/bytes.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "search/scoring.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr std::int64_t kIgnoredLabel = -100;

Tensor metric_operand(const Tensor& tensor) { return tensor.dtype() == DType::f32 ? tensor : tensor.to(DType::f32); }

Tensor sums_by_sample(const Tensor& values) {
  const std::int64_t samples = values.rank() == 0 ? 1 : values.size(0);
  return sum(reshape(metric_operand(values), {samples, values.numel() / samples}), 1);
}

SampleScores weighted_scores(const Tensor& sums, const Tensor& weights) {
  if (sums.numel() == 0) return {};
  const std::vector<double> both = concat({sums_by_sample(sums), sums_by_sample(weights)}, 0).to_vector<double>();
  const auto middle = both.begin() + static_cast<std::ptrdiff_t>(both.size() / 2);
  return {{both.begin(), middle}, {middle, both.end()}};
}

SampleScores even_scores(const Tensor& values) {
  if (values.numel() == 0) return {};
  std::vector<double> sums = sums_by_sample(values).to_vector<double>();
  std::vector<double> weights(sums.size(), static_cast<double>(values.numel()) / static_cast<double>(sums.size()));
  return {std::move(sums), std::move(weights)};
}

const Tensor& metric_target(const char* metric, const Batch& batch) {
  if (!batch.target.defined()) fail(metric, ": the data has no targets; Metric::divergence() needs none");
  return batch.target;
}

Tensor metric_logits(const char* metric, const Tensor& output) {
  if (output.rank() == 0 || output.size(-1) < 2) {
    fail(metric, ": it takes logits of two classes or more on the last axis, but the output has shape ",
         output.shape());
  }
  return metric_operand(output);
}

// A missing last axis of extent 1 is the one difference that is forgiven: nothing broadcasts.
Tensor shaped_like_output(const char* metric, const Tensor& output, const Tensor& target) {
  if (target.shape() != output.shape() && joined(target.shape(), {1}) != output.shape()) {
    fail(metric, ": the output has shape ", output.shape(), ", but what it is compared with has ", target.shape());
  }
  return reshape(metric_operand(target), output.shape());
}

// Labels and their own logits, each with a last axis of extent 1.
struct LabelledLogits {
  LabelledLogits(const char* metric, const Tensor& output, const Batch& batch) : logits(metric_logits(metric, output)) {
    const Tensor& target = metric_target(metric, batch);
    const Shape positions = sub_shape(logits.shape(), 0, logits.rank() - 1), column = joined(positions, {1});
    if (is_floating(target.dtype()) || (target.shape() != positions && target.shape() != column)) {
      fail(metric, ": logits of shape ", logits.shape(), " take integer labels of shape ", positions, ", not ",
           target.dtype(), " ", target.shape());
    }
    std::vector<std::int64_t> values = target.to_vector<std::int64_t>();
    for (std::int64_t& label : values) {
      if (label == kIgnoredLabel) label = 0;
      if (label < 0 || label >= logits.size(-1)) {
        fail(metric, ": the label ", label, " is not one of the output's ", logits.size(-1), " classes");
      }
    }
    labels = index_tensor(values, column, logits.device());
    counted = reshape(target.to(DType::i64), column) != kIgnoredLabel;
    own = gather(logits, -1, labels);
  }

  SampleScores scores(const Tensor& values) const { return weighted_scores(where(counted, values, 0), counted); }

  Tensor logits, labels, counted, own;
};

// Of equal logits the first class wins, as in argmax. A row with a NaN is wrong.
SampleScores top_k_scores(int top, const Tensor& output, const Batch& batch) {
  const LabelledLogits rows("accuracy", output, batch);
  const Tensor earlier = arange(rows.logits.size(-1), output.device()) < rows.labels;
  const Tensor ahead = logical_or(rows.logits > rows.own, logical_and(rows.logits == rows.own, earlier));
  const Tensor place = sum(where(isnan(rows.logits), top, metric_operand(ahead)), -1, true);
  return rows.scores(metric_operand(place < top));
}

SampleScores log_loss_scores(const char* metric, const Tensor& output, const Batch& batch) {
  const LabelledLogits rows(metric, output, batch);
  return rows.scores(logsumexp(rows.logits, -1, true) - rows.own);
}

Tensor error_from_target(const char* metric, const Tensor& output, const Batch& batch) {
  return metric_operand(output) - shaped_like_output(metric, output, metric_target(metric, batch));
}

// Equal infinities, as of masked logits, are no error.
SampleScores relative_error_scores(const Tensor& output, const Tensor& reference, const Batch& /*batch*/) {
  const Tensor wanted = shaped_like_output("divergence", output, reference), got = metric_operand(output);
  return weighted_scores(where(got == wanted, 0, square(got - wanted)), where(isinf(wanted), 0, square(wanted)));
}

// p log(p / q) + q - p has the same sum as p log(p / q), and no negative terms to cancel when q is close to p.
SampleScores kl_scores(const Tensor& output, const Tensor& reference, const Batch& /*batch*/) {
  const Tensor log_q = log_softmax(metric_logits("kl_divergence", output));
  const Tensor log_p = log_softmax(shaped_like_output("kl_divergence", output, reference));
  const Tensor p = exp(log_p), gap = log_q - log_p;
  const Tensor terms = where(abs(gap) < 1, p * (expm1(gap) - gap), exp(log_q) - p - where(p > 0, p * gap, 0));
  return even_scores(sum(terms, -1));
}

SampleScores agreement_scores(const Tensor& output, const Tensor& reference, const Batch& /*batch*/) {
  const Tensor logits = metric_logits("agreement", output);
  const Tensor same = argmax(logits, -1) == argmax(shaped_like_output("agreement", output, reference), -1);
  return even_scores(logical_and(same, logical_not(any(isnan(logits), -1))));
}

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
  const auto scores = [top](const Tensor& output, const Tensor&, const Batch& batch) {
    return detail::top_k_scores(top, output, batch);
  };
  return Metric({top == 1 ? "accuracy" : detail::text("top", top), Better::higher, scores,
                 detail::MetricRule::Output::logits, detail::MetricRule::Scale::share, false, top == 1});
}

Metric Metric::cross_entropy() {
  const auto scores = [](const Tensor& output, const Tensor&, const Batch& batch) {
    return detail::log_loss_scores("cross_entropy", output, batch);
  };
  return Metric({"cross_entropy", Better::lower, scores, detail::MetricRule::Output::logits});
}

Metric Metric::perplexity() {
  const auto scores = [](const Tensor& output, const Tensor&, const Batch& batch) {
    return detail::log_loss_scores("perplexity", output, batch);
  };
  return Metric({"perplexity", Better::lower, scores, detail::MetricRule::Output::logits,
                 detail::MetricRule::Scale::exponential});
}

Metric Metric::mse() {
  return per_sample("mse", Better::lower, [](const Tensor& output, const Batch& batch) {
    return square(detail::error_from_target("mse", output, batch));
  });
}

Metric Metric::mae() {
  return per_sample("mae", Better::lower, [](const Tensor& output, const Batch& batch) {
    return abs(detail::error_from_target("mae", output, batch));
  });
}

Metric Metric::divergence() {
  return Metric({"divergence", Better::lower, detail::relative_error_scores, detail::MetricRule::Output::values,
                 detail::MetricRule::Scale::plain, true});
}

Metric Metric::kl_divergence() {
  return Metric({"kl_divergence", Better::lower, detail::kl_scores, detail::MetricRule::Output::logits,
                 detail::MetricRule::Scale::plain, true});
}

Metric Metric::agreement() {
  return Metric({"agreement", Better::higher, detail::agreement_scores, detail::MetricRule::Output::logits,
                 detail::MetricRule::Scale::share, true, true});
}

Metric Metric::parse(const std::string& name) {
  std::vector<std::string> names;
  for (const Metric& metric : {accuracy(), accuracy(5), cross_entropy(), perplexity(), mse(), mae(), divergence(),
                               kl_divergence(), agreement()}) {
    if (metric.name() == name) return metric;
    names.push_back(metric.name());
  }
  detail::fail("there is no metric \"", name, "\"; those built in are ", detail::quoted_list(names));
}

Metric Metric::per_sample(std::string name, Better better,
                          std::function<Tensor(const Tensor& output, const Batch& batch)> values) {
  if (!values) detail::fail("Metric::per_sample: the function of \"", name, "\" is empty");
  auto scores = [values = std::move(values)](const Tensor& output, const Tensor&, const Batch& batch) {
    const Tensor given = values(output, batch);
    if (given.rank() > 0) return detail::even_scores(given);
    // One value for the whole batch has the weight of all its samples.
    const auto samples = static_cast<double>(batch.samples());
    return detail::SampleScores{{given.item<double>() * samples}, {samples}};
  };
  return Metric({std::move(name), better, std::move(scores)});
}

Metric Metric::per_batch(std::string name, Better better,
                         std::function<double(const Tensor& output, const Batch& batch)> value) {
  if (!value) detail::fail("Metric::per_batch: the function of \"", name, "\" is empty");
  auto scores = [value = std::move(value)](const Tensor& output, const Tensor&, const Batch& batch) {
    const auto samples = static_cast<double>(batch.samples());
    return samples == 0 ? detail::SampleScores() : detail::SampleScores{{value(output, batch) * samples}, {samples}};
  };
  return Metric({std::move(name), better, std::move(scores)});
}

const std::string& Metric::name() const { return rule_->name; }
Metric::Better Metric::better() const { return rule_->better; }
bool Metric::needs_float_model() const { return rule_->needs_reference; }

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
