// Gives one model a dataset's batches in order, with any recurrent state carried from its outputs.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/graph_model.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

// The loaded model that this one is or wraps, or null. It is defined in quant/, which knows the wrapper.
const GraphModel* graph_model_behind(const Module& model);

// Two models that are compared need a feed each, as each goes on from its own state.
class Feed {
 public:
  Feed(const Module& model, const Dataset& data);

  Batch batch(std::size_t index) const;  // on the model's device; its state inputs are from the last carry()
  // The same for a batch that another feed has loaded, which spares loading it twice.
  Batch batch(std::size_t index, const Batch& loaded) const;
  void carry(const Tensors& outputs);  // after each call; does nothing for data without state
  Tensors carried() const;             // as carry() takes it
  bool carries_state() const { return !links_.empty(); }
  bool is_state_input(std::size_t input) const;
  bool is_state_output(std::size_t output) const;

  Tensor real_positions(const Batch& batch) const;  // boolean [samples, positions]; undefined without a mask
  std::int64_t samples(const Batch& batch) const;   // along the sample axis, wherever that is; 1 without one
  std::optional<int> input_sample_axis(const Batch& batch, std::size_t input) const;
  // By the axis names of a loaded model, or else by the extents. Empty if no axis is as long as the batch.
  std::optional<int> output_sample_axis(const Batch& batch, std::size_t output, const Tensor& value) const;

 private:
  struct Link {
    std::size_t output, input;
    Tensor value;
  };
  std::optional<std::size_t> leading_input(const Batch& batch) const;
  Tensor zero_state(const Batch& batch, const ModelPort& port) const;

  Dataset data_;
  Device device_;
  const GraphModel* loaded_;
  std::vector<std::optional<int>> sample_axes_;  // empty: the first of each
  std::optional<std::size_t> mask_;
  std::vector<Link> links_;
};

}  // namespace torshq::detail
