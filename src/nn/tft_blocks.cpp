#include "nn/tft_blocks.hpp"

#include "nn/layer_support.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/view_ops.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {
namespace {

// A linear layer for each variable, as one batched product: weight [variables, in, out].
class PerVariableLinear : public bases::WeightedLayer {
 public:
  PerVariableLinear(std::int64_t variables, std::int64_t in, std::int64_t out) {
    const Tensor initial = uniform_for_fan_in(in, {variables, in, out});
    add_weights(initial, uniform_for_fan_in(in, {variables, 1, out}));
  }

 protected:
  Tensor forward(const Tensor& x) override { return matmul(x, weight()) + bias(); }
};

class PerVariableLayerNorm : public bases::WeightedLayer {
 public:
  PerVariableLayerNorm(std::int64_t variables, std::int64_t width) {
    add_weights(ones({variables, 1, width}), zeros({variables, 1, width}));
  }

 protected:
  Tensor forward(const Tensor& x) override { return layer_norm(x, {weight().size(-1)}) * weight() + bias(); }
};

std::shared_ptr<Module> tft_linear(const TftBlockSizes& sizes, std::int64_t in, std::int64_t out) {
  if (sizes.variables == 0) return std::make_shared<nn::Linear>(in, out);
  return std::make_shared<PerVariableLinear>(sizes.variables, in, out);
}

std::shared_ptr<Module> tft_layer_norm(const TftBlockSizes& sizes) {
  if (sizes.variables == 0) return std::make_shared<nn::LayerNorm>(sizes.out);
  return std::make_shared<PerVariableLayerNorm>(sizes.variables, sizes.out);
}

}  // namespace

GatedSkip::GatedSkip(const TftBlockSizes& sizes)
    : dropout_(sizes.dropout),
      gate_(adopt("gate", tft_linear(sizes, sizes.hidden, 2 * sizes.out))),
      norm_(adopt("norm", tft_layer_norm(sizes))) {}

Tensors GatedSkip::forward_many(const Tensors& inputs) {
  return {norm_(inputs.at(1) + glu(gate_(dropout(inputs[0], dropout_, is_training()))))};
}

GatedResidual::GatedResidual(const TftBlockSizes& sizes, Context context)
    : first_(adopt("fc1", tft_linear(sizes, sizes.in, sizes.hidden))),
      second_(adopt("fc2", tft_linear(sizes, sizes.hidden, sizes.hidden))),
      gated_(add<GatedSkip>("out", sizes)) {
  if (context == Context::with) context_ = &add<nn::Linear>("context", sizes.hidden, sizes.hidden, false);
  if (sizes.in != sizes.out) skip_ = &adopt("skip", tft_linear(sizes, sizes.in, sizes.out));
}

Tensors GatedResidual::forward_many(const Tensors& inputs) {
  const Tensor& x = inputs.at(0);
  Tensor inner = first_(x);
  if (context_ != nullptr) inner = inner + (*context_)(inputs.at(1));
  return {gated_({second_(elu(inner)), skip_ != nullptr ? (*skip_)(x) : x})};
}

VariableEmbedding::VariableEmbedding(std::int64_t variables, const std::vector<std::int64_t>& classes,
                                     std::int64_t hidden) {
  for (const std::int64_t count : classes) tables_.push_back(&add<nn::Embedding>(text(tables_.size()), count, hidden));
  const std::int64_t real = variables - static_cast<std::int64_t>(classes.size());
  if (real == 0) return;
  slope_ = add_parameter("slope", uniform_for_fan_in(1, {real, 1, hidden}));
  intercept_ = add_parameter("intercept", uniform_for_fan_in(1, {real, 1, hidden}));
}

Tensor VariableEmbedding::forward(const Tensor& x) {
  const Tensor by_variable = transpose(x, 0, 1);
  Tensors parts;
  std::int64_t variable = 0;
  for (Module* table : tables_) parts.push_back((*table)(narrow(by_variable, 0, variable++, 1).to(DType::i64)));
  if (slope_.defined()) parts.push_back(unsqueeze(slice(by_variable, 0, variable), -1) * slope_ + intercept_);
  return parts.size() == 1 ? parts[0] : concat(parts, 0);
}

VariableSelection::VariableSelection(std::int64_t variables, const std::vector<std::int64_t>& classes,
                                     std::int64_t hidden, float dropout, GatedResidual::Context context)
    : variables_(variables), hidden_(hidden) {
  if (variables == 0) return;
  embedding_ = &add<VariableEmbedding>("embedding", variables, classes, hidden);
  weighting_ = &add<GatedResidual>("weighting", TftBlockSizes{variables * hidden, hidden, variables, dropout}, context);
  per_variable_ = &add<GatedResidual>("variables", TftBlockSizes{hidden, hidden, hidden, dropout, variables});
}

Tensors VariableSelection::forward_many(const Tensors& inputs) {
  const Tensor& x = inputs.at(0);
  const int leading = x.rank() - 1;
  if (variables_ == 0)
    return {full(joined(carried_extents("shape", x, 0, leading), {hidden_}), 0, x.dtype(), x.device()), x};
  const Tensor embedded = (*embedding_)(flatten(x, 0, -2));
  Tensors for_weighting = inputs;
  for_weighting[0] = unflatten_like(flatten(transpose(embedded, 0, 1), 1), x, leading);
  const Tensor weights = softmax((*weighting_)(for_weighting));
  const Tensor mixture = sum((*per_variable_)(embedded)*unsqueeze(transpose(flatten(weights, 0, -2), 0, 1), -1), 0);
  return {unflatten_like(mixture, x, leading), weights};
}

InterpretableAttention::InterpretableAttention(std::int64_t hidden, std::int64_t heads)
    : head_shape_{heads, hidden / heads},
      query_(add<nn::Linear>("query", hidden, hidden, false)),
      key_(add<nn::Linear>("key", hidden, hidden, false)),
      value_(add<nn::Linear>("value", hidden, hidden / heads, false)),
      out_(add<nn::Linear>("out", hidden / heads, hidden, false)) {}

Tensors InterpretableAttention::forward_many(const Tensors& inputs) {
  const Tensor& sequence = inputs.at(1);
  const Tensor queries = transpose(unflatten(query_(inputs[0]), -1, head_shape_), 1, 2);
  const Tensor keys = transpose(unflatten(key_(sequence), -1, head_shape_), 1, 2);
  AttentionOptions how;
  how.causal = true;
  const Tensor weights = mean(attention_weights(queries, keys, how), 1);
  return {out_(matmul(weights, value_(sequence))), weights};
}

}  // namespace torshq::detail
