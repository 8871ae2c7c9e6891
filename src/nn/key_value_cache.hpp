// What a decoder remembers of the tokens that it has seen.
#pragma once
#include <cstdint>

#include "ops/layers/attention.hpp"

namespace torshq {

// The keys and values of every layer. It is no more than its tensors(), so it passes through Module::call(). It grows
// in steps: memory and time follow the length, and one plan serves all tokens between two steps.
class KeyValueCache {
 public:
  // With no room yet. `token` is [batch, heads, width], of one token's keys and of its values. The dtype is f32, f16,
  // bf16, or i8 with a scale for each head of each token.
  KeyValueCache(std::int64_t layers, const Shape& token, DType dtype = DType::f32, Device device = Device::cpu());
  explicit KeyValueCache(Tensors tensors);  // what tensors() gave

  const Tensors& tensors() const { return tensors_; }
  std::int64_t layers() const;
  std::int64_t capacity() const { return tensors_[0].size(2); }
  // Makes room for this many tokens in all, and for a few more.
  void reserve(std::int64_t length);

  // Stores key and value [batch, heads, time, width] at `positions` [time], which are consecutive. Each query then
  // attends to the keys up to its own position, as they were stored, and within options.mask [..., time, capacity].
  // In deferred mode the cache is written in place, if nothing else holds its tensors when the work is launched.
  Tensor attend(std::int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value,
                const Tensor& positions, AttentionOptions options = {});

 private:
  std::size_t per_layer() const { return tensors_[0].dtype() == DType::i8 ? 4 : 2; }
  Tensor store(std::size_t place, const Tensor& fresh, const Tensor& offset);

  Tensors tensors_;  // for each layer: keys, values, and with i8 their scales
};

}  // namespace torshq
