// Which outputs of a graph are its next call's inputs. Its metadata says so, in a model file and in ONNX alike.
#pragma once
#include "graph/graph.hpp"

namespace torshq::detail {

using NamedLinks = std::vector<std::pair<std::string, std::string>>;   // an output, and an input
using PlacedLinks = std::vector<std::pair<std::size_t, std::size_t>>;  // their positions

// These throw for a name that the graph lacks.
PlacedLinks place_state_links(const Graph& graph, const NamedLinks& links);
PlacedLinks state_links_of(const Graph& graph);
void set_state_links(Graph& graph, const PlacedLinks& links);

}  // namespace torshq::detail
