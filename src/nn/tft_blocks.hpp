// The building blocks of the Temporal Fusion Transformer.
#pragma once
#include <cstdint>
#include <vector>

#include "runtime/module.hpp"

namespace torshq::detail {

// The sizes of a block. With `variables` above 0 it is that many independent blocks, run as one on
// [variables, rows, width].
struct TftBlockSizes {
  std::int64_t in, hidden, out;
  float dropout;
  std::int64_t variables = 0;
};

// {x, skip} gives LayerNorm(skip + GLU(dropout(x))), where x has the hidden width.
class GatedSkip : public Module {
 public:
  explicit GatedSkip(const TftBlockSizes& sizes);

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  float dropout_;
  Module &gate_, &norm_;
};

// The gated residual network. Takes {x}, or {x, context} when it was made for one; the context broadcasts.
class GatedResidual : public Module {
 public:
  enum class Context { without, with };
  explicit GatedResidual(const TftBlockSizes& sizes, Context context = Context::without);

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  Module &first_, &second_, &gated_;
  Module *context_ = nullptr, *skip_ = nullptr;
};

// [rows, variables] gives [variables, rows, hidden]: a table for each categorical variable, and a line for each other.
class VariableEmbedding : public Module {
 public:
  VariableEmbedding(std::int64_t variables, const std::vector<std::int64_t>& classes, std::int64_t hidden);

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  std::vector<Module*> tables_;
  Tensor slope_, intercept_;
};

// {x [..., variables]} or {x, context} gives the selected mixture [..., hidden] and its weights [..., variables].
class VariableSelection : public Module {
 public:
  VariableSelection(std::int64_t variables, const std::vector<std::int64_t>& classes, std::int64_t hidden,
                    float dropout, GatedResidual::Context context);

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  std::int64_t variables_, hidden_;
  Module *embedding_ = nullptr, *weighting_ = nullptr, *per_variable_ = nullptr;
};

// Causal attention whose heads share their values, so that the mean of their weights says what was attended to.
// {queries, sequence} gives the result and that mean. The queries are the sequence's last steps.
class InterpretableAttention : public Module {
 public:
  InterpretableAttention(std::int64_t hidden, std::int64_t heads);

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  Shape head_shape_;
  Module &query_, &key_, &value_, &out_;
};

}  // namespace torshq::detail
