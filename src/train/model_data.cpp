#include "train/model_data.hpp"

#include <algorithm>
#include <limits>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "graph/graph.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "train/feed.hpp"
#include "train/port_roles.hpp"
#include "train/sample_layout.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr std::int64_t kUsualBatchSize = 32;

std::string port_type_text(const ModelPort& port) {
  return text(port.dtype, ' ', port.has_shape ? declared_shape_text(port) : "of any shape");
}

std::string tensor_names_text(const TensorMap& tensors) {
  std::vector<std::string> names;
  for (const auto& entry : tensors) names.push_back(entry.first);
  return names.empty() ? "nothing" : tensors.count("") != 0 ? "one array with no name" : quoted_list(names);
}

// Empty unless the model seems to have state that is not carried.
std::string state_hint(const GraphModel& model, const DataOptions& options) {
  std::string links;
  for (const auto& [output, input] : likely_state(model.inputs(), model.outputs())) {
    if (!is_carried_input(options, input)) links += text(links.empty() ? "" : ",", output, '=', input);
  }
  return links.empty() ? "" : "the model seems to have recurrent state; to carry it, give DataOptions::state " + links;
}

// One part's tensors in the order of the model's inputs, with their dtypes and ranks.
class CheckedPart {
 public:
  CheckedPart(const GraphModel& model, const DataPart& part, const DataOptions& options)
      : name_(part.name), ports_(model.inputs()), options_(options) {
    TensorMap tensors = part.tensors;
    if (tensors.size() == 1 && tensors.count("") != 0 && ports_.size() == options.state.size() + 1) {
      for (const ModelPort& port : ports_) {
        if (!is_carried_input(options, port.name)) tensors = {{port.name, part.tensors.at("")}};
      }
    }
    for (const ModelPort& port : ports_) {
      const auto entry = tensors.extract(port.name);
      if (entry && entry.mapped().defined()) {
        all_.inputs.push_back(in_declared_dtype(entry.mapped(), port));
      } else {
        if (!is_carried_input(options, port.name)) refuse_names(model, part);
        all_.inputs.emplace_back();
      }
    }
    const auto target = tensors.extract("target");
    if (target && !options.only_to_run) all_.target = target.mapped();
    if (!tensors.empty()) {
      unused_ = tensor_names_text(tensors) + (target ? "" : "; labels go under \"target\"");
    }
    find_calls();
    for (std::size_t input = 0; input < ports_.size(); ++input) fit_rank(input);
  }

  const std::string& name() const { return name_; }
  const std::string& unused() const { return unused_; }
  bool has_target() const { return all_.target.defined(); }
  bool has_calls() const { return calls_.has_value(); }

  // All of it, or where its first axis counts calls, one of them.
  Batch call(std::int64_t index = 0) const {
    Batch batch = all_;
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      if (has_extra_axis(input)) batch.inputs[input] = select(all_.inputs[input], 0, index);
    }
    if (calls_ && has_target()) batch.target = select(all_.target, 0, index);
    return batch;
  }

  std::vector<Batch> calls() const {
    std::vector<Batch> batches;
    for (std::int64_t index = 0; index < calls_.value_or(1); ++index) batches.push_back(call(index));
    return batches;
  }

  std::int64_t samples(const SampleLayout& layout) const {
    return layout.lead_axis() ? call().inputs[layout.lead].size(*layout.lead_axis()) : 1;
  }

  // Of the state that it gives; 0 if it gives none.
  std::int64_t state_samples(const SampleLayout& layout) const {
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      if (is_state(input) && all_.inputs[input].defined() && layout.axes[input])
        return call().inputs[input].size(*layout.axes[input]);
    }
    return 0;
  }

  void require_told_axes() const {
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      const auto told = options_.sample_axes.find(ports_[input].name);
      const Tensor given = call().inputs[input];
      if (told == options_.sample_axes.end() || !told->second || !given.defined()) continue;
      if (*told->second < 0 || *told->second >= given.rank())
        refuse(ports_[input], all_.inputs[input], text(", which has no axis ", *told->second, " for the samples"));
    }
  }

  void require_fit(const SampleLayout& layout) const {
    const Batch batch = call();
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      const Tensor& given = batch.inputs[input];
      if (!given.defined()) continue;
      const std::optional<int> along = layout.axes[input];
      if (along >= given.rank()) refuse(ports_[input], given, ", and the other parts have more axes");
      for (int axis = 0; ports_[input].has_shape && axis < given.rank(); ++axis) {
        const std::int64_t extent = ports_[input].shape[static_cast<std::size_t>(axis)];
        if (extent < 0 || extent == given.size(axis) || (axis == along && !calls_)) continue;
        const bool could_hold_samples = extent == 1 && !calls_ && layout.fixed_batch;
        refuse(
            ports_[input], all_.inputs[input],
            could_hold_samples ? text("; if axis ", axis, " holds samples, say so with DataOptions::sample_axes") : "");
      }
    }
    if (samples(layout) == 0) fail(name_, " holds no samples");
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      const std::optional<int> along = layout.axes[input];
      if (along && !is_state(input) && batch.inputs[input].size(*along) != samples(layout))
        refuse_count(ports_[input].name, batch.inputs[input], layout);
    }
  }

  std::optional<int> target_axis(const SampleLayout& layout) const {
    if (!has_target() || !layout.lead_axis()) return std::nullopt;
    const Tensor target = call().target;
    const auto fits = [&](int axis) {
      return axis >= 0 && axis < target.rank() && target.size(axis) == samples(layout);
    };
    if (const auto told = options_.sample_axes.find("target"); told != options_.sample_axes.end()) {
      if (!told->second || fits(*told->second)) return told->second;
    } else if (fits(*layout.lead_axis()) || fits(0)) {
      return fits(*layout.lead_axis()) ? *layout.lead_axis() : 0;
    }
    refuse_count("target", target, layout);
  }

  // A NaN or an infinity would spoil every score. A mask that is added may hold minus infinity.
  void require_finite(const SampleLayout& layout) const {
    for (std::size_t index = 0; index <= ports_.size(); ++index) {
      const bool is_input = index < ports_.size();
      const Tensor& values = is_input ? all_.inputs[index] : all_.target;
      if (!values.defined() || !is_floating(values.dtype()) || values.numel() == 0) continue;
      const std::string name = is_input ? ports_[index].name : "target";
      Tensor spoilt = logical_not(isfinite(values));
      if (lower_case(name).find("mask") != std::string::npos)
        spoilt = logical_and(spoilt, ne(values, -std::numeric_limits<float>::infinity()));
      if (!any(spoilt).item<bool>()) continue;
      const bool has_nan = any(isnan(values)).item<bool>();
      if (has_nan) spoilt = isnan(values);
      const bool by_call = is_input ? has_extra_axis(index) : has_calls();
      const std::optional<int> axis = by_call ? 0 : is_input ? layout.axes[index] : target_axis(layout);
      std::string place;
      if (axis) {
        const Tensor of_sample = any(reshape(transpose(spoilt, 0, *axis), {values.size(*axis), -1}), 1);
        place = text(by_call ? " in call " : " in sample ", argmax(of_sample.to(DType::i32), 0).item<std::int64_t>(),
                     ", counting from 0");
      }
      fail(name_, ": ", excerpt(name), " has ", has_nan ? "a NaN" : "an infinity", place,
           has_nan ? "" : "; no value may be NaN or infinite");
    }
  }

 private:
  bool is_state(std::size_t input) const { return is_carried_input(options_, ports_[input].name); }
  bool has_extra_axis(std::size_t input) const {
    const Tensor& given = all_.inputs[input];
    return ports_[input].has_shape && given.defined() && given.shape().size() == ports_[input].shape.size() + 1;
  }

  [[noreturn]] void refuse(const ModelPort& port, const Tensor& given, const std::string& advice) const {
    fail(name_, ": ", excerpt(port.name), " is ", given.dtype(), ' ', given.shape(), ", but the model takes ",
         port_type_text(port), advice);
  }

  [[noreturn]] void refuse_count(const std::string& name, const Tensor& given, const SampleLayout& layout) const {
    fail(name_, ": ", excerpt(ports_[layout.lead].name), " has ", samples(layout), " samples, but ", excerpt(name),
         " is ", given.shape(), "; if they lie along other axes, say so with DataOptions::sample_axes");
  }

  [[noreturn]] void refuse_names(const GraphModel& model, const DataPart& part) const {
    std::string wanted;
    for (const ModelPort& port : ports_)
      wanted += text(wanted.empty() ? "" : ", ", excerpt(port.name), " (", port_type_text(port), ')');
    const std::string hint = state_hint(model, options_);
    fail(name_, " holds ", tensor_names_text(part.tensors), ", but the model takes ", wanted,
         "; save the tensors under those names, in .npz or safetensors", hint.empty() ? "" : ". Or: ", hint);
  }

  Tensor in_declared_dtype(const Tensor& given, const ModelPort& port) const {
    // A single whole number, such as a rate, needs no scaling.
    if (is_floating(given.dtype()) != is_floating(port.dtype) && given.numel() != 1)
      refuse(port, given, is_floating(port.dtype) ? "; convert and scale it as the model was trained" : "");
    if (given.dtype() == port.dtype) return given;
    Tensor converted = given.to(port.dtype);
    if (!is_floating(port.dtype) && !equal(converted.to(given.dtype()), given))
      refuse(port, given, ", which cannot hold its values");
    return converted;
  }

  // The largest input decides, so that a scalar that is given for each sample does not.
  void find_calls() {
    std::optional<std::size_t> largest;
    for (std::size_t input = 0; input < ports_.size(); ++input) {
      if (!is_state(input) && (!largest || all_.inputs[input].numel() > all_.inputs[*largest].numel())) largest = input;
    }
    if (!largest) fail("every input of the model is carried as state, so it cannot take ", name_);
    if (has_extra_axis(*largest)) calls_ = all_.inputs[*largest].size(0);
    if (calls_ == 0) fail(name_, " holds no samples");
    if (calls_ && has_target() && (all_.target.rank() == 0 || all_.target.size(0) != *calls_))
      fail(name_, " holds ", *calls_, " calls, but \"target\" is ", all_.target.shape());
  }

  void fit_rank(std::size_t input) {
    const ModelPort& port = ports_[input];
    Tensor& given = all_.inputs[input];
    if (!given.defined() || !port.has_shape || given.shape().size() == port.shape.size()) return;
    if (has_extra_axis(input) && given.size(0) == calls_) return;
    const bool takes_one_number = port.shape.empty() || port.shape == std::vector<std::int64_t>{1};
    if (takes_one_number && given.numel() > 0) {
      const Tensor first = narrow(reshape(given, {-1}), 0, 0, 1);
      if (given.numel() > 1 && !all(eq(given, first)).item<bool>())
        refuse(port, given, "; give each value a file of its own");
      given = reshape(first, Shape(port.shape));
      return;
    }
    refuse(port, given,
           given.shape().size() + 1 == port.shape.size() ? "; it lacks an axis, such as that of the samples" : "");
  }

  const std::string& name_;
  const std::vector<ModelPort>& ports_;
  const DataOptions& options_;
  Batch all_;
  std::optional<std::int64_t> calls_;
  std::string unused_;
};

class DatasetMaker {
 public:
  DatasetMaker(GraphModel& model, const std::vector<DataPart>& parts, const DataOptions& options)
      : model_(model), options_(options) {
    if (parts.empty()) fail("dataset_for: there is no data");
    if (model.inputs().empty()) fail("the model has no input, so it cannot take ", parts[0].name);
    require_known_names();
    for (const DataPart& part : parts) add(CheckedPart(model, part, options));
    layout_ = find_sample_layout(model, most_telling_part().call().inputs, options);
    // The calls are the samples then, and a fixed first axis is only part of each.
    if (most_telling_part().has_calls() && layout_.fixed_batch > 1 && options.sample_axes.empty())
      layout_ = {std::vector<std::optional<int>>(layout_.axes.size()), layout_.lead, {}, {}};
    for (const CheckedPart& part : parts_) {
      part.require_fit(layout_);
      if (!options.only_to_run) part.require_finite(layout_);
      part.target_axis(layout_);
    }
    axes_ = {layout_.axes, most_telling_part().target_axis(layout_)};
  }

  Dataset make() const {
    std::vector<Dataset> pieces;
    if (options_.state.empty()) {
      for (const CheckedPart& part : parts_) pieces.push_back(batches_of(part));
    } else {
      pieces = streams();
    }
    const Dataset data = pieces.size() == 1 ? pieces[0] : Dataset::concatenated(pieces);
    if (!options_.only_to_run) give_hints(data);
    return !options_.mask ? data : options_.mask->empty() ? data.without_mask() : data.with_mask(*options_.mask);
  }

 private:
  void require_known_names() const {
    for (const auto& entry : options_.sample_axes) {
      if (entry.first != "target") position_of(entry.first, &model_.inputs(), "input");
    }
    if (options_.mask && !options_.mask->empty()) position_of(*options_.mask, &model_.inputs(), "input");
    for (const auto& [output, input] : options_.state) {
      const ModelPort& from = model_.outputs()[position_of(output, &model_.outputs(), "output")];
      const ModelPort& to = model_.inputs()[position_of(input, &model_.inputs(), "input")];
      if (from.has_shape && to.has_shape && !could_be_same_shape(from, to)) {
        fail("the output ", excerpt(output), " is ", port_type_text(from), ", so it cannot be carried to the input ",
             excerpt(input), ", which is ", port_type_text(to));
      }
    }
  }

  void add(const CheckedPart& part) {
    part.require_told_axes();
    if (!part.unused().empty() && (parts_.empty() || part.unused() != parts_.back().unused()))
      warn(part.name() + ": the model has no use for " + part.unused());
    if (!parts_.empty() && part.has_target() != parts_[0].has_target())
      fail("only one of ", parts_[0].name(), " and ", part.name(), " has a \"target\"");
    parts_.push_back(part);
  }

  // A part with one sample shows nothing about its axes.
  const CheckedPart& most_telling_part() const {
    const auto breadth = [](const CheckedPart& part) {
      int long_axes = 0;
      for (const Tensor& input : part.call().inputs) {
        for (int axis = 0; input.defined() && axis < input.rank(); ++axis) long_axes += input.size(axis) > 1 ? 1 : 0;
      }
      return long_axes;
    };
    return *std::max_element(parts_.begin(), parts_.end(),
                             [&](const CheckedPart& a, const CheckedPart& b) { return breadth(a) < breadth(b); });
  }

  Dataset whole(std::vector<Batch> calls) const { return Dataset(std::move(calls)).with_sample_axes(axes_); }

  std::int64_t batch_size_for(const CheckedPart& part, std::int64_t otherwise) const {
    if (!layout_.fixed_batch) return options_.batch_size.value_or(otherwise);
    const std::int64_t fixed = *layout_.fixed_batch, samples = part.samples(layout_);
    const std::string rule = text("the model takes batches of exactly ", fixed);
    if (options_.batch_size.value_or(fixed) != fixed) fail(rule, "; leave out DataOptions::batch_size");
    if (samples % fixed != 0)
      fail(rule, ", and the ", samples, " samples of ", part.name(), " are not a multiple of that");
    return fixed;
  }

  Dataset batches_of(const CheckedPart& part) const {
    if (part.has_calls()) return whole(part.calls());
    if (!layout_.lead_axis()) {
      if (options_.batch_size && options_.sample_axes.empty()) {
        fail(part.name(),
             " cannot be cut into batches: ", layout_.doubt.empty() ? "no axis holds samples" : layout_.doubt,
             "; leave out DataOptions::batch_size, or name the axis with DataOptions::sample_axes");
      }
      return whole(part.calls());
    }
    const Batch all = part.call();
    return {all.inputs, all.target,
            batch_size_for(part, options_.only_to_run ? part.samples(layout_) : kUsualBatchSize), axes_};
  }

  bool steps_are_samples() const {
    using Steps = DataOptions::Steps;
    if (options_.steps == Steps::samples && !layout_.lead_axis())
      fail("DataOptions::steps asks for samples, but no axis holds any; name one with DataOptions::sample_axes");
    if (options_.steps != Steps::automatic) return options_.steps == Steps::samples;
    const std::int64_t samples = parts_[0].samples(layout_), of_state = parts_[0].state_samples(layout_);
    const auto differs = [&](const CheckedPart& part) { return !part.has_calls() && part.samples(layout_) != samples; };
    if (std::any_of(parts_.begin(), parts_.end(), differs)) return true;
    if (samples == layout_.fixed_batch.value_or(1) || parts_[0].has_calls()) return false;
    // With more axes than frames have, each sample may as well be a whole sequence.
    const bool are_frames = layout_.lead_axis() == 0 && parts_[0].call().inputs[layout_.lead].rank() <= 2;
    if (layout_.fixed_batch || of_state == 1 || (of_state == 0 && parts_.size() == 1 && are_frames)) return true;
    if (of_state == samples && parts_.size() > 1) return false;
    fail(parts_[0].name(), ": its ", samples, " samples may be consecutive calls, or streams that run side by side; ",
         "give DataOptions::steps samples for the one, or DataOptions::steps parts for the other");
  }

  // One call for each sample, from the state of the first.
  Dataset stream_of_samples(const CheckedPart& part) const {
    const std::int64_t size = batch_size_for(part, 1);
    if (size != layout_.fixed_batch.value_or(1))
      fail("each sample goes on from the state of the one before; leave out DataOptions::batch_size");
    Batch all = part.call();
    SampleAxes axes = axes_;
    for (std::size_t input = 0; input < all.inputs.size(); ++input) {
      if (!is_carried_input(options_, model_.inputs()[input].name)) continue;
      const std::optional<int> axis = std::exchange(axes.inputs[input], std::nullopt);
      if (axis && all.inputs[input].defined()) all.inputs[input] = narrow(all.inputs[input], *axis, 0, size);
    }
    return Dataset::concatenated({Dataset(all.inputs, all.target, size, axes)}).with_sample_axes(axes_);
  }

  // Every batch gets its stream's first state, so that each is a complete call.
  Dataset carrying(const Dataset& calls) const {
    const Dataset stream = with_state_of(options_, calls);
    return stream.map([first = Feed(model_, stream).batch(0).inputs](Batch batch) {
      for (std::size_t input = 0; input < first.size(); ++input) {
        if (!batch.inputs[input].defined()) batch.inputs[input] = first[input];
      }
      return batch;
    });
  }

  std::vector<Dataset> streams() const {
    const bool by_sample = steps_are_samples();
    std::vector<Dataset> found;
    std::vector<Batch> calls;  // parts that are one call each
    for (const CheckedPart& part : parts_) {
      if (part.has_calls() || by_sample) {
        found.push_back(carrying(part.has_calls() ? whole(part.calls()) : stream_of_samples(part)));
      } else {
        calls.push_back(part.call());
      }
    }
    if (!calls.empty()) found.push_back(carrying(whole(calls)));
    return found;
  }

  void give_hints(const Dataset& data) const {
    if (!layout_.doubt.empty() && !layout_.lead_axis() && !most_telling_part().has_calls()) {
      warn(parts_[0].name() + " runs whole, as one batch, since " + layout_.doubt +
           "; to say where its samples lie, if anywhere, give DataOptions::sample_axes");
    }
    if (const std::string hint = state_hint(model_, options_); !hint.empty()) warn(hint);
    if (data.carries_state() && data.size() == 1) warn(parts_[0].name() + " is a single call, so no state is carried");
    if (options_.mask || usual_mask_among(model_.inputs())) return;
    for (const ModelPort& port : model_.inputs()) {
      if (port.shape.size() != 2 || lower_case(port.name).find("mask") == std::string::npos) continue;
      warn("any padding counts as data; if " + excerpt(port.name) + " is 0 at padding, name it with DataOptions::mask");
    }
  }

  GraphModel& model_;
  const DataOptions& options_;
  std::vector<CheckedPart> parts_;
  SampleLayout layout_;
  SampleAxes axes_;
};

}  // namespace
}  // namespace detail

Dataset dataset_for(GraphModel& model, const std::vector<DataPart>& parts, const DataOptions& options) {
  DataOptions named = options;
  if (const auto unnamed = named.sample_axes.extract("")) {
    for (const ModelPort& input : model.inputs()) {
      if ((input.has_shape && input.shape.empty()) || detail::is_carried_input(options, input.name)) continue;
      named.sample_axes.emplace(input.name, unnamed.mapped());
      if (unnamed.mapped()) break;
    }
  }
  return detail::DatasetMaker(model, parts, named).make();
}

}  // namespace torshq
