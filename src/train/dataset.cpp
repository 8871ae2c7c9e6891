#include "train/dataset.hpp"

#include <algorithm>
#include <cmath>

#include "base/random.hpp"
#include "base/span.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/handle.hpp"

namespace torshq {

// The data is in `samples`, in `batches`, or behind `stream`.
struct detail::DatasetSource {
  Batch samples;
  std::vector<Batch> batches;
  std::function<Batch(const std::vector<std::int64_t>& items)> stream;
  std::function<Batch(const Batch&)> transform;
  bool knows_samples = false;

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

void require_equal_sample_counts(const Batch& samples) {
  if (samples.inputs.empty()) fail("Dataset: there are no inputs");
  const auto check = [&](const std::string& what, const Tensor& tensor) {
    if (!tensor.defined()) fail("Dataset: ", what, " is undefined");
    if (tensor.rank() == 0) fail("Dataset: ", what, " has shape [], with no axis for the samples");
    if (tensor.size(0) == samples.inputs[0].size(0)) return;
    fail("Dataset: ", what, " has ", tensor.size(0), " samples, but input 0 has ", samples.inputs[0].size(0));
  };
  for (std::size_t index = 0; index < samples.inputs.size(); ++index) {
    check(text("input ", index), samples.inputs[index]);
  }
  if (samples.target.defined()) check("the target", samples.target);
}

}  // namespace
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
    : items_per_batch_(detail::checked_batch_size(batch_size)) {
  const auto source = std::make_shared<detail::DatasetSource>();
  source->samples = detail::batch_snapshot({inputs, targets});
  detail::require_equal_sample_counts(source->samples);
  source->knows_samples = true;
  items_ = source->samples.samples();
  source_ = source;
}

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
    return detail::with_each_tensor(source_->samples,
                                    [&](const Tensor& all) { return narrow(all, 0, first_ + first, count); });
  }
  const Tensor rows = narrow(order_->beside_samples, 0, first_ + first, count);
  return detail::with_each_tensor(source_->samples, [&](const Tensor& all) {
    return index_select(all, 0, all.device() == rows.device() ? rows : rows.to(all.device()));
  });
}

Batch Dataset::operator[](std::size_t index) const {
  if (index >= size()) detail::fail("Dataset: there is no batch ", index, " among ", size());
  const std::int64_t first = items_in(index);
  Batch batch = load(first, std::min(items_per_batch_, items_ - first));
  if (source_->transform) batch = source_->transform(batch);
  if (batch.inputs.empty()) detail::fail("Dataset: batch ", index, " has no inputs");
  return batch;
}

Dataset Dataset::shuffled(std::uint64_t seed) const {
  const auto order = std::make_shared<detail::DatasetOrder>();
  std::vector<std::int64_t>& items = order->items = item_numbers(0, items_);
  // Fisher and Yates. The bias of the remainder is below count / 2^64.
  const std::uint64_t key = detail::mix_bits(seed, 0);
  for (std::size_t count = items.size(); count > 1; --count) {
    std::swap(items[count - 1], items[static_cast<std::size_t>(detail::mix_bits(key, count) % count)]);
  }
  if (source_->holds_samples()) {
    const PoolScope outside_pools(nullptr);
    order->beside_samples = index_tensor(items, {items_}, source_->samples.inputs[0].device());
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

void Dataset::require_samples(const char* method) const {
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

Dataset Dataset::map(std::function<Batch(const Batch&)> transform) const {
  if (!transform) detail::fail("Dataset::map: the function is empty");
  const auto source = std::make_shared<detail::DatasetSource>(*source_);
  source->transform = [earlier = source_, last = std::move(transform)](const Batch& batch) {
    return last(earlier->transform ? earlier->transform(batch) : batch);
  };
  Dataset result = *this;
  result.source_ = source;
  return result;
}

Dataset Dataset::to(Device device) const {
  if (source_->stream || source_->transform) return map([device](const Batch& batch) { return batch.to(device); });
  const auto moved = [&](const Batch& batch) {
    return detail::with_each_tensor(
        batch, [&](const Tensor& tensor) { return detail::settled(tensor, tensor.dtype(), device); });
  };
  if (source_->holds_samples()) {
    const Batch all = moved(load(0, items_));
    return {all.inputs, all.target, items_per_batch_};
  }
  std::vector<Batch> batches;
  for (const Batch& batch : *this) batches.push_back(moved(batch));
  return batches;
}

}  // namespace torshq
