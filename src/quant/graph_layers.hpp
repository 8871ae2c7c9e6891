// A loaded model's layers, told from its graph.
#pragma once
#include <vector>

#include "quant/quantized_model.hpp"
#include "runtime/graph_model.hpp"

namespace torshq {

// The float layers of every branch, in the graph's order. It needs no inputs, and so gives a weight whole if their
// shapes decide which part of it is a layer.
std::vector<QuantizedLayerInfo> graph_layers(GraphModel& model);

namespace detail {
class LayerIndex;
// After the model has run on all the data: adds the layers of the branches that none of it took, if it is a graph.
void add_untaken_layers(LayerIndex& index, Module& model);
}  // namespace detail

}  // namespace torshq
