// Building a GraphModel.
#pragma once
#include "base/bytes.hpp"
#include "graph/graph.hpp"
#include "runtime/graph_model.hpp"

namespace torshq::detail {

struct GraphAccess {
  // Gives an empty model the graph, with a child for each path that its state or its nodes name.
  static void install(GraphModel& model, Graph graph);
  static std::shared_ptr<GraphModel> loaded(const Bytes& bytes, const std::string& name);
};

}  // namespace torshq::detail
