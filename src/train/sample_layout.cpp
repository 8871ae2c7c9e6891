#include "train/sample_layout.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/out_of_memory.hpp"
#include "graph/attention_nodes.hpp"
#include "graph/graph.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "tensor/no_grad.hpp"
#include "train/feed.hpp"
#include "train/port_roles.hpp"

namespace torshq::detail {
namespace {

enum class AxisVerdict { holds_samples, mixes, unknown };

// Whether an output for the later samples alone is the later part of that for all of them.
AxisVerdict verdict_of_output(const Tensor& of_all, const Tensor& of_later, std::int64_t count, double rounding) {
  if (of_all.rank() != of_later.rank()) return AxisVerdict::unknown;
  for (int axis = 0; axis < of_all.rank(); ++axis) {
    if (of_all.size(axis) != count || of_later.size(axis) != count - 1) continue;
    const Tensor wanted = narrow(of_all, axis, 1, count - 1).to(DType::f32);
    if (wanted.shape() != of_later.shape()) break;
    const Tensor miss = wanted - of_later.to(DType::f32);
    const bool differs = sum(miss * miss).item<double>() > rounding * sum(wanted * wanted).item<double>();
    return differs ? AxisVerdict::mixes : AxisVerdict::holds_samples;
  }
  return AxisVerdict::unknown;
}

// The share of an output's energy by which rounding alone may make samples depend on each other. It is large where an
// integer range may be taken from the whole batch.
double rounding_of(const Graph& graph) {
  bool is_quantized = false;
  graph.visit_nodes([&](const Node& node) {
    is_quantized = is_quantized || !node.layers.empty() || attention_bits_of(node).any() || node.is("QuantizeLinear") ||
                   node.is("DynamicQuantizeLinear");
  });
  return is_quantized ? 3e-2 : 1e-5;
}

class SampleAxisFinder {
 public:
  SampleAxisFinder(GraphModel& model, const Tensors& inputs, const DataOptions& options)
      : model_(model), inputs_(inputs), options_(options), ports_(model.inputs()) {
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      if (ports_[input].has_shape || !inputs[input].defined()) continue;
      ports_[input].shape.assign(inputs[input].shape().size(), -1);
      ports_[input].axis_names.resize(ports_[input].shape.size());
    }
    for (std::size_t input = 1; input < ports_.size(); ++input) {
      if (claim_to_lead(input) > claim_to_lead(lead_)) lead_ = input;
    }
  }

  SampleLayout find() const {
    const ModelPort& port = ports_[lead_];
    const std::optional<int> named = named_sample_axis(port);
    const Claim claim = claim_to_lead(lead_);
    if (claim == Claim::none) return along({});
    if (claim == Claim::told) return along(options_.sample_axes.at(port.name));
    if (claim == Claim::outgrows_port) return along(named.value_or(0));
    if (claim == Claim::fixed) return along(named.value_or(0));

    // Names can mislead: many an export calls the first axis "batch" whatever it holds.
    std::vector<int> candidates;
    if (named) candidates.push_back(*named);
    for (int axis = 0; axis < inputs_[lead_].rank(); ++axis) {
      const bool may_be_cut = !names_time(name_of(lead_, axis)) || (axis == 0 && options_.batch_size && !named);
      if (axis != named && declared(lead_, axis) < 0 && may_be_cut && (axis == 0 || port.shape[0] != 1))
        candidates.push_back(axis);
    }
    std::string doubt;
    for (const int axis : candidates) {
      SampleLayout layout = along(axis);
      std::optional<std::string> failure;
      const AxisVerdict verdict = tried(layout, failure);
      if (verdict == AxisVerdict::holds_samples || (verdict == AxisVerdict::unknown && axis == named)) return layout;
      if (!doubt.empty()) continue;
      doubt = verdict == AxisVerdict::mixes
                  ? text("the model mixes the entries along axis ", axis, " of ", excerpt(port.name))
                  : text("nothing shows that axis ", axis, " of ", excerpt(port.name), " holds samples");
      if (failure) doubt += " (a trial run failed: " + *failure + ')';
    }
    SampleLayout layout = along(port.shape[0] == 1 ? std::optional(0) : std::nullopt);
    layout.doubt = doubt;
    return layout;
  }

 private:
  enum class Claim { none, fixed, dynamic, dynamic_first_axis, named, outgrows_port, told };

  std::int64_t declared(std::size_t input, int axis) const {
    return ports_[input].shape[static_cast<std::size_t>(axis)];
  }
  const std::string& name_of(std::size_t input, int axis) const {
    return ports_[input].axis_names[static_cast<std::size_t>(axis)];
  }

  Claim claim_to_lead(std::size_t input) const {
    const ModelPort& port = ports_[input];
    if (is_carried_input(options_, port.name) || port.shape.empty()) return Claim::none;
    if (const auto told = options_.sample_axes.find(port.name); told != options_.sample_axes.end())
      return told->second ? Claim::told : Claim::none;
    const std::optional<int> named = named_sample_axis(port);
    if (named && declared(input, *named) < 0) return Claim::named;
    if (port.shape[0] < 0) return Claim::dynamic_first_axis;
    if (port.shape[0] != inputs_[input].size(0) && !has_dynamic_first_axis()) return Claim::outgrows_port;
    return std::count(port.shape.begin(), port.shape.end(), -1) > 0 ? Claim::dynamic : Claim::fixed;
  }

  bool has_dynamic_first_axis() const {
    return std::any_of(ports_.begin(), ports_.end(), [](const ModelPort& port) {
      return !port.shape.empty() && port.shape[0] < 0 && !names_time(port.axis_names[0]);
    });
  }

  // The axis of another input that goes with the lead's.
  std::optional<int> following(std::size_t input, int lead_axis) const {
    const std::string& name = name_of(lead_, lead_axis);
    const std::int64_t fixed = declared(lead_, lead_axis), count = inputs_[lead_].size(lead_axis);
    const int rank = static_cast<int>(ports_[input].shape.size());
    for (int axis = 0; axis < rank && !name.empty(); ++axis) {
      if (name_of(input, axis) == name) return axis;
    }
    if (const auto named = named_sample_axis(ports_[input]); named && names_samples(name)) return named;
    const auto fits = [&](int axis) {
      if (axis >= rank || declared(input, axis) != fixed || names_time(name_of(input, axis))) return false;
      return is_carried_input(options_, ports_[input].name) || inputs_[input].size(axis) == count;
    };
    if (fits(lead_axis)) return lead_axis;
    for (int axis = 0; axis < rank; ++axis) {
      if (fits(axis)) return axis;
    }
    return std::nullopt;
  }

  SampleLayout along(std::optional<int> lead_axis) const {
    SampleLayout layout{{}, lead_, {}, {}};
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      const auto told = options_.sample_axes.find(ports_[input].name);
      layout.axes.push_back(input == lead_                       ? lead_axis
                            : told != options_.sample_axes.end() ? told->second
                            : lead_axis                          ? following(input, *lead_axis)
                                                                 : std::nullopt);
    }
    if (lead_axis && declared(lead_, *lead_axis) > 0) layout.fixed_batch = declared(lead_, *lead_axis);
    return layout;
  }

  Tensors outputs_for(const SampleLayout& layout, std::int64_t first, std::int64_t count) const {
    Batch batch{inputs_, {}};
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (is_carried_input(options_, ports_[input].name)) {
        batch.inputs[input] = Tensor();
      } else if (layout.axes[input]) {
        batch.inputs[input] = narrow(inputs_[input], *layout.axes[input], first, count);
      }
    }
    const Dataset call = with_state_of(options_, Dataset({batch}).with_sample_axes({layout.axes}));
    return model_.call(Feed(model_, call).batch(0).inputs);
  }

  // Samples do not see each other, so leaving one out changes nothing for the rest.
  AxisVerdict tried(const SampleLayout& layout, std::optional<std::string>& failure) const {
    const int axis = *layout.lead_axis();
    const std::int64_t all = inputs_[lead_].size(axis), count = std::min<std::int64_t>(all, 3);
    const bool is_never_cut = all < 2 || (options_.only_to_run && !options_.batch_size && options_.state.empty());
    if (is_never_cut) return AxisVerdict::holds_samples;
    if (!kSurvivesFailure) return AxisVerdict::unknown;
    const NoGradScope unrecorded;
    const TrainingOverride evaluating(false);
    const double rounding = rounding_of(graph_in(model_));
    std::vector<AxisVerdict> verdicts;
    failure = failure_of([&] {
      const std::int64_t first = (all - count) / 2;  // recordings begin with silence
      const Tensors of_all = outputs_for(layout, first, count), of_later = outputs_for(layout, first + 1, count - 1);
      for (std::size_t output = 0; output < of_all.size(); ++output)
        verdicts.push_back(verdict_of_output(of_all[output], of_later[output], count, rounding));
    });
    const auto found = [&](AxisVerdict verdict) { return std::count(verdicts.begin(), verdicts.end(), verdict) > 0; };
    if (failure) return AxisVerdict::unknown;
    if (found(AxisVerdict::mixes)) return AxisVerdict::mixes;
    return found(AxisVerdict::holds_samples) ? AxisVerdict::holds_samples : AxisVerdict::unknown;
  }

  GraphModel& model_;
  const Tensors& inputs_;
  const DataOptions& options_;
  std::vector<ModelPort> ports_;  // with a shape for each tensor
  std::size_t lead_ = 0;
};

}  // namespace

SampleLayout find_sample_layout(GraphModel& model, const Tensors& inputs, const DataOptions& options) {
  return SampleAxisFinder(model, inputs, options).find();
}

bool is_carried_input(const DataOptions& options, const std::string& input) {
  return std::any_of(options.state.begin(), options.state.end(),
                     [&](const auto& link) { return link.second == input; });
}

Dataset with_state_of(const DataOptions& options, Dataset data) {
  for (const auto& [output, input] : options.state) data = data.with_state(output, input);
  return data;
}

}  // namespace torshq::detail
