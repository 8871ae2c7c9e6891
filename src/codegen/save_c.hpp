// A model as C99 source, with no heap and no library.
#pragma once
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "runtime/runner.hpp"

namespace torshq {

struct SaveCOptions {
  // The code keeps this state, which starts as the examples' values. Default: what a loaded model declares.
  std::optional<std::vector<StateLink>> state = {};
  // The inputs at these positions keep the examples' values, so the model may branch on them. The code lacks them.
  std::vector<std::size_t> fixed_inputs = {};
};

struct CFootprint {
  std::size_t weight_bytes = 0;     // read-only, beside the code
  std::size_t workspace_bytes = 0;  // all the RAM that it needs, beside the caller's buffers and a little stack
};

// Writes `path`, such as net.c, and net.h beside it: the model in eval(), at the shapes of the examples. The code gives
// the bits that the library does within an ExactScope. Throws, with their names, for ops that it cannot write.
CFootprint save_c(const std::string& path, Module& model, const Tensors& example_inputs,
                  const SaveCOptions& options = {});

}  // namespace torshq
