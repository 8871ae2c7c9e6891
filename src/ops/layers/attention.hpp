// Attention.
#pragma once
#include <optional>

#include "tensor/tensor.hpp"

namespace torshq {

struct AttentionOptions {
  // Broadcasts to [..., queries, keys]. Boolean: true where a query may attend. Floating: added to the scores.
  Tensor mask = {};
  // Aligned to the last key: query i sees keys up to i + keys - queries, as a key-value cache needs. PyTorch aligns to
  // the first, which is the same when there are as many queries as keys. It combines with a mask.
  bool causal = false;
  float dropout = 0;                // applied whenever it is not 0
  std::optional<float> scale = {};  // the default is 1 / sqrt(width)
};

// query [..., queries, width], key [..., keys, width] and value [..., keys, out] give [..., queries, out]. Leading axes
// broadcast. With four axes or more, consecutive query heads may also share a head of the keys and values, and an f32
// query takes those in any float dtype.
// A query that may attend to nothing gives zeros. In f32 on the CPU, with no tape or dropout, it is one
// kernel that holds only a block of the scores, and whose sums may round differently outside an ExactScope.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});
// What it multiplies the values by: [..., queries, keys].
Tensor attention_weights(const Tensor& query, const Tensor& key, const AttentionOptions& options = {});

}  // namespace torshq
