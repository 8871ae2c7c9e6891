// One batch through a float model, kept so that it can be run again from any layer on.
#pragma once
#include <cstddef>
#include <memory>
#include <vector>

#include "formats/integer_layer.hpp"
#include "graph/capture.hpp"
#include "quant/layer_index.hpp"

namespace torshq::detail {

using FormPointer = std::shared_ptr<const IntegerForm>;  // null: the float layer

// A layer's op and operands, which outlive the call in which they were seen.
class LayerSample {
 public:
  LayerSample(const LayerIndex& index, std::size_t layer, std::shared_ptr<const Op> op, Tensors inputs);

  std::size_t layer() const { return layer_; }
  Tensor run(const FormPointer& form) const;
  // The first samples alone, where the input has samples: as many as give about this many results.
  LayerSample first_samples(std::int64_t results) const;

 private:
  const LayerGeometry* geometry_;
  std::size_t layer_;
  std::shared_ptr<const Op> op_;
  Tensors inputs_;
  LayerFlow flow_;
};

// The model's outputs, computed, with every call of this one layer replaced.
//
// Like a replay it launches layer by layer. One plan for the whole pass would serve one trial alone, and those of a
// deep model would overflow the cache; a layer's plan serves every trial that passes through it.
Tensors run_whole_with(Module& model, LayerIndex& index, std::size_t layer, const FormPointer& form,
                       const Tensors& inputs);

// Use it under an InferenceScope. It keeps only those float activations from which some layer's replay starts.
class BatchReplay {
 public:
  // Adds to `index` the layers that it meets.
  BatchReplay(Module& model, LayerIndex& index, const Tensors& inputs);

  Tensors outputs() const { return outputs_; }
  std::size_t calls_of(std::size_t layer) const { return layer < tails_.size() ? tails_[layer].layer_calls : 0; }
  LayerSample first_call(std::size_t layer) const;
  // The model's outputs with every call of this one layer replaced.
  Tensors outputs_with(std::size_t layer, const FormPointer& form) const;

 private:
  struct Tail {
    std::vector<std::size_t> nodes;  // the layer's, and all that depend on them
    std::size_t layer_calls = 0;
  };
  Tensors outputs_among(const std::vector<GraphValue>& values) const;
  void find_tails();
  std::vector<bool> tail_inputs() const;

  Module& model_;
  LayerIndex& index_;
  Tensors inputs_;
  Graph graph_;
  std::vector<std::size_t> layer_of_node_;
  std::vector<std::size_t> last_reader_;  // by slot: a node's number
  bool replayable_ = true;
  std::vector<Tail> tails_;
  std::vector<GraphValue> values_;
  Tensors outputs_;
};

}  // namespace torshq::detail
