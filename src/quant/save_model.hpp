// One file that holds all of a model.
#pragma once
#include <string>

#include "graph/port.hpp"
#include "runtime/module.hpp"

namespace torshq {

// Any module, float or quantized, as in eval(), for load_model(). Only the examples' shapes and dtypes count, and a
// model that came from a file needs none. The file is written whole or not at all.
void save_model(const std::string& path, Module& model, const Tensors& example_inputs,
                const SaveModelOptions& options = {});

}  // namespace torshq
