// From a module to the graph that is shipped.
#pragma once
#include "graph/dynamic_axes.hpp"
#include "quant/model_state.hpp"
#include "runtime/graph_model.hpp"

namespace torshq::detail {

using OwnTensorTable = std::unordered_map<const Handle*, Tensor>;  // a QuantizedModel's stand-ins, by what they replace

// The pass that quantizes a graph: it takes the stand-ins for its state, and each node the layers that it may issue.
Graph with_layers(const GraphModel& floats, const OwnTensorTable& own, QuantizedLayers& layers, Device device);
// Makes shapes alone of the float weights that only integer layers read.
void drop_float_weights(Graph& graph, const QuantizedLayers& layers);

// Of `forward`, which runs `model` as in eval().
Graph captured_graph(CapturedFunction forward, Module& model, const std::vector<ValueType>& examples,
                     const CaptureRequest& request);
// The graph of any module, as in eval(). Errors come from fail_on_input().
Graph graph_of(Module& model, const Tensors& examples, const CaptureRequest& request);
// Gives a graph that has its ports already the names of the options.
void apply_options(Graph& graph, const SaveModelOptions& options);

}  // namespace torshq::detail
