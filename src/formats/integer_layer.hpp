// A layer in the form that is shipped, and the op that runs it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "formats/geometry.hpp"
#include "formats/quantize_ops.hpp"
#include "formats/target.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {

// A matrix of signed codes, whose values are (code - zero) * scale. At one bit the codes are -1 and 1.
struct WeightCodes {
  int bits = 8;
  int group_size = 0;  // 0: no groups
  Tensor codes;        // i8 [rows, depth]
  Tensor scales;       // f32 [1, 1] for the whole matrix, [rows, 1], or [rows, groups]
  Tensor zeros;        // f32 whole numbers in [-128, 127], shaped as the scales. Undefined for 0, and with groups
  // Unless it is float32, the format with signed scales that these were widened from (stored_codes.hpp).
  Scheme stored = Scheme::float32();
  Tensor multiples = {}, offsets = {};  // of nested groups: i8 [rows, groups], on the CPU
};

CodeMatrix code_matrix_of(const LayerGeometry& geometry, const WeightCodes& codes);
Value spread_f32(const Tensor& tensor, const Shape& shape);  // broadcast, and dense

// Weights as their device's kernels read them. They never change.
class PackedWeights {
 public:
  // On the codes' device. Throws for shapes that do not fit the geometry.
  PackedWeights(const LayerGeometry& geometry, const WeightCodes& codes);

  WeightCodes unpacked() const;  // as they were given
  Tensor values() const;         // f32 [rows, depth]
  std::shared_ptr<const PackedWeights> to(Device device) const;

  const CodeMatrix& matrix() const { return matrix_; }
  const Value& packed() const { return packed_; }
  Scheme scheme() const;  // the plainest that holds these codes
  Scheme stored_scheme() const { return stored_.is_float() ? scheme() : stored_; }  // in a file
  bool has_zeros() const { return has_zeros_; }
  // Of a transposed convolution with this stride, where there are any: the same codes as a plain convolution's, with a
  // row for each place in a stride. That gives the same sums, without the products of inserted zeros.
  const PackedWeights* phases(const Window& window) const;

 private:
  PackedWeights(const CodeMatrix& matrix, const WeightCodes& codes);

  CodeMatrix matrix_;
  Value packed_;
  bool one_scale_, has_zeros_;
  Scheme stored_;
  Tensor multiples_, offsets_;
  std::shared_ptr<const PackedWeights> phases_;
  Window phased_window_;
};

struct InputQuantization {
  // `dynamic` measures a range for each sample, and `whole` one for all of the input, as ONNX's dynamic form does.
  // `groups` measures one for each run of a row that meets a group of weights, which then multiply floats.
  enum class Mode : std::uint8_t { none, fixed, dynamic, whole, groups };
  Mode mode = Mode::none;
  CodeRange codes;  // within u8
  Grid grid = {};   // fixed: one element each
  int group_size = 0;

  Scheme scheme() const;
};

// A larger bias would leave an int32 no room for the products, so it stays a float.
inline constexpr float kMostBiasUnits = 0x1p30F;

// To run given codes: fill in the geometry, the input and the weights, and call run_layer().
struct IntegerForm {
  LayerGeometry geometry;
  InputQuantization input;
  std::shared_ptr<const PackedWeights> weights;  // null: the float weight, with a rounded input
  Tensor input_factors = {};  // optional, [input_channels]: x, or an embedding's result, is times these
  Tensor bias_offset = {};    // optional, [rows]: added to the bias
  Tensor column_means = {};   // optional, [depth], beside input factors: each row of weights lacks these
  // The same with another input range, for each use of a shared weight that has its own. A graph's nodes hold these.
  std::map<std::string, std::shared_ptr<const IntegerForm>> uses = {};
  Target target = Target::torshq;
  Grid result = {};       // optional, one element each: the result is rounded to these affine bytes
  Tensor bias_unit = {};  // [rows] or [1], from set_target(): the bias is rounded to a multiple of it
  Tensor rotation = {};   // optional, from hadamard_rotation(): it turns x after the factors

  void set_target(Target runtime);  // once the weights and the input are in place
  // Whether the input is rounded, as it comes, to affine bytes on a fixed grid.
  bool reads_bytes() const;
  bool is_on(Device device) const;
  std::shared_ptr<const IntegerForm> to(Device device) const;
  // With weights that are there already.
  std::shared_ptr<const IntegerForm> to(Device device, std::shared_ptr<const PackedWeights> moved) const;
};

// What runs for a layer with integer weights. It quantizes x as layer->input says,
// and has the result of the op that it replaces.
//
// Inputs: x, or an embedding's indices; an optional f32 bias [rows], which a matmul may have too. The input factors and
// the bias offset are already in them, by ordinary ops. A layer with float weights appears as a FakeQuantizeOp or a
// DynamicFakeQuantizeOp before its own op.
struct IntegerLayerOp final : OpOf<IntegerLayerOp> {
  std::shared_ptr<const IntegerForm> layer;

  const char* name() const override;
  Form form() const override { return Form::composite; }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

// `weight` is the op's own: only a form without integer weights needs it, and an embedding takes its dtype from it.
Tensor run_layer(const std::shared_ptr<const IntegerForm>& layer, const Tensor& x, const Tensor& bias = {},
                 const Tensor& weight = {});
// In place of the layer's float op, given that op's inputs.
Tensor run_layer(const std::shared_ptr<const IntegerForm>& layer, const Op& op, Span<Tensor> inputs);

// The steps of run_layer() that training shares. The factors, the means, the bias and the offset may be undefined.
Tensor with_input_factors(const LayerGeometry& geometry, const Tensor& x, const Tensor& factors,
                          const Tensor& column_means, FunctionRef<Tensor(const Tensor&)> layer);
Tensor bias_plus_offset(const Tensor& bias, const Tensor& offset);
Tensor rounded_input(const LayerGeometry& geometry, const InputQuantization& input, const Tensor& x);

}  // namespace torshq::detail
