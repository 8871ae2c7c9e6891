// Where a loaded model's parameters and layers are in its file, so that it can be written again as it came.
#pragma once
#include <cstddef>
#include <string>
#include <vector>

#include "onnx/onnx.hpp"
#include "onnx/proto/proto.hpp"

namespace torshq::detail::onnx {

struct Origin {
  static constexpr std::size_t kNone = ~std::size_t{0};

  // An initializer that became a parameter or a buffer.
  struct State {
    std::string initializer;
    Tensor tensor;            // the one that the module has registered
    bool transposed = false;  // the tensor is [out, in], and the initializer [in, out]
  };
  // A node that issues layers, as `module`: Conv, Gemm, MatMul, Gather, LSTM, GRU or RNN. A Gemm or a MatMul issues
  // linear() if it was recognised as such, and otherwise matmul().
  struct Site {
    const Module* module = nullptr;
    std::size_t node = 0;           // among model.graph.nodes
    std::size_t bias_node = kNone;  // the Add that has become a MatMul's bias
    std::size_t weight = 1;         // among the node's inputs; the first of a recurrent node's two
    bool viewed = false;            // its weight is a view of a parameter, taken at each run
  };

  // As parsed, with external data read in and without what nothing reads. All of `state` are initializers with no data.
  ModelProto model;
  std::vector<State> state;
  std::vector<Site> sites;  // of the main graph
};

const Origin& origin_of(const OnnxModel& model);

}  // namespace torshq::detail::onnx
