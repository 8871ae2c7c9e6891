#include "search/rubric.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "ops/shape/views.hpp"
#include "train/port_roles.hpp"

namespace torshq::detail {
namespace {

// Every output that is there, and is not carried state unless it was chosen.
class ModelSurvey {
 public:
  ModelSurvey(const MetricRule& rule, Module& model, const Dataset& data, const Batch& first, const Tensors& given)
      : model_(model), data_(data), feed_(model, data) {
    const GraphModel* loaded = graph_model_behind(model);
    const auto add = [&](std::size_t position, std::optional<double> weight) {
      const ModelPort* port = loaded != nullptr ? &loaded->outputs()[position] : nullptr;
      const std::string name = port != nullptr ? port->name : position == 0 ? "output" : text("output_", position);
      const Tensor& value = given[position];
      outputs.push_back({position, name, port, feed_.output_sample_axis(first, position, value), value, value});
      weights.push_back(weight);
    };
    for (const MetricRule::Choice& choice : rule.outputs) {
      const std::size_t position =
          position_of(choice.output, loaded != nullptr ? &loaded->outputs() : nullptr, "output");
      if (position >= given.size() || !given[position].defined())
        fail(rule.name, ": the model gives no output ", position);
      for (const OutputSurvey& earlier : outputs) {
        if (earlier.position == position) fail(rule.name, ": the output ", excerpt(earlier.name), " is chosen twice");
      }
      add(position, choice.weight);
    }
    for (const bool with_state : {false, true}) {
      if (!outputs.empty()) break;
      for (std::size_t position = 0; position < given.size(); ++position) {
        if (given[position].defined() && (with_state || !feed_.is_state_output(position))) add(position, {});
      }
    }
    if (outputs.empty()) fail(rule.name, ": the model gives no output");
    real = feed_.real_positions(first);
    feed_.carry(given);
  }

  void gather_rows() {
    const auto lacks_rows = [](const OutputSurvey& output) {
      return output.sample_axis && output.rows() < kSurveyedRows;
    };
    const std::size_t batches = std::min<std::size_t>(data_.size(), kSurveyedRows);
    for (std::size_t index = 1; index < batches && std::any_of(outputs.begin(), outputs.end(), lacks_rows); ++index) {
      const Tensors more = model_.call(feed_.batch(index).inputs);
      feed_.carry(more);
      for (OutputSurvey& output : outputs) {
        if (!lacks_rows(output) || output.position >= more.size()) continue;
        const Tensor& next = more[output.position];
        if (next.defined() && next.shape() == output.first.shape()) {
          output.values = concat({output.values, next}, output.sample_axis.value_or(0));
        }
      }
    }
  }

  std::vector<OutputSurvey> outputs;
  std::vector<std::optional<double>> weights;
  Tensor real;

 private:
  Module& model_;
  const Dataset& data_;
  Feed feed_;
};

// The plain divergence, and where something swamps the output also that of the levelled one. The worse of them counts.
void add_divergence(std::vector<ScorePart>& parts, const OutputSurvey& output, const Tensor& real, ScorePart::Role role,
                    std::optional<double> weight) {
  ScorePart part{OutputReading(output), Formula::divergence, role, weight};
  parts.push_back(part);
  if (part.holds_labels() || role == ScorePart::Role::proxy || output.rows() < kSurveyedRows) return;
  Tensor values = part.reading.view(output.values);
  if (values.rank() == 1) values = unsqueeze(values, 1);
  // A rare class is not a quiet channel: its probability matters as little as it is small.
  if (is_distribution(values, -1) || is_distribution(values, 1)) return;
  part.levelling = levelling_for(values, unmasked_entries(values, real_entries(values.shape(), real, values.device())));
  if (!part.levelling) return;
  if (output.values.rank() == 1) part.levelling = {-1, flatten(part.levelling->centre), flatten(part.levelling->gain)};
  parts.push_back(part);
}

}  // namespace

Rubric::Rubric(const Metric& metric, Module& model, const Dataset& data, const Batch& first, const Tensors& outputs,
               bool compares)
    : rule(rule_of(metric)) {
  const bool takes_target = !rule.needs_reference() && rule.formula != Formula::custom;
  if (takes_target && !first.target.defined()) {
    fail(rule.name, ": the data has no targets; Metric::divergence() needs none");
  }
  ModelSurvey survey(rule, model, data, first, outputs);
  if (rule.of_classes() || rule.formula == Formula::divergence || (compares && survey.outputs.size() > 1)) {
    survey.gather_rows();
  }
  const Tensor targets = takes_target && rule.of_classes() ? leading_targets(data, first.target) : Tensor();

  std::vector<OutputReading> readings;
  std::vector<std::string> fitting;
  std::string misfits;
  for (const OutputSurvey& output : survey.outputs) readings.push_back(read_for(rule, output, first, targets));
  for (OutputReading& reading : readings) {
    for (std::size_t other = 0; other < readings.size() && reading.has_logits(); ++other) {
      if (readings[other].ranks > 0 && outputs[readings[other].position].shape() == outputs[reading.position].shape()) {
        reading.misfit = "holds the scores of the best classes only";
      }
    }
    if (reading.misfit.empty()) {
      fitting.push_back(reading.name);
    } else {
      misfits += text(misfits.empty() ? "" : ". Also, ", "the output ", excerpt(reading.name), " ", reading.misfit);
    }
  }
  const bool chosen = !rule.outputs.empty();
  if (chosen ? !misfits.empty() : fitting.empty()) fail(rule.name, ": ", misfits);
  const bool judges_all = chosen || rule.needs_reference();
  if (!judges_all && !readings[0].misfit.empty() && fitting.size() > 1) {
    fail(rule.name, ": the target fits the outputs ", quoted_list(fitting),
         "; choose one with --outputs or Metric::with_output()");
  }

  std::vector<ScorePart> beside;
  for (std::size_t place = 0; place < readings.size(); ++place) {
    const OutputReading& reading = readings[place];
    const OutputSurvey& output = survey.outputs[place];
    if (!reading.misfit.empty() || (!judges_all && !parts.empty())) {
      const std::size_t own = beside.size();
      add_divergence(beside, output, survey.real, ScorePart::Role::other, {});
      if (judges_all) beside[own].reading.doubt = reading.doubt;
    } else if (rule.formula == Formula::divergence) {
      add_divergence(parts, output, survey.real, ScorePart::Role::score, survey.weights[place]);
    } else {
      parts.push_back({reading, rule.formula, ScorePart::Role::score, survey.weights[place]});
      if (reading.has_logits() && rule.formula != Formula::kl_divergence) {
        beside.push_back({reading, Formula::kl_divergence, ScorePart::Role::proxy, survey.weights[place]});
      } else if (!reading.has_logits() && !parts.back().holds_labels()) {
        add_divergence(beside, output, survey.real, ScorePart::Role::proxy, survey.weights[place]);
      }
    }
  }
  if (compares) parts.insert(parts.end(), beside.begin(), beside.end());
}

void Rubric::level_samples(const std::vector<double>& levels) {
  for (std::size_t part = levels.size(); part-- > 0;) {
    if (levels[part] == 0) continue;
    ScorePart levelled = parts[part];
    levelled.sample_level = levels[part];
    parts.insert(parts.begin() + static_cast<std::ptrdiff_t>(part) + 1, levelled);
  }
}

bool Rubric::is_divergence(const ScorePart& part) const {
  const bool is_own = rule.formula == Formula::divergence || rule.formula == Formula::kl_divergence;
  return part.role == (is_own ? ScorePart::Role::score : ScorePart::Role::proxy);
}

std::vector<std::string> Rubric::assumptions() const {
  std::vector<std::string> all;
  for (const ScorePart& part : parts) {
    if (part.role == ScorePart::Role::proxy || part.reading.doubt.empty()) continue;
    all.push_back(text("the output ", excerpt(part.reading.name), " ", part.reading.doubt));
  }
  return all;
}

}  // namespace torshq::detail
