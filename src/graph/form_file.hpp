// A layer's integer form as named tensors. docs/formats.md has their names.
#pragma once
#include <limits>
#include <map>

#include "graph/graph.hpp"
#include "io/json.hpp"
#include "io/tensor_files.hpp"

namespace torshq::detail {

// Writes each form once, and each matrix of codes once.
class FormWriter {
 public:
  explicit FormWriter(TensorMap& tensors) : tensors_(tensors) {}

  // Under names that begin with `prefix`, unless it has been written. Gives the prefix that it has.
  const std::string& write(const std::string& prefix, const IntegerForm& form);
  const std::string& prefix_of_codes(const IntegerForm& form) const { return prefixes_.at(form.weights.get()); }

  void write_codes(const std::string& prefix, const PackedWeights& weights);  // with their scales, likewise

  // Leaves out an undefined tensor.
  void put(const std::string& name, const Tensor& tensor);
  void put_grid(const std::string& of, const Grid& grid, DType zero_type);

 private:
  TensorMap& tensors_;
  std::map<const void*, std::string> prefixes_;
};

// All of a form but its tensors.
struct FormOutline {
  static FormOutline of(const IntegerForm& form);
  void fields(Fields& show);

  LayerGeometry geometry;
  InputQuantization input;
  int bits = 0, group_size = 0;       // no bits: float weights
  Scheme stored = Scheme::float32();  // a format with signed scales, whose bits and groups those are
  Target target = Target::torshq;
  int rotation = 0;  // the channels that are turned together
};

// Reads and checks the tensors that a FormWriter wrote. Errors come from fail_on_input().
class FormReader {
 public:
  // `consumed` is called each time that a layer's codes have been packed, and their stored bytes are no longer needed.
  FormReader(const TensorMap& tensors, Device device, FunctionRef<void()> consumed)
      : tensors_(tensors), device_(device), consumed_(consumed) {}

  std::shared_ptr<const IntegerForm> read(const FormOutline& outline, const std::string& prefix,
                                          const std::string& prefix_of_codes);
  std::shared_ptr<const PackedWeights> read_codes(const FormOutline& outline, const std::string& prefix);
  // As f32 on the device, and a copy, so that it does not keep a mapped file in use. Undefined if there is none.
  Tensor optional(const std::string& name, const Shape& shape, float lo = -kLargest, float hi = kLargest,
                  DType dtype = DType::f32);
  Tensor required(const std::string& name, const Shape& shape, float lo = -kLargest, float hi = kLargest,
                  DType dtype = DType::f32);
  Grid grid(const std::string& of, const Shape& shape, const CodeRange& codes);
  bool has(const std::string& name) const { return tensors_.count(name) != 0; }

  std::vector<std::string> taken;  // the names that have been read

  static constexpr float kLargest = std::numeric_limits<float>::max();

 private:
  const Tensor& take(const std::string& name, const Shape& shape, DType dtype);
  WeightCodes read_stored_codes(const Scheme& scheme, const Shape& shape, const std::string& prefix);

  const TensorMap& tensors_;
  Device device_;
  FunctionRef<void()> consumed_;
  std::map<std::string, std::shared_ptr<const PackedWeights>> codes_;
};

// The bytes that a FormWriter gives the form, with its codes unless they are among those `counted`, which they join.
std::size_t stored_form_bytes(const IntegerForm& form, std::vector<const PackedWeights*>& counted);
// Of all the graph's quantized layers, with those of their biases that are no module's state.
std::size_t integer_layer_bytes(const Graph& graph);

}  // namespace torshq::detail
