// Models in and out of the ONNX format.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/graph_model.hpp"

namespace torshq {
namespace detail::onnx {
class Importer;
}  // namespace detail::onnx

using OnnxValueInfo = ModelPort;
using SaveOnnxOptions = SaveModelOptions;

// An ONNX graph, run with the library's own ops.
class OnnxModel final : public GraphModel {
 public:
  int opset() const;  // the file's, or a later one if nodes had to be rewritten

 private:
  friend class detail::onnx::Importer;
  OnnxModel() = default;
};

// Opsets 7 and later. External data must lie inside the model's folder. If the model cannot be run, one Error lists
// every unsupported op and attribute, each with a node's name.
std::shared_ptr<OnnxModel> load_onnx(const std::string& path);
// The bytes are copied. Such a model cannot have external data.
std::shared_ptr<OnnxModel> load_onnx(const void* bytes, std::size_t size);

// A quantized model is written in QDQ form.
void save_onnx(const std::string& path, Module& model, const Tensors& example_inputs,
               const SaveOnnxOptions& options = {});

}  // namespace torshq
