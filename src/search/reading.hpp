// What a model's output means: labels, logits, probabilities or plain values, and where its samples and classes lie.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "graph/port.hpp"
#include "search/metric_rule.hpp"

namespace torshq::detail {

inline constexpr std::int64_t kIgnoredLabel = -100;
// Fewer rows of an output say too little about its values.
inline constexpr std::int64_t kSurveyedRows = 8;

// One output of the float model at the start of the data.
struct OutputSurvey {
  std::size_t position;
  std::string name;
  const ModelPort* port;  // or null
  std::optional<int> sample_axis;
  Tensor first;   // of the first batch
  Tensor values;  // of enough batches for kSurveyedRows, if the data has them

  std::int64_t rows() const;
};

struct OutputReading {
  enum class Form { raw, values, labels, logits, probabilities };

  explicit OutputReading(const OutputSurvey& survey);

  // A tensor that is laid out as the output is, with the samples first and any classes last.
  Tensor arranged(const Tensor& tensor) const;
  // The output as it is scored: arranged, and for classes as logits.
  Tensor view(const Tensor& output) const;
  bool has_logits() const { return form == Form::logits || form == Form::probabilities; }

  std::size_t position;
  std::string name;
  Form form;
  int sample_axis;
  std::optional<int> class_axis = {};  // logits that have none are each a choice between two classes
  bool soft_target = false;            // the target has an entry for each class
  int ranks = 0;                       // of labels that list the best classes in order: how many of them count
  std::string misfit = {};             // why the metric cannot judge this output
  std::string doubt = {};              // what could not be told
};

// `targets` are those of the first few batches.
OutputReading read_for(const MetricRule& rule, const OutputSurvey& survey, const Batch& first, const Tensor& targets);

// The targets of the first batches, joined: enough to tell what they are.
Tensor leading_targets(const Dataset& data, const Tensor& first);
bool lies_in_unit_range(const Tensor& values);
// Whether the values along this axis are shares that add up to one. Rows of zeros, as at padding, may be among them.
bool is_distribution(const Tensor& values, int axis);
bool same_but_for_unit_axes(const Shape& a, const Shape& b);
Tensor as_f32(const Tensor& tensor);

}  // namespace torshq::detail
