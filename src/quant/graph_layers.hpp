// A loaded model's layers, told from its graph.
#pragma once
#include <vector>

#include "quant/quantized_model.hpp"
#include "runtime/graph_model.hpp"

namespace torshq {

// The float layers of every branch, in the graph's order. It needs no inputs, and so gives a weight whole if their
// shapes decide which part of it is a layer.
std::vector<QuantizedLayerInfo> float_layers(GraphModel& model);

}  // namespace torshq
