// Which op reads which value, in one forward.
#pragma once
#include <initializer_list>
#include <string_view>

#include "quant/layer_index.hpp"

namespace torshq::detail {

class Dataflow {
 public:
  static constexpr std::size_t kNoReader = ~std::size_t{0};

  // Adds to `index` the layers that it meets. Use it under an AsideScope, as in eval().
  Dataflow(Module& model, const Tensors& inputs, LayerIndex& index);

  const Shape& shape_of(Slot value) const { return types_[value].shape; }
  std::size_t sole_reader(Slot value) const { return readers[value].size() == 1 ? readers[value][0] : kNoReader; }
  // The parameter or the buffer at this input, or behind a reshape of a weight, if nothing else reads it.
  Tensor sole_state(std::size_t call, std::size_t position) const;
  Tensor sole_parameter(std::size_t call, std::size_t position) const;

  const Graph graph;
  const std::vector<std::size_t> layer_of;        // each call, or LayerIndex::kNone
  std::vector<std::vector<std::size_t>> readers;  // of each value; an output has kNoReader too

 private:
  std::vector<ValueType> types_;
};

bool is_named(const Op& op, std::initializer_list<std::string_view> names);
inline bool is_reshape(const Op& op) { return is_named(op, {"reshape", "flatten", "squeeze", "unsqueeze"}); }
// In the tensor's own shape and dtype.
void assign_rescaled(Tensor state, const Tensor& value);

}  // namespace torshq::detail
