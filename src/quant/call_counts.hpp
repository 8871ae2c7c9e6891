// Whether a forward() calls a layer the same number of times for any input. Only then does "its second call" name a use
// of the weight, and not a step of a loop.
#pragma once
#include <vector>

#include "quant/layer_index.hpp"

namespace torshq::detail {

class CallCounts {
 public:
  CallCounts(Module& model, LayerIndex& index) : model_(model), index_(index) {}

  void add(const Tensors& inputs, const LayerScope& finished);
  // The first call runs forward() at other sizes, on shapes alone.
  bool is_always(std::size_t layer, std::size_t calls);

 private:
  void note(const LayerScope& finished);
  bool try_sizes(const std::vector<ValueType>& types);

  Module& model_;
  LayerIndex& index_;
  std::vector<ValueType> example_;
  std::vector<std::size_t> counts_;  // by layer; 0 once two forwards have differed
  bool has_tried_ = false, has_counts_ = false;
};

}  // namespace torshq::detail
