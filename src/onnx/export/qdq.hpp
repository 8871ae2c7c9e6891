// Quantized weights and inputs as QuantizeLinear and DequantizeLinear nodes.
#pragma once
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/integer_layer.hpp"
#include "graph/graph.hpp"
#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx::exporting {

// Causes, each with the names that it applies to, for one message.
class Findings {
 public:
  void add(const std::string& cause, const std::string& name);
  bool empty() const { return entries_.empty(); }
  std::vector<std::string> lines() const;
  void throw_if_any() const;

 private:
  std::map<std::string, std::vector<std::string>> entries_;
};

// `layer` names the nodes, the initializers and the warnings. All floats are f32.
class QdqWriter {
 public:
  // `constant_behind` gives a wire's values, if it is a constant.
  QdqWriter(Writer& writer, Findings& widened, std::function<Tensor(const Wire&)> constant_behind)
      : out_(writer), widened_(widened), constant_behind_(std::move(constant_behind)) {}

  // [rows, depth], or [depth, rows].
  Wire matrix(const std::string& layer, const IntegerForm& form, bool transposed);
  Wire recurrent_matrix(const std::string& layer, const IntegerForm& form);  // [rows, depth], for ONNX's own ops
  // As the layer's op takes it, but that a convolution's may lack the height.
  Wire weight(const std::string& layer, const IntegerForm& form, bool one_dimensional = false);
  Wire rows(const std::string& layer, const IntegerForm& form, const Wire& indices);

  // x as it comes back from its codes. `axes` share a dynamic range.
  Wire rounded(const std::string& layer, const Wire& x, const InputQuantization& input, Span<std::int64_t> axes);

  // What stands around a layer's product. Its input, times its factors, rotated and rounded.
  Wire layer_input(const LayerUse& use, const Wire& x, int rank, bool one_dimensional = false);
  Wire times_factors(const LayerUse& use, const Wire& x, const Shape& spread);
  // The bias, which may be absent, plus the layer's offset in this shape. An operand is one of a Conv or a Gemm.
  Wire corrected_bias(const LayerUse& use, const Wire& bias, const Shape& spread, Element type, bool is_operand = true);
  Wire to_bytes_and_back(const Wire& x, const Grid& grid);
  // The product y of x, with what the weights' column means add to it.
  Wire plus_means(const LayerUse& use, const Wire& x, const Wire& y);
  Wire embedded(const LayerUse& use, const Wire& indices);
  // A linear layer, quantized unless `use` is null. The float weight is [out, in], or with `transposed` [in, out].
  Wire linear(const LayerUse* use, const Wire& x, bool is_matrix, const Wire& weight, bool transposed,
              const Wire& bias);
  // A matmul layer, whose input has this rank.
  Wire product(const LayerUse& use, const Wire& x, int rank, const Wire& float_weight);

  Wire code_constant(const std::string& name, const Tensor& codes, Element type);
  // In ordinary ops, for scales that broadcast in any way.
  Wire codes(const Wire& x, const Wire& scale, const Wire& zero, const CodeRange& range);
  Wire rounded(const Wire& x, const Wire& scale, const Wire& zero, const CodeRange& range);

  bool has_runtime_ops = false;
  bool keeps_opset = false;               // at the price of 4-bit integers
  std::set<std::string> integer_weights;  // the values that ONNX Runtime should fuse into integer kernels

 private:
  struct Stored {
    Wire codes, scales, zeros;
    std::vector<Setting> attributes;
    bool transposed = false;
    Shape spread;  // in which scales without groups broadcast over the codes
  };
  const Stored& stored(const std::string& layer, const IntegerForm& form, bool transposed,
                       const LayerGeometry* convolution = nullptr, bool one_dimensional = false);
  // Anew in each branch, whose nodes the others cannot see.
  Wire values(const Stored& entry, const IntegerForm& form, bool is_recurrent = false);
  Wire rotated(const LayerUse& use, const Wire& x, bool one_dimensional);
  void warn_without_target(const LayerUse& use);
  Wire transposed_filters(const std::string& layer, const IntegerForm& form, bool one_dimensional);
  Wire dynamically_rounded(const Wire& x, const CodeRange& range, Span<std::int64_t> axes);

  // ONNX Runtime's own forms. The first two are absent where a layer has none.
  Wire runtime_product(const LayerUse& use, const Wire& x);
  Wire rows_of_blocks(const std::string& layer, const PackedWeights& weights, const Wire& indices);
  Wire integer_bias(const LayerUse& use, const Wire& bias, bool is_operand);
  Wire runtime_op(const char* op, Span<Wire> inputs, std::vector<AttributeProto> attributes);
  std::pair<Wire, Wire> blocks(const std::string& layer, const PackedWeights& weights, const Integers& dims);

  Writer& out_;
  Findings& widened_;
  std::function<Tensor(const Wire&)> constant_behind_;
  std::map<std::pair<const PackedWeights*, std::size_t>, std::pair<Wire, Wire>> blocks_;  // codes and scales
  std::map<std::pair<const PackedWeights*, std::size_t>, Stored> stored_;  // by the rank of the codes too
};

// The axes of a mask, counted from the end.
std::vector<std::int64_t> axes_in(AxisMask mask, int rank);

}  // namespace torshq::detail::onnx::exporting
