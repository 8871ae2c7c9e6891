// Models in and out of the ONNX format.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/module.hpp"

namespace torshq {
namespace detail::onnx {
class Importer;
struct Program;
}  // namespace detail::onnx

// An input or an output of a model, as its file declares it.
struct OnnxValueInfo {
  std::string name;
  DType dtype = DType::f32;
  bool has_shape = false;               // false when not even the rank is declared
  std::vector<std::int64_t> shape;      // -1 for a dynamic axis
  std::vector<std::string> axis_names;  // one for each axis; empty for a fixed or an unnamed one
};

// An ONNX graph, run with the library's own ops. It starts in eval().
class OnnxModel final : public Module {
 public:
  ~OnnxModel() override;

  // In the order of call()'s arguments and results.
  const std::vector<OnnxValueInfo>& inputs() const;
  const std::vector<OnnxValueInfo>& outputs() const;
  std::vector<std::string> input_names() const;
  std::vector<std::string> output_names() const;
  int opset() const;
  // Every output, by name. An input that is missing, or that the model does not have, throws.
  TensorMap run(const TensorMap& named_inputs);

  Device device() const override;

 private:
  friend class detail::onnx::Importer;
  friend struct detail::onnx::Program;
  OnnxModel();
  Tensors forward_many(const Tensors& inputs) override;
  void after_move(Device device) override;
  const void* class_tag() const final { return &detail::module_class_tag<OnnxModel>; }

  std::unique_ptr<detail::onnx::Program> program_;
};

// Opsets 11 and later. External data must lie inside the model's folder. If the model cannot be run, one Error lists
// every unsupported op and attribute, each with a node's name.
std::shared_ptr<OnnxModel> load_onnx(const std::string& path);
// The bytes are copied. Such a model cannot have external data.
std::shared_ptr<OnnxModel> load_onnx(const void* bytes, std::size_t size);

struct SaveOnnxOptions {
  // Left empty, these are a loaded model's own, or else "input", "input_1"... and "output", "output_1"...
  std::vector<std::string> input_names = {}, output_names = {};
  // For an input's name, the axes that may vary and their names: {{"input", {{0, "batch"}}}}.
  std::map<std::string, std::map<int, std::string>> dynamic_axes = {};
};

// A quantized model is written in QDQ form.
void save_onnx(const std::string& path, Module& model, const Tensors& example_inputs,
               const SaveOnnxOptions& options = {});

}  // namespace torshq
