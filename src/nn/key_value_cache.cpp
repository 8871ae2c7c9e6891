#include "nn/key_value_cache.hpp"

#include <limits>

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"

namespace torshq {

KeyValueCache::KeyValueCache(std::int64_t layers, const Shape& token, DType dtype, Device device) {
  if (layers < 1 || token.rank() != 3 || token.numel() < 1 || !(is_floating(dtype) || dtype == DType::i8)) {
    detail::fail("KeyValueCache: it needs layers, a shape [batch, heads, width] and f32, f16, bf16 or i8, but has ",
                 layers, ", ", token, " and ", dtype);
  }
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    for (int part = 0; part < (dtype == DType::i8 ? 4 : 2); ++part) {
      tensors_.push_back(
          full({token[0], token[1], 0, part < 2 ? token[2] : 1}, 0, part < 2 ? dtype : DType::f32, device));
    }
  }
}

KeyValueCache::KeyValueCache(Tensors tensors) : tensors_(std::move(tensors)) {
  bool fits = !tensors_.empty();
  for (const Tensor& part : tensors_) fits = fits && part.defined() && part.rank() == 4;
  if (!fits || tensors_.size() % per_layer() != 0 || !(is_floating(tensors_[0].dtype()) || per_layer() == 4))
    detail::fail("KeyValueCache: these ", tensors_.size(), " tensors are not what tensors() gives");
}

std::int64_t KeyValueCache::layers() const { return static_cast<std::int64_t>(tensors_.size() / per_layer()); }

void KeyValueCache::reserve(std::int64_t length) {
  if (length <= capacity()) return;
  std::int64_t step = 64;
  while (step < length / 16) step *= 2;
  const std::int64_t more = detail::divide_up(length, step) * step - capacity();
  for (Tensor& part : tensors_) part = pad(part, {0, 0, 0, more});
}

// Gives all that is stored there, as floats.
Tensor KeyValueCache::store(std::size_t place, const Tensor& fresh, const Tensor& offset) {
  Tensor& held = tensors_[place];
  if (is_floating(held.dtype())) return held = slice_update(held, fresh.to(held.dtype()), 2, offset);
  const Tensor exact = fresh.to(DType::f32);
  const Tensor scale = clamp_min(amax(abs(exact), -1, true) / 127, std::numeric_limits<float>::min());
  held = slice_update(held, round(exact / scale).to(DType::i8), 2, offset);
  tensors_[place + 2] = slice_update(tensors_[place + 2], scale, 2, offset);
  return held * tensors_[place + 2];
}

Tensor KeyValueCache::attend(std::int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& positions, AttentionOptions options) {
  const char* const name = "KeyValueCache";
  if (layer < 0 || layer >= layers()) detail::fail(name, ": there is no layer ", layer, " among its ", layers());
  const Shape &asked = detail::peek_shape(query, name), &given = detail::peek_shape(key, name);
  if (asked.rank() != 4 || given.rank() != 4 || asked[2] != given[2] || given != detail::peek_shape(value, name) ||
      detail::peek_shape(positions, name) != Shape{given[2]} || given[2] == 0) {
    detail::fail(name, ": the query ", asked, ", the key ", given, " and the value ", detail::peek_shape(value),
                 " must be [batch, heads, time, width], at the positions ", detail::peek_shape(positions));
  }
  if (given[2] > capacity()) detail::fail(name, ": it has room for ", capacity(), " tokens; call reserve()");
  const std::size_t first = static_cast<std::size_t>(layer) * per_layer();
  const Tensor offset = select(positions, 0, 0);
  const Tensor keys = store(first, key, offset).to(query.dtype());
  const Tensor values = store(first + 1, value, offset).to(query.dtype());

  const bool has_own_mask = options.mask.defined();
  const Tensor seen = arange(capacity(), positions.device()) <= unsqueeze(positions, 1);
  options.mask = !has_own_mask ? seen
                 : is_floating(options.mask.dtype())
                     ? where(seen, options.mask, -std::numeric_limits<double>::infinity())
                     : logical_and(seen, options.mask);
  options.causal = false;
  if (query.size(2) > 1 || options.mask.rank() > 2 || query.size(1) % key.size(1) != 0)
    return scaled_dot_product_attention(query, keys, values, options);
  // One token's heads that share keys are the rows of one product, which reads those keys once.
  const Tensor rows = unflatten(select(query, 2, 0), 1, {key.size(1), -1});
  return unsqueeze(flatten(scaled_dot_product_attention(rows, keys, values, options), 1, 2), 2);
}

}  // namespace torshq
