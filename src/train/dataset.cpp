#include "train/dataset.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <tuple>

#include "base/host.hpp"
#include "base/random.hpp"
#include "base/span.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/handle.hpp"
#include "train/data_roles.hpp"

namespace torshq {

// The data is in `samples`, in `batches`, or behind `stream`.
struct detail::DatasetSource {
  Batch samples;
  std::vector<Batch> batches;
  std::function<Batch(const std::vector<std::int64_t>& items)> stream;
  std::function<Batch(const Batch&)> transform;
  std::function<void(std::size_t, std::size_t)> report;
  bool knows_samples = false;
  DataRoles roles;
  std::vector<std::int64_t> restarts;  // the items that begin a part, in order
  std::shared_ptr<std::atomic<bool>> has_warned = std::make_shared<std::atomic<bool>>(false);

  bool holds_samples() const { return !samples.inputs.empty(); }
};

struct detail::DatasetOrder {
  std::vector<std::int64_t> items;
  Tensor beside_samples;  // the same on the samples' device, so that taking a batch uploads nothing
};

namespace detail {
namespace {

Batch with_each_tensor(const Batch& batch, FunctionRef<Tensor(const Tensor&)> change) {
  Batch changed;
  changed.inputs.reserve(batch.inputs.size());
  for (const Tensor& input : batch.inputs) changed.inputs.push_back(input.defined() ? change(input) : input);
  if (batch.target.defined()) changed.target = change(batch.target);
  return changed;
}

Batch batch_snapshot(const Batch& batch) {
  return with_each_tensor(batch, [](const Tensor& tensor) { return snapshot(tensor); });
}

std::int64_t checked_batch_size(std::int64_t batch_size) {
  if (batch_size < 1) fail("Dataset: the batch size must be at least 1, not ", batch_size);
  return batch_size;
}

std::int64_t checked_sample_count(const Batch& samples, const SampleAxes& axes) {
  if (samples.inputs.empty()) fail("Dataset: there are no inputs");
  if (axes.inputs.size() != samples.inputs.size())
    fail("Dataset: there are ", samples.inputs.size(), " inputs, but sample axes for ", axes.inputs.size());
  std::string first;
  std::int64_t count = 0;
  const auto check = [&](const std::string& what, const Tensor& tensor, std::optional<int> axis) {
    if (!axis) return;
    if (!tensor.defined()) fail("Dataset: ", what, " is undefined");
    if (*axis < 0 || *axis >= tensor.rank()) {
      fail("Dataset: ", what, " has shape ", tensor.shape(), ", with no axis ", *axis != 0 ? text(*axis, ' ') : "",
           "for the samples");
    }
    if (first.empty()) std::tie(first, count) = std::pair(what, tensor.size(*axis));
    if (tensor.size(*axis) != count)
      fail("Dataset: ", what, " has ", tensor.size(*axis), " samples, but ", first, " has ", count);
  };
  for (std::size_t index = 0; index < samples.inputs.size(); ++index) {
    check(text("input ", index), samples.inputs[index], axes.inputs[index]);
  }
  if (first.empty()) fail("Dataset: no input has an axis for the samples; give such data as whole batches");
  if (samples.target.defined()) check("the target", samples.target, axes.target);
  return count;
}

SampleAxes axes_in(const DatasetSource& source) {
  return source.roles.axes.value_or(SampleAxes{std::vector<std::optional<int>>(source.samples.inputs.size(), 0)});
}

Batch cut_samples(const DatasetSource& source, FunctionRef<Tensor(const Tensor&, int axis)> cut) {
  const SampleAxes axes = axes_in(source);
  Batch batch = source.samples;
  const auto cut_one = [&](Tensor& all, std::optional<int> axis) {
    if (all.defined()) all = axis ? cut(all, *axis) : snapshot(all);
  };
  for (std::size_t index = 0; index < batch.inputs.size(); ++index) cut_one(batch.inputs[index], axes.inputs[index]);
  cut_one(batch.target, axes.target);
  return batch;
}

DatasetSource source_of_samples(const Tensors& inputs, const Tensor& targets, std::optional<SampleAxes> axes) {
  DatasetSource source;
  source.samples = batch_snapshot({inputs, targets});
  source.knows_samples = true;
  source.roles.axes = std::move(axes);
  return source;
}

bool is_same_port(const PortId& a, const PortId& b) { return a.position == b.position && a.name == b.name; }

bool are_same_roles(const DataRoles& a, const DataRoles& b) {
  const auto is_same_link = [](const PortLink& x, const PortLink& y) {
    return is_same_port(x.output, y.output) && is_same_port(x.input, y.input);
  };
  const bool same_axes =
      a.axes && b.axes ? a.axes->inputs == b.axes->inputs && a.axes->target == b.axes->target : !a.axes && !b.axes;
  const bool same_mask = a.mask && b.mask ? is_same_port(*a.mask, *b.mask) : !a.mask && !b.mask;
  return same_axes && same_mask && a.finds_mask == b.finds_mask && a.mask_marks_padding == b.mask_marks_padding &&
         std::equal(a.state.begin(), a.state.end(), b.state.begin(), b.state.end(), is_same_link);
}

}  // namespace

const DataRoles& DatasetAccess::roles(const Dataset& data) { return data.source_->roles; }

void DatasetAccess::warn_if_first_axis_is_cut(const Dataset& data, const std::string& reason) {
  const DatasetSource& source = *data.source_;
  if (!source.holds_samples() || source.roles.axes || source.transform) return;
  if (data.items_per_batch_ >= source.samples.samples() || source.has_warned->exchange(true)) return;
  warn("Dataset: batches are cut along the first axis, but " + reason + "; give the dataset its SampleAxes");
}

}  // namespace detail

std::int64_t Batch::samples() const {
  if (inputs.empty() || !inputs[0].defined()) detail::fail("Batch: it has no input");
  return inputs[0].rank() == 0 ? 1 : inputs[0].size(0);
}

Batch Batch::to(Device device) const {
  return detail::with_each_tensor(
      *this, [&](const Tensor& tensor) { return tensor.device() == device ? tensor : tensor.to(device); });
}

Dataset::Dataset(detail::DatasetSource&& source, std::int64_t items, std::int64_t items_per_batch)
    : source_(std::make_shared<detail::DatasetSource>(std::move(source))),
      items_(items),
      items_per_batch_(detail::checked_batch_size(items_per_batch)) {}

Dataset::Dataset(std::vector<Batch> batches) : items_(static_cast<std::int64_t>(batches.size())) {
  const auto source = std::make_shared<detail::DatasetSource>();
  for (Batch& batch : batches) batch = detail::batch_snapshot(batch);
  source->batches = std::move(batches);
  source_ = source;
}

Dataset::Dataset(const Tensors& inputs, const Tensor& targets, std::int64_t batch_size)
    : Dataset(detail::source_of_samples(inputs, targets, {}), 0, batch_size) {
  items_ = detail::checked_sample_count(source_->samples, detail::axes_in(*source_));
}

Dataset::Dataset(const Tensors& inputs, const Tensor& targets, std::int64_t batch_size, const SampleAxes& axes)
    : Dataset(detail::source_of_samples(inputs, targets, axes), detail::checked_sample_count({inputs, targets}, axes),
              batch_size) {}

Dataset::Dataset(const Tensor& inputs, const Tensor& targets, std::int64_t batch_size)
    : Dataset(Tensors(1, inputs), targets, batch_size) {}

Dataset::Dataset(std::size_t batches, std::function<Batch(std::size_t)> load)
    : items_(static_cast<std::int64_t>(batches)) {
  if (!load) detail::fail("Dataset: the function that loads a batch is empty");
  if (items_ < 0) detail::fail("Dataset: ", batches, " batches are too many");
  const auto source = std::make_shared<detail::DatasetSource>();
  // Shared, so that a loader with a position of its own is one loader in every dataset made from this one.
  source->stream = [shared =
                        std::make_shared<decltype(load)>(std::move(load))](const std::vector<std::int64_t>& items) {
    return (*shared)(static_cast<std::size_t>(items[0]));
  };
  source_ = source;
}

Dataset Dataset::from_samples(std::int64_t samples, std::int64_t batch_size,
                              std::function<Batch(const std::vector<std::int64_t>&)> load) {
  if (!load) detail::fail("Dataset: the function that loads samples is empty");
  if (samples < 0) detail::fail("Dataset: the number of samples is ", samples);
  detail::DatasetSource source;
  source.stream = std::move(load);
  source.knows_samples = true;
  return {std::move(source), samples, batch_size};
}

Dataset Dataset::concatenated(const std::vector<Dataset>& parts) {
  detail::DatasetSource source;
  if (!parts.empty()) source.roles = parts[0].source_->roles;
  std::vector<std::int64_t> starts;
  std::int64_t batches = 0;
  for (const Dataset& part : parts) {
    if (!detail::are_same_roles(part.source_->roles, source.roles)) {
      detail::fail("Dataset::concatenated: part ", starts.size(),
                   " differs from part 0 in its sample axes, its mask or its carried state");
    }
    starts.push_back(batches);
    for (const std::int64_t item : part.source_->restarts) {
      if (part.order_ == nullptr && item > part.first_ && item < part.first_ + part.items_)
        source.restarts.push_back(batches + item - part.first_);
    }
    batches += static_cast<std::int64_t>(part.size());
    source.restarts.push_back(batches);
  }
  source.stream = [parts, starts](const std::vector<std::int64_t>& items) {
    const auto start = std::upper_bound(starts.begin(), starts.end(), items[0]) - 1;
    return parts[static_cast<std::size_t>(start - starts.begin())][static_cast<std::size_t>(items[0] - *start)];
  };
  return {std::move(source), batches, 1};
}

std::size_t Dataset::size() const {
  return static_cast<std::size_t>(items_ == 0 ? 0 : (items_ - 1) / items_per_batch_ + 1);
}

std::vector<std::int64_t> Dataset::item_numbers(std::int64_t first, std::int64_t count) const {
  std::vector<std::int64_t> numbers(static_cast<std::size_t>(count));
  std::int64_t position = first_ + first;
  for (std::int64_t& number : numbers) {
    number = order_ == nullptr ? position : order_->items[static_cast<std::size_t>(position)];
    ++position;
  }
  return numbers;
}

Batch Dataset::load(std::int64_t first, std::int64_t count) const {
  if (source_->stream) {
    // The library's loops defer unasked, but a loader may wrap memory that is gone once it returns.
    const ModeScope at_once(current_mode() == Mode::deferred ? Mode::eager : current_mode());
    return source_->stream(item_numbers(first, count));
  }
  if (!source_->holds_samples())
    return detail::batch_snapshot(source_->batches[static_cast<std::size_t>(item_numbers(first, 1)[0])]);
  if (order_ == nullptr) {
    return detail::cut_samples(*source_,
                               [&](const Tensor& all, int axis) { return narrow(all, axis, first_ + first, count); });
  }
  const Tensor rows = narrow(order_->beside_samples, 0, first_ + first, count);
  return detail::cut_samples(*source_, [&](const Tensor& all, int axis) {
    return index_select(all, axis, all.device() == rows.device() ? rows : rows.to(all.device()));
  });
}

Batch Dataset::operator[](std::size_t index) const {
  if (index >= size()) detail::fail("Dataset: there is no batch ", index, " among ", size());
  if (source_->report) source_->report(index, size());
  const std::int64_t first = items_in(index);
  Batch batch = load(first, std::min(items_per_batch_, items_ - first));
  if (source_->transform) batch = source_->transform(batch);
  if (batch.inputs.empty()) detail::fail("Dataset: batch ", index, " has no inputs");
  return batch;
}

Dataset Dataset::shuffled(std::uint64_t seed) const {
  require_no_state("shuffled");
  const auto order = std::make_shared<detail::DatasetOrder>();
  std::vector<std::int64_t>& items = order->items = item_numbers(0, items_);
  // Fisher and Yates. The bias of the remainder is below count / 2^64.
  const std::uint64_t key = detail::mix_bits(seed, 0);
  for (std::size_t count = items.size(); count > 1; --count) {
    std::swap(items[count - 1], items[static_cast<std::size_t>(detail::mix_bits(key, count) % count)]);
  }
  if (source_->holds_samples()) {
    const PoolScope outside_pools(nullptr);
    const Tensors& inputs = source_->samples.inputs;
    const auto first = std::find_if(inputs.begin(), inputs.end(), [](const Tensor& input) { return input.defined(); });
    order->beside_samples = index_tensor(items, {items_}, first->device());
  }
  Dataset result = *this;
  result.order_ = order;
  result.first_ = 0;
  return result;
}

Dataset Dataset::range(std::int64_t first, std::int64_t count) const {
  Dataset result = *this;
  result.first_ += first;
  result.items_ = count;
  return result;
}

std::int64_t Dataset::items_in(std::size_t batches) const {
  return batches >= size() ? items_ : static_cast<std::int64_t>(batches) * items_per_batch_;
}

Dataset Dataset::take(std::size_t batches) const { return range(0, items_in(batches)); }

Dataset Dataset::skip(std::size_t batches) const { return range(items_in(batches), items_ - items_in(batches)); }

std::pair<Dataset, Dataset> Dataset::split(double fraction) const {
  if (!(fraction >= 0 && fraction <= 1)) detail::fail("Dataset::split: the fraction ", fraction, " is not in [0, 1]");
  const std::int64_t count = std::llround(fraction * static_cast<double>(items_));
  return {range(0, count), range(count, items_ - count)};
}

void Dataset::require_no_state(const char* method) const {
  if (carries_state()) detail::fail("Dataset::", method, ": this dataset carries state from each batch to the next");
}

void Dataset::require_samples(const char* method) const {
  require_no_state(method);
  if (!source_->knows_samples) detail::fail("Dataset::", method, ": this dataset is made of whole batches");
}

Dataset Dataset::rebatched(std::int64_t batch_size) const {
  require_samples("rebatched");
  Dataset result = *this;
  result.items_per_batch_ = detail::checked_batch_size(batch_size);
  return result;
}

Dataset Dataset::without_short_batch() const {
  require_samples("without_short_batch");
  return range(0, items_ - items_ % items_per_batch_);
}

Dataset Dataset::with_source(detail::DatasetSource&& source) const {
  Dataset result = *this;
  result.source_ = std::make_shared<detail::DatasetSource>(std::move(source));
  return result;
}

Dataset Dataset::map(std::function<Batch(const Batch&)> transform) const {
  if (!transform) detail::fail("Dataset::map: the function is empty");
  detail::DatasetSource source = *source_;
  source.transform = [earlier = source_, last = std::move(transform)](const Batch& batch) {
    return last(earlier->transform ? earlier->transform(batch) : batch);
  };
  return with_source(std::move(source));
}

Dataset Dataset::to(Device device) const {
  if (source_->stream || source_->transform) return map([device](const Batch& batch) { return batch.to(device); });
  const auto moved = [&](const Batch& batch) {
    return detail::with_each_tensor(
        batch, [&](const Tensor& tensor) { return detail::settled(tensor, tensor.dtype(), device); });
  };
  detail::DatasetSource source = *source_;
  source.batches.clear();
  if (source_->holds_samples()) {
    source.samples = moved(load(0, items_));
  } else {
    for (std::int64_t item = 0; item < items_; ++item) source.batches.push_back(moved(load(item, 1)));
  }
  return {std::move(source), items_, items_per_batch_};
}

Dataset Dataset::with_progress(std::function<void(std::size_t, std::size_t)> report) const {
  if (!report) detail::fail("Dataset::with_progress: the function is empty");
  detail::DatasetSource source = *source_;
  source.report = [earlier = source_->report, last = std::move(report)](std::size_t batch, std::size_t batches) {
    if (earlier) earlier(batch, batches);
    last(batch, batches);
  };
  return with_source(std::move(source));
}

Dataset Dataset::with_sample_axes(const SampleAxes& axes) const {
  if (source_->holds_samples())
    detail::fail("Dataset::with_sample_axes: this dataset cuts tensors into batches, so its constructor takes them");
  detail::DatasetSource source = *source_;
  source.roles.axes = axes;
  return with_source(std::move(source));
}

Dataset Dataset::with_mask(const PortId& input) const {
  detail::DatasetSource source = *source_;
  source.roles.mask = input;
  source.roles.mask_marks_padding = false;
  return with_source(std::move(source));
}

Dataset Dataset::with_padding_mask(const PortId& input) const {
  detail::DatasetSource source = *source_;
  source.roles.mask = input;
  source.roles.mask_marks_padding = true;
  return with_source(std::move(source));
}

Dataset Dataset::without_mask() const {
  detail::DatasetSource source = *source_;
  source.roles.mask.reset();
  source.roles.finds_mask = false;
  return with_source(std::move(source));
}

Dataset Dataset::with_state(const PortId& output, const PortId& input) const {
  // As whole batches, so that a split falls between two calls.
  const Dataset calls = carries_state() ? *this : concatenated({*this});
  detail::DatasetSource source = *calls.source_;
  source.roles.state.push_back({output, input});
  return calls.with_source(std::move(source));
}

bool Dataset::carries_state() const { return !source_->roles.state.empty(); }

bool Dataset::starts_afresh(std::size_t batch) const {
  const std::vector<std::int64_t>& restarts = source_->restarts;
  return batch == 0 || !carries_state() ||
         std::binary_search(restarts.begin(), restarts.end(), first_ + items_in(batch));
}

}  // namespace torshq
