// Multi-head attention and the transformer's encoder layer, with PyTorch's state keys.
#pragma once
#include <cstdint>
#include <functional>

#include "runtime/module.hpp"

namespace torshq::nn {

struct MultiheadAttentionOptions {
  float dropout = 0;
  bool bias = true;
  bool batch_first = false;
  bool causal = false;                          // aligned to the last key
  bool return_weights = false;                  // a second output, [batch, queries, keys]: the mean over the heads
  std::int64_t key_width = 0, value_width = 0;  // 0: the query's
};

// Takes {x} for self-attention, or {query, key, value, key_padding_mask, attention_mask}, where either mask may be
// undefined or left out. Sequences are [time, batch, width], or [time, width].
//
// The masks are [batch, keys], and [queries, keys] or [batch * heads, queries, keys]. As in PyTorch's module, true
// means "may not attend", and a float mask is added to the scores.
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionOptions& options = {});

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward; }
  void check_sequences(const Tensors& sequences) const;
  Tensors projected(const Tensors& sequences) const;
  Tensor split_heads(const Tensor& sequence) const;
  Tensor joint_mask(const Tensor& of_padding, const Tensor& of_pairs, const Tensor& query, const Tensor& key) const;

  std::int64_t width_, heads_;
  MultiheadAttentionOptions options_;
  Tensors weights_;  // one for all three projections, or one each when the widths differ
  Tensor bias_;
  Module* out_proj_ = nullptr;
};

struct TransformerLayerOptions {
  std::int64_t feedforward = 2048;
  float dropout = 0.1F;
  std::function<Tensor(const Tensor&)> activation = {};  // empty: ReLU
  float eps = 1e-5F;
  bool batch_first = false;
  bool norm_first = false;
  bool bias = true;
  bool causal = false;
};

// Takes {x, attention_mask, key_padding_mask}, where either mask may be undefined or left out.
class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(std::int64_t width, std::int64_t heads, const TransformerLayerOptions& options = {});

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward; }

  TransformerLayerOptions options_;
  Module &self_attn_, &linear1_, &linear2_, &norm1_, &norm2_;
};

}  // namespace torshq::nn
