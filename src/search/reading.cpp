#include "search/reading.hpp"

#include <algorithm>
#include <cmath>

#include "base/bytes.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "search/scoring.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr const char* kNameTheAxis = "name it with --class-axis or Metric::with_class_axis()";
constexpr const char* kNameTheKind = "say which with --output-kind or Metric::with_output_kind()";

bool holds_throughout(const Tensor& condition) { return all(condition).item<bool>(); }
bool is_whole(const Tensor& values) { return holds_throughout(as_f32(values) == round(as_f32(values))); }

Shape without_axis(const Shape& shape, int axis) {
  return joined(sub_shape(shape, 0, axis), sub_shape(shape, axis + 1, shape.rank()));
}

class ClassReader {
 public:
  ClassReader(const MetricRule& rule, const OutputSurvey& survey, const Batch& first, const Tensor& targets)
      : rule_(rule),
        survey_(survey),
        first_(first),
        targets_(targets),
        shape_(survey.first.shape()),
        labelled_(!rule.needs_reference()),
        reading_(survey) {}

  OutputReading read() {
    const bool told = rule_.output_kind || rule_.class_axis;
    if (lists_best_classes()) {
      read_ranks();
    } else if (rule_.output_kind == Metric::OutputKind::labels ||
               (reading_.form == Form::labels && (labelled_ ? fits_labels() : !told))) {
      read_labels();
    } else {
      find_axis();
      if (reading_.misfit.empty()) reading_.class_axis ? read_classes() : read_binary();
    }
    return reading_;
  }

 private:
  using Form = OutputReading::Form;

  bool fits_entries() const { return same_but_for_unit_axes(first_.target.shape(), shape_); }
  bool fits_labels() const {
    const Shape& given = first_.target.shape();
    return fits_entries() ||
           (given.rank() > 1 && same_but_for_unit_axes(without_axis(given, given.rank() - 1), shape_) &&
            is_distribution(targets_, -1));
  }

  // As the indices of a top-k do. Integer scores would be negative or equal somewhere.
  bool lists_best_classes() const {
    const int last = shape_.rank() - 1;
    if (!labelled_ || last < 1 || shape_[last] < 2 || last == survey_.sample_axis || !lacks_axis(last)) return false;
    if (rule_.output_kind) return rule_.output_kind == Metric::OutputKind::labels;
    if (rule_.class_axis || (survey_.first.dtype() != DType::i64 && survey_.first.dtype() != DType::i32)) return false;
    std::vector<std::int64_t> all = survey_.values.to_vector<std::int64_t>();
    const auto width = static_cast<std::ptrdiff_t>(shape_[last]);
    for (auto row = all.begin(); row != all.end(); row += width) {
      const auto end = row + width;
      std::sort(row, end);
      if (*row < 0 || std::adjacent_find(row, end) != end) return false;
    }
    return true;
  }

  void read_ranks() {
    reading_.form = Form::labels;
    reading_.class_axis = shape_.rank() - 1;
    reading_.ranks = rule_.top;
    if (!rule_.is_share() || rule_.top > shape_[shape_.rank() - 1]) {
      reading_.misfit = text("lists the ", shape_[shape_.rank() - 1], " best classes, not the scores of all");
    }
  }

  // Whether the target holds one label for each row along this axis.
  bool lacks_axis(int axis) const {
    return same_but_for_unit_axes(without_axis(shape_, axis), first_.target.shape()) &&
           (!is_floating(targets_.dtype()) || is_whole(targets_));
  }

  void read_labels() {
    reading_.form = Form::labels;
    reading_.soft_target = labelled_ && !fits_entries();
    if (!rule_.by_top_class()) {
      reading_.misfit = "holds labels, not the scores of the classes";
    } else if (labelled_ && !fits_labels()) {
      reading_.misfit = text("holds labels of shape ", shape_, ", but the target is ", first_.target.shape());
    }
  }

  bool target_fits(int axis) const {
    const Tensor& target = first_.target;
    if (target.shape() == shape_) return axis != survey_.sample_axis && is_distribution(targets_, axis);
    return lacks_axis(axis);
  }

  // Keeps the candidates that pass, unless none does.
  bool narrow_to(FunctionRef<bool(int)> passes) {
    std::vector<int> kept;
    for (const int axis : axes_) {
      if (passes(axis)) kept.push_back(axis);
    }
    if (!kept.empty()) axes_ = kept;
    return !kept.empty();
  }

  // Along the true axis the float model is right clearly more often than along the others.
  void narrow_by_hits() {
    const auto hit_rate = [&](int axis) {
      return mean(as_f32(flatten(argmax(survey_.first, axis)) == flatten(first_.target).to(DType::i64))).item<double>();
    };
    double best = 0;
    for (const int axis : axes_) best = std::max(best, hit_rate(axis));
    const double noise = 2 / std::sqrt(static_cast<double>(first_.target.numel()));
    narrow_to([&](int axis) { return hit_rate(axis) > best - noise; });
  }

  bool mirrors_an_input(int axis) const {
    return std::any_of(first_.inputs.begin(), first_.inputs.end(), [&](const Tensor& input) {
      return input.defined() && axis < input.rank() && input.size(axis) == shape_[axis];
    });
  }

  void find_axis() {
    const int rank = shape_.rank();
    const int told = rule_.class_axis.value_or(0);
    if (rule_.class_axis && (told < -rank || told >= rank)) {
      reading_.misfit = text("has shape ", shape_, ", with no axis ", told);
      return;
    }
    for (int axis = 0; axis < rank; ++axis) {
      const bool may_be =
          rule_.class_axis ? axis == (told + rank) % rank : axis != survey_.sample_axis || (labelled_ && rank == 1);
      if (may_be && shape_[axis] > 1 && (!labelled_ || target_fits(axis))) axes_.push_back(axis);
    }
    if (!rule_.class_axis && rank > 2 && !axes_.empty()) choose_among_axes();
    if (!axes_.empty()) reading_.class_axis = axes_.back();
  }

  void choose_among_axes() {
    const int last = shape_.rank() - 1;
    if (labelled_ && axes_.size() == 1) return;
    const Tensor values = as_f32(survey_.values);
    const bool adds_up =
        narrow_to([&](int axis) { return is_distribution(values, axis) || is_distribution(exp(values), axis); });
    if (labelled_ && axes_.size() > 1 && first_.target.shape() != shape_) narrow_by_hits();
    if ((adds_up || labelled_) && axes_.size() == 1) return;
    // The number of classes neither varies nor follows the input's size.
    const ModelPort* port = survey_.port;
    const auto is_fixed = [&](int axis) {
      return port == nullptr || port->shape.size() != shape_.size() || port->shape[static_cast<std::size_t>(axis)] >= 0;
    };
    const bool has_unit_axis = shape_[last] == 1 || (last > 2 && shape_[1] == 1);
    const auto is_position = [&](int axis) { return !is_fixed(axis) || mirrors_an_input(axis); };
    if (!labelled_ && has_unit_axis && std::all_of(axes_.begin(), axes_.end(), is_position)) return axes_.clear();
    // With one candidate, an axis of extent 1 may as well hold a lone logit.
    const bool may_be_binary = last == 2 && axes_.size() == 1 && (shape_[last] == 1 || is_position(last));
    narrow_to(is_fixed);
    if (axes_.size() == 1 && !may_be_binary) return;
    narrow_to([&](int axis) { return !mirrors_an_input(axis); });
    const bool ends_with_last = axes_.back() == last;
    if (axes_.size() == 1 && !may_be_binary && (ends_with_last || last > 2)) return;
    if (ends_with_last && (last == 2 || shape_[last] >= 4 * shape_[last - 1])) {
      reading_.doubt = text("has shape ", shape_,
                            ", and its last axis was taken for the classes; if another holds them, ", kNameTheAxis);
    } else {
      reading_.doubt = reading_.misfit =
          text("has shape ", shape_, ", and it cannot be told which axis holds the classes; ", kNameTheAxis);
    }
  }

  void read_classes() {
    reading_.soft_target = labelled_ && first_.target.shape() == shape_;
    const bool shares = rule_.output_kind ? rule_.output_kind == Metric::OutputKind::probabilities
                                          : is_distribution(survey_.values, axes_.back());
    reading_.form = shares ? Form::probabilities : Form::logits;
    if (!shares && !rule_.output_kind && !rule_.is_share() && survey_.rows() >= kSurveyedRows &&
        lies_in_unit_range(survey_.values)) {
      reading_.doubt = text(
          "lies between 0 and 1 without adding up to 1, and was taken for logits, not probabilities; ", kNameTheKind);
    }
  }

  // One sigmoid for each entry.
  void read_binary() {
    if (labelled_ && !fits_entries()) {
      reading_.misfit =
          text("has shape ", shape_, ", and takes integer labels that lack its class axis, or one-hot or ",
               "soft labels of its own shape; the target is ", first_.target.dtype(), " ", first_.target.shape());
      return;
    }
    const Tensor values = as_f32(survey_.values);
    const bool in_unit_range = lies_in_unit_range(values);
    if (!rule_.output_kind && !in_unit_range && is_whole(values) && holds_throughout(values >= 0)) return read_labels();
    reading_.soft_target = labelled_;
    const bool shares = rule_.output_kind ? rule_.output_kind == Metric::OutputKind::probabilities : in_unit_range;
    reading_.form = shares ? Form::probabilities : Form::logits;
    if (rule_.top > 1) {
      reading_.misfit = "chooses between two classes only";
    } else if (!rule_.output_kind && in_unit_range && values.numel() < kSurveyedRows) {
      reading_.doubt = reading_.misfit =
          text("chooses between two classes, and its few values may be logits or probabilities; ", kNameTheKind);
    }
  }

  const MetricRule& rule_;
  const OutputSurvey& survey_;
  const Batch& first_;
  const Tensor& targets_;
  Shape shape_;
  bool labelled_;
  OutputReading reading_;
  std::vector<int> axes_;  // that may hold the classes
};

}  // namespace

Tensor as_f32(const Tensor& tensor) { return in_dtype(tensor, DType::f32); }

bool lies_in_unit_range(const Tensor& values) { return holds_throughout(abs(as_f32(values) - 0.5) <= 0.5001); }

bool is_distribution(const Tensor& values, int axis) {
  constexpr double kRounding = 0.02;  // of labels that were written with two decimals, or of bf16
  if (values.numel() == 0 || values.size(axis) < 2 || !lies_in_unit_range(values)) return false;
  const Tensor sums = sum(as_f32(values), axis);
  return holds_throughout(logical_or(abs(sums - 1) < kRounding, sums == 0)) && !holds_throughout(sums == 0);
}

bool same_but_for_unit_axes(const Shape& a, const Shape& b) {
  const auto squeezed = [](const Shape& shape) {
    Shape rest;
    for (const std::int64_t extent : shape) {
      if (extent != 1) rest.push_back(extent);
    }
    return rest;
  };
  return squeezed(a) == squeezed(b);
}

Tensor leading_targets(const Dataset& data, const Tensor& first) {
  constexpr std::int64_t kRows = 16;
  if (first.rank() == 0) return first;
  Tensors targets{first};
  for (std::size_t index = 1; index < data.size() && static_cast<std::int64_t>(index) * first.size(0) < kRows;
       ++index) {
    const Tensor next = data[index].target;
    if (!next.defined() || next.shape() != first.shape() || next.dtype() != first.dtype()) break;
    targets.push_back(next.to(first.device()));
  }
  return targets.size() == 1 ? first : concat(targets, 0);
}

std::int64_t OutputSurvey::rows() const {
  std::int64_t widest = 1;
  for (int axis = 0; axis < values.rank(); ++axis) {
    if (axis != sample_axis) widest = std::max(widest, values.size(axis));
  }
  return values.numel() / widest;
}

OutputReading::OutputReading(const OutputSurvey& survey)
    : position(survey.position),
      name(survey.name),
      form(is_floating(survey.first.dtype()) ? Form::values : Form::labels),
      sample_axis(survey.sample_axis.value_or(0)) {}

Tensor OutputReading::arranged(const Tensor& tensor) const {
  if (tensor.rank() <= std::max(sample_axis, class_axis.value_or(0)))
    return tensor.rank() == 0 ? unsqueeze(tensor, 0) : tensor;
  std::vector<int> order;
  if (sample_axis != class_axis) order.push_back(sample_axis);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (axis != sample_axis && axis != class_axis) order.push_back(axis);
  }
  if (class_axis) order.push_back(*class_axis);
  const Tensor moved = std::is_sorted(order.begin(), order.end()) ? tensor : permute(tensor, order);
  return class_axis && moved.rank() == 1 ? unsqueeze(moved, 0) : moved;
}

Tensor OutputReading::view(const Tensor& output) const {
  constexpr float kLeastProbability = 1e-30F;  // one that rounded to 0 costs much, but not everything
  if (form == Form::raw) return output;
  if (ranks > 0) return narrow(arranged(output), -1, 0, ranks).to(DType::i64);
  if (form == Form::labels) return arranged(output).to(DType::i64);
  Tensor values = arranged(as_f32(output));
  if (has_logits() && !class_axis) {
    // Clamped, since a masked entry's -inf would leave no class to choose.
    values = form == Form::logits ? stack({clamp(-values, -1e30F, 0), clamp(values, -1e30F, 0)}, -1)
                                  : stack({1 - values, values}, -1);
  }
  return form == Form::probabilities ? log(clamp_min(values, kLeastProbability)) : values;
}

OutputReading read_for(const MetricRule& rule, const OutputSurvey& survey, const Batch& first, const Tensor& targets) {
  if (rule.of_classes()) return ClassReader(rule, survey, first, targets).read();
  OutputReading reading(survey);
  const Shape& shape = survey.first.shape();
  if (rule.formula == Formula::custom) {
    reading.form = OutputReading::Form::raw;
  } else if (!rule.needs_reference()) {
    reading.form = OutputReading::Form::values;
    if (!same_but_for_unit_axes(shape, first.target.shape())) {
      reading.misfit = text("has shape ", shape, ", but the target has ", first.target.shape());
    }
  } else if (rule.formula == Formula::cosine && reading.form == OutputReading::Form::values) {
    int axis = rule.class_axis.value_or(-1);
    axis += axis < 0 ? shape.rank() : 0;
    while (!rule.class_axis && axis > 0 && shape[axis] == 1) --axis;
    reading.class_axis = axis;
    if (axis < 0 || axis >= shape.rank() || shape[axis] < 2 || (axis == survey.sample_axis && !rule.class_axis)) {
      reading.misfit =
          text("has shape ", shape, ", with no vectors along ", rule.class_axis ? "that" : "its last", " axis");
    }
  }
  return reading;
}

}  // namespace detail

Metric Metric::suited_to(Module& model, const Dataset& data) {
  detail::require_batches("Metric::suited_to", data);
  const detail::InferenceScope inference;
  const Batch first = detail::Feed(model, data).batch(0);
  if (!first.target.defined()) return divergence();
  if (!is_floating(first.target.dtype())) return accuracy();
  const Tensor targets = detail::leading_targets(data, first.target);
  const bool whole = detail::is_whole(targets), shares = detail::lies_in_unit_range(targets);
  bool one_for_each_class = false;
  for (int axis = 1; axis < targets.rank(); ++axis) one_for_each_class |= detail::is_distribution(targets, axis);
  if (one_for_each_class) return accuracy();
  bool lacks_an_axis = false;
  for (const Tensor& output : model.call(first.inputs)) {
    for (int axis = 1; output.defined() && axis < output.rank(); ++axis) {
      lacks_an_axis |= detail::same_but_for_unit_axes(detail::without_axis(output.shape(), axis), first.target.shape());
    }
    if (!output.defined() || !detail::same_but_for_unit_axes(output.shape(), first.target.shape())) continue;
    if (whole && (shares || detail::is_whole(output))) return accuracy();
    if (shares && mean(detail::as_f32(abs(detail::as_f32(output) - 0.5) > 1.5)).item() > 0.25F) {
      detail::fail("the targets lie between 0 and 1 and the model's output does not, so they may be soft labels for ",
                   "logits, or values to match; choose a metric, such as cross_entropy or mse");
    }
    return mse();
  }
  return whole && lacks_an_axis ? accuracy() : mse();
}

}  // namespace torshq
