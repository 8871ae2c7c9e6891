#include "train/feed.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "train/data_roles.hpp"
#include "train/port_roles.hpp"

namespace torshq::detail {

Feed::Feed(const Module& model, const Dataset& data)
    : data_(data), device_(model.device()), loaded_(graph_model_behind(model)) {
  const DataRoles& roles = DatasetAccess::roles(data);
  const std::vector<ModelPort>* inputs = loaded_ != nullptr ? &loaded_->inputs() : nullptr;
  if (roles.axes) {
    sample_axes_ = roles.axes->inputs;
  } else if (inputs != nullptr) {
    for (const ModelPort& port : *inputs) {
      const int axis = sample_axes_.emplace_back(named_sample_axis(port)).value_or(0);
      if (axis == 0) continue;
      DatasetAccess::warn_if_first_axis_is_cut(data, text(excerpt(port.name), " has its batch along axis ", axis));
    }
    const auto is_named = [](std::optional<int> axis) { return axis.has_value(); };
    if (std::none_of(sample_axes_.begin(), sample_axes_.end(), is_named)) sample_axes_.clear();
  }
  if (roles.mask) {
    mask_ = position_of(*roles.mask, inputs, "input");
  } else if (roles.finds_mask && inputs != nullptr) {
    mask_ = usual_mask_among(*inputs);
  }
  for (const PortLink& link : roles.state) {
    const std::size_t input = position_of(link.input, inputs, "input");
    for (const Link& other : links_) {
      if (other.input == input) fail("Dataset: two outputs are carried to input ", input);
    }
    links_.push_back(
        {position_of(link.output, inputs != nullptr ? &loaded_->outputs() : nullptr, "output"), input, {}});
  }
}

Batch Feed::batch(std::size_t index) const {
  Batch batch = data_[index].to(device_);
  if (links_.empty()) return batch;
  if (!data_.starts_afresh(index)) return this->batch(index, batch);
  if (loaded_ == nullptr) return batch;
  batch.inputs.resize(std::max(batch.inputs.size(), loaded_->inputs().size()));
  for (const Link& link : links_) {
    if (!batch.inputs[link.input].defined())
      batch.inputs[link.input] = zero_state(batch, loaded_->inputs()[link.input]);
  }
  return batch;
}

Batch Feed::batch(std::size_t index, const Batch& loaded) const {
  Batch batch = loaded.to(device_);
  if (data_.starts_afresh(index)) return batch;
  for (const Link& link : links_) {
    if (!link.value.defined()) fail("Dataset: batch ", index, " goes on from the state of one that has not run");
    batch.inputs.resize(std::max(batch.inputs.size(), link.input + 1));
    batch.inputs[link.input] = link.value;
  }
  return batch;
}

// A dynamic axis is as long as its namesake in another input. One that has none can only hold the samples.
Tensor Feed::zero_state(const Batch& batch, const ModelPort& port) const {
  const auto extent_named = [&](const std::string& name) -> std::int64_t {
    for (std::size_t input = 0; input < loaded_->inputs().size() && !name.empty(); ++input) {
      const std::vector<std::string>& names = loaded_->inputs()[input].axis_names;
      const int axis = static_cast<int>(std::find(names.begin(), names.end(), name) - names.begin());
      const Tensor& given = batch.inputs[input];
      if (given.defined() && given.shape().size() == names.size() && axis < given.rank()) return given.size(axis);
    }
    return -1;
  };
  const bool has_one_unknown = std::count(port.shape.begin(), port.shape.end(), -1) == 1;
  Shape shape;
  bool is_known = port.has_shape;
  for (std::size_t axis = 0; axis < port.shape.size(); ++axis) {
    const std::string& name = port.axis_names[axis];
    std::int64_t extent = port.shape[axis] >= 0 ? port.shape[axis] : extent_named(name);
    if (extent < 0 && (names_samples(name) || (has_one_unknown && is_anonymous(name)))) extent = samples(batch);
    is_known = is_known && extent >= 0;
    shape.push_back(std::max<std::int64_t>(extent, 0));
  }
  if (!is_known)
    fail("the model does not say how large the state ", excerpt(port.name),
         " starts; give its first value in the data");
  return full(shape, 0, port.dtype, device_);
}

void Feed::carry(const Tensors& outputs) {
  for (Link& link : links_) {
    if (link.output >= outputs.size())
      fail("Dataset: output ", link.output, " is carried as state, but the model gives ", outputs.size());
    link.value = outputs[link.output].detach();
  }
}

Tensors Feed::carried() const {
  Tensors outputs;
  for (const Link& link : links_) {
    if (!link.value.defined()) return {};
    outputs.resize(std::max(outputs.size(), link.output + 1));
    outputs[link.output] = link.value;
  }
  return outputs;
}

bool Feed::is_state_input(std::size_t input) const {
  return std::any_of(links_.begin(), links_.end(), [&](const Link& link) { return link.input == input; });
}

bool Feed::is_state_output(std::size_t output) const {
  return std::any_of(links_.begin(), links_.end(), [&](const Link& link) { return link.output == output; });
}

Tensor Feed::real_positions(const Batch& batch) const {
  if (!mask_) return {};
  // One that was only found by its name may turn out to be something else, such as a mask that is added.
  const bool is_told = DatasetAccess::roles(data_).mask.has_value();
  const auto refuse = [&](const std::string& cause) {
    if (is_told) fail("Dataset: the mask, input ", *mask_, ", ", cause);
    return Tensor();
  };
  if (*mask_ >= batch.inputs.size() || !batch.inputs[*mask_].defined()) return refuse("is not in the batch");
  Tensor mask = batch.inputs[*mask_];
  const int axis = input_sample_axis(batch, *mask_).value_or(0);
  if (axis > 0) mask = transpose(mask, 0, axis);
  int long_axes = 0;
  for (int inner = 1; inner < mask.rank(); ++inner) long_axes += mask.size(inner) != 1 ? 1 : 0;
  if (mask.rank() < 2 || long_axes > 1) return refuse(text("is ", mask.shape(), ", not [samples, positions]"));
  mask = flatten(mask, 1).to(DType::f32);
  if (!all(logical_or(eq(mask, 1), eq(mask, 0))).item<bool>()) return refuse("holds other values than 0 and 1");
  const DataRoles& roles = DatasetAccess::roles(data_);
  const bool is_named_so =
      loaded_ != nullptr && *mask_ < loaded_->inputs().size() && marks_padding(loaded_->inputs()[*mask_]);
  Tensor real = eq(mask, (is_told && roles.mask_marks_padding) || is_named_so ? 0 : 1);
  // Padding on the left starts most samples, but the longest has none, or at least is not all padding.
  if (real.numel() > 0 && !any(select(real, 1, 0)).item<bool>() && !all(any(real, 1)).item<bool>())
    return refuse(
        "calls every sample's first position padding, and the whole of one sample, so it must be the other way round");
  return is_told || any(real).item<bool>() ? real : Tensor();
}

std::optional<int> Feed::input_sample_axis(const Batch& batch, std::size_t input) const {
  if (input >= batch.inputs.size() || !batch.inputs[input].defined()) return std::nullopt;
  if (sample_axes_.empty()) return batch.inputs[input].rank() > 0 ? std::optional(0) : std::nullopt;
  const std::optional<int> axis = input < sample_axes_.size() ? sample_axes_[input] : std::nullopt;
  if (axis && (*axis < 0 || *axis >= batch.inputs[input].rank()))
    fail("Dataset: input ", input, " is ", batch.inputs[input].shape(), ", with no axis ", *axis, " for the samples");
  return axis;
}

std::optional<std::size_t> Feed::leading_input(const Batch& batch) const {
  for (std::size_t input = 0; input < batch.inputs.size(); ++input) {
    if (!is_state_input(input) && input_sample_axis(batch, input)) return input;
  }
  return std::nullopt;
}

std::int64_t Feed::samples(const Batch& batch) const {
  const std::optional<std::size_t> input = leading_input(batch);
  return input ? batch.inputs[*input].size(*input_sample_axis(batch, *input)) : 1;
}

std::optional<int> Feed::output_sample_axis(const Batch& batch, std::size_t output, const Tensor& value) const {
  const std::optional<std::size_t> input = leading_input(batch);
  if (!input) return std::nullopt;
  const int of_input = *input_sample_axis(batch, *input);
  const auto fits = [&](int axis) { return axis < value.rank() && value.size(axis) == samples(batch); };
  if (loaded_ != nullptr && output < loaded_->outputs().size()) {
    const ModelPort &port = loaded_->outputs()[output], &lead = loaded_->inputs()[*input];
    const std::string name = lead.has_shape ? lead.axis_names[static_cast<std::size_t>(of_input)] : "";
    for (std::size_t axis = 0; axis < port.axis_names.size() && !name.empty(); ++axis) {
      if (port.axis_names[axis] == name && fits(static_cast<int>(axis))) return static_cast<int>(axis);
    }
    const std::optional<int> named = named_sample_axis(port);
    if (named && fits(*named)) return named;
    // One that only happens to be as long as the batch is fixed.
    for (const int axis : {of_input, 0, 1}) {
      if (port.shape.size() == value.shape().size() && fits(axis) && port.shape[static_cast<std::size_t>(axis)] < 0)
        return axis;
    }
  }
  if (value.rank() == batch.inputs[*input].rank() && fits(of_input)) return of_input;
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (fits(axis)) return axis;
  }
  return std::nullopt;
}

}  // namespace torshq::detail
