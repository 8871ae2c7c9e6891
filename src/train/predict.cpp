// Going through a whole dataset for its outputs, or its size.
#include <algorithm>

#include "base/bytes.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "tensor/no_grad.hpp"
#include "train/feed.hpp"
#include "train/model_data.hpp"
#include "train/port_roles.hpp"

namespace torshq {
namespace detail {
namespace {

// One output of every call.
class OutputPieces {
 public:
  OutputPieces(const Module& model, std::size_t output) : output_(output), loaded_(graph_model_behind(model)) {
    if (loaded_ != nullptr) port_ = loaded_->outputs()[output];
  }

  void add(const Feed& feed, const Batch& batch, const Tensor& value) {
    bool has_samples = false;
    for (std::size_t input = 0; input < batch.inputs.size(); ++input)
      has_samples = has_samples || feed.input_sample_axis(batch, input);
    if (feed.is_state_output(output_)) pieces_.clear();
    const bool is_stacked = feed.carries_state() ? !feed.is_state_output(output_) : !has_samples;
    pieces_.push_back((is_stacked ? unsqueeze(value, 0) : value).to(Device::cpu()));
    if (is_stacked || feed.carries_state()) return;
    const std::optional<int> axis = feed.output_sample_axis(batch, output_, value);
    if (pieces_.size() == 1) axis_ = axis.value_or(0);
    if (axis != axis_ || has_other_name(feed, batch))
      refuse(text(value.shape(), " for ", feed.samples(batch), " samples"));
  }

  Tensor joined() const {
    const auto beside_axis = [&](Shape shape) {
      if (axis_ < shape.rank()) shape[axis_] = 0;
      return shape;
    };
    for (const Tensor& piece : pieces_) {
      if (beside_axis(piece.shape()) != beside_axis(pieces_[0].shape()))
        refuse(text(pieces_[0].shape(), " in one batch and ", piece.shape(), " in another"));
    }
    return pieces_.size() == 1 ? pieces_[0] : concat(pieces_, axis_);
  }

 private:
  // A later axis that the model names as something else is only as long as the batch by chance.
  bool has_other_name(const Feed& feed, const Batch& batch) const {
    if (axis_ == 0 || axis_ == feed.input_sample_axis(batch, 0) || !port_.has_shape) return false;
    const std::string& name = port_.axis_names.at(static_cast<std::size_t>(axis_));
    const auto has_it = [&](const ModelPort& input) {
      return std::count(input.axis_names.begin(), input.axis_names.end(), name) > 0;
    };
    return !names_samples(name) && !is_anonymous(name) &&
           std::none_of(loaded_->inputs().begin(), loaded_->inputs().end(), has_it);
  }

  [[noreturn]] void refuse(const std::string& what) const {
    fail("the output ", port_.name.empty() ? text(output_) : excerpt(port_.name), " is ", what,
         ", so batches of it cannot be joined; run one batch");
  }

  std::size_t output_;
  const GraphModel* loaded_;
  ModelPort port_;
  Tensors pieces_;
  int axis_ = 0;
};

}  // namespace
}  // namespace detail

std::int64_t count_samples(const Module& model, const Dataset& data) {
  const detail::Feed feed(model, data);
  std::int64_t samples = 0;
  for (const Batch& batch : data) samples += feed.samples(batch);
  return samples;
}

Tensors predict(Module& model, const Dataset& data) {
  if (data.empty()) detail::fail("predict: the dataset has no batches");
  const NoGradScope unrecorded;
  const detail::TrainingOverride evaluating(false);
  const ModeScope fused(Mode::deferred);
  detail::Feed feed(model, data);
  std::vector<detail::OutputPieces> pieces;
  const bool joins = data.size() > 1 || feed.carries_state();
  Tensors outputs;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = feed.batch(index);
    outputs = model.call(batch.inputs);
    feed.carry(outputs);
    drain();
    for (std::size_t output = 0; output < outputs.size() && joins; ++output) {
      if (output == pieces.size()) pieces.emplace_back(model, output);
      pieces[output].add(feed, batch, outputs[output]);
    }
  }
  for (std::size_t output = 0; output < outputs.size(); ++output)
    outputs[output] = (joins ? pieces[output].joined() : outputs[output]).to(Device::cpu());
  drain();
  return outputs;
}

}  // namespace torshq
