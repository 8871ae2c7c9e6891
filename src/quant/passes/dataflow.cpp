#include "quant/passes/dataflow.hpp"

#include <algorithm>

#include "graph/capture.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {

Dataflow::Dataflow(Module& model, const Tensors& inputs, LayerIndex& index)
    : graph(capture([&](const Tensors& given) { return model.call(given); }, inputs)),
      layer_of(index.discover(graph)),
      readers(graph.constants.size()),
      types_(graph.types_for(inputs)) {
  for (std::size_t call = 0; call < graph.nodes.size(); ++call) {
    for (const Slot input : graph.nodes[call].inputs) readers[input].push_back(call);
  }
  for (const Slot output : graph.output_slots) readers[output].push_back(kNoReader);
}

Tensor Dataflow::sole_state(std::size_t call, std::size_t position) const {
  const Slot input = graph.nodes[call].input(position);
  if (input == kNoSlot || sole_reader(input) != call) return {};
  const Tensor& constant = graph.constants[input].tensor;
  if (constant.defined()) return handle_of(constant).role != Role::result ? constant : Tensor();
  for (std::size_t earlier = 0; earlier < call; ++earlier) {
    const Node& view = graph.nodes[earlier];
    if (is_reshape(*view.op) && view.outputs[0] == input && position == 1) return sole_state(earlier, 0);
  }
  return {};
}

Tensor Dataflow::sole_parameter(std::size_t call, std::size_t position) const {
  const Tensor state = sole_state(call, position);
  return state.defined() && state.is_parameter() ? state : Tensor();
}

bool is_named(const Op& op, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), op.name()) != names.end();
}

void assign_rescaled(Tensor state, const Tensor& value) {
  state.assign(lasting(contiguous(reshape(value, state.shape())).to(state.dtype())));
}

}  // namespace torshq::detail
