// The inputs and outputs of a model that is a graph.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.hpp"

namespace torshq {

// An input or an output, as the model's file declares it.
struct ModelPort {
  std::string name;
  DType dtype = DType::f32;
  bool has_shape = false;               // false when not even the rank is declared
  std::vector<std::int64_t> shape;      // -1 for a dynamic axis
  std::vector<std::string> axis_names;  // one for each axis; empty for a fixed or an unnamed one
};

struct SaveModelOptions {
  // Left empty, these are a loaded model's own, or else "input", "input_1"... and "output", "output_1"...
  std::vector<std::string> input_names = {}, output_names = {};
  // For an input's name, the axes that may vary and their names: {{"input", {{0, "batch"}}}}. Left empty, save_model()
  // lets every axis vary that can, and save_onnx() none.
  std::map<std::string, std::map<int, std::string>> dynamic_axes = {};
  // A forward() that reads a dynamic extent is checked at every size that the file will accept. For an axis's name, the
  // least and the greatest: {{"batch", {1, 64}}}. Left out, as many as a few seconds allow.
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> size_ranges = {};
  // An output, and the input of the next call that it is. Left empty, a loaded model's own.
  std::vector<std::pair<std::string, std::string>> state = {};
};

}  // namespace torshq
