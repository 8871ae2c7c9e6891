// What a Metric holds.
#pragma once
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "search/metric.hpp"

namespace torshq::detail {

// Those from `agreement` on compare with the float model.
enum class Formula {
  custom,
  squared_error,
  absolute_error,
  accuracy,
  cross_entropy,
  perplexity,
  agreement,
  kl_divergence,
  cosine,
  divergence,
};

struct MetricRule {
  struct Choice {
    PortId output;
    std::optional<double> weight;
  };

  bool needs_reference() const { return formula >= Formula::agreement; }
  bool of_classes() const { return formula >= Formula::accuracy && formula <= Formula::kl_divergence; }
  bool is_share() const { return formula == Formula::accuracy || formula == Formula::agreement; }
  bool by_top_class() const { return is_share() && top == 1; }

  std::string name;
  Metric::Better better;
  Formula formula;
  int top = 1;
  std::function<Tensor(const Tensor& output, const Batch& batch)> sample_values = {};
  std::function<double(const Tensor& output, const Batch& batch)> batch_value = {};
  std::vector<Choice> outputs = {};
  std::optional<int> class_axis = {};
  std::optional<Metric::OutputKind> output_kind = {};
};

}  // namespace torshq::detail
