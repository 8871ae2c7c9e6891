#include "search/sample_cutter.hpp"

#include "base/out_of_memory.hpp"
#include "ops/shape/views.hpp"
#include "train/data_roles.hpp"

namespace torshq::detail {
namespace {

// What is scored starts where a stream does: a model that starts afresh in the middle may be far more delicate than it
// is in use. So one in every four streams is held out, or of a few long ones the first quarter of each.
std::pair<Dataset, Dataset> split_streams(const Dataset& data) {
  constexpr std::size_t kManyStreams = 8;
  std::vector<Dataset> streams, kept, held;
  for (std::size_t first = 0, end = 1; first < data.size(); first = end++) {
    while (end < data.size() && !data.starts_afresh(end)) ++end;
    streams.push_back(data.skip(first).take(end - first));
  }
  for (std::size_t number = 0; number < streams.size(); ++number) {
    const Dataset& stream = streams[number];
    const std::size_t quarter = stream.size() / 4;
    if (streams.size() >= kManyStreams || quarter == 0) {
      // Its place among the four moves on, since kinds of data may take turns.
      (number % 4 == (number / 4 + 1) % 4 ? held : kept).push_back(stream);
    } else {
      held.push_back(stream.take(quarter));
      kept.push_back(stream.skip(quarter));
    }
  }
  return {Dataset::concatenated(kept), Dataset::concatenated(held)};
}

}  // namespace

SampleCutter::SampleCutter(Module& model, const Dataset& data) : data_(data), feed_(model, data) {
  const Batch first = feed_.batch(0);
  batch_samples_ = feed_.samples(first);
  if (batch_samples_ < 2 || feed_.carries_state()) return;
  const GraphModel* loaded = graph_model_behind(model);
  for (std::size_t input = 0; loaded != nullptr && input < loaded->inputs().size(); ++input) {
    const ModelPort& port = loaded->inputs()[input];
    const std::optional<int> axis = feed_.input_sample_axis(first, input);
    if (axis && port.has_shape && port.shape[static_cast<std::size_t>(*axis)] >= 0) return;
  }
  can_cut_ = !failure_of([&] { model.call(cut(first, 0, 1).inputs); });  // deferred, so it only checks the shapes
}

Batch SampleCutter::cut(const Batch& batch, std::int64_t first, std::int64_t count) const {
  const std::int64_t samples = feed_.samples(batch);
  Batch part = batch;
  const auto cut_one = [&](Tensor& all, std::optional<int> axis) {
    if (count < samples && all.defined() && axis && *axis < all.rank() && all.size(*axis) == samples)
      all = narrow(all, *axis, first, count);
  };
  for (std::size_t input = 0; input < part.inputs.size(); ++input)
    cut_one(part.inputs[input], feed_.input_sample_axis(batch, input));
  cut_one(part.target, DatasetAccess::roles(data_).axes.value_or(SampleAxes()).target);
  return part;
}

std::optional<std::pair<Dataset, Dataset>> SampleCutter::held_out() const {
  constexpr std::int64_t kFewestSamples = 4;
  if (rough_samples() < kFewestSamples) return std::nullopt;
  if (feed_.carries_state()) {
    const std::pair<Dataset, Dataset> parts = split_streams(data_);
    return parts.second.empty() ? std::nullopt : std::optional(parts);
  }
  Dataset mixed = data_.shuffled(0);
  if (!can_cut_) mixed = Dataset::concatenated({mixed});  // whole batches
  for (const double share : {0.75, 0.5}) {
    std::pair<Dataset, Dataset> parts = mixed.split(share);
    if (!parts.second.empty()) return parts;
  }
  if (!can_cut_) return std::nullopt;
  const auto part = [&](std::int64_t first, std::int64_t count) {
    return data_.map([cutter = *this, first, count](const Batch& only) { return cutter.cut(only, first, count); });
  };
  const std::int64_t held = batch_samples_ / 4;
  return std::pair(part(0, batch_samples_ - held), part(batch_samples_ - held, held));
}

}  // namespace torshq::detail
