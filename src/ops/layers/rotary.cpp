#include "ops/layers/rotary.hpp"

#include <cmath>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq {

Tensor rotary_frequencies(std::int64_t width, double base, Device device) {
  if (width < 2 || width % 2 != 0 || !(base > 0) || !std::isfinite(base))
    detail::fail("rotary_frequencies: the width ", width, " must be even, and it and the base ", base, " positive");
  return reciprocal(pow(base, arange(0, width, 2, device) / width));
}

Tensor rotary_embedding(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool interleaved) {
  const char* const name = "rotary_embedding";
  detail::require_floating(name, "x", detail::value_of(x, name));
  const Shape &shape = detail::peek_shape(x), &angles = detail::peek_shape(cosines, name);
  bool fits = !angles.empty() && angles.rank() <= shape.rank() && angles == detail::peek_shape(sines, name) &&
              angles[-1] > 0 && 2 * angles[-1] <= shape[-1];
  for (int axis = -2; fits && axis >= -angles.rank(); --axis) fits = angles[axis] == 1 || angles[axis] == shape[axis];
  if (!fits) {
    detail::fail(name, ": the cosines ", angles, " and the sines ", detail::peek_shape(sines),
                 " must have one shape, with an angle for each pair of x ", shape);
  }
  const std::int64_t pairs = cosines.size(-1);
  const int last = x.rank() - 1;
  const Tensor a = interleaved ? slice(x, last, 0, 2 * pairs, 2) : slice(x, last, 0, pairs);
  const Tensor b = slice(x, last, interleaved ? 1 : pairs, 2 * pairs, interleaved ? 2 : 1);
  Tensors pieces = {a * cosines - b * sines, a * sines + b * cosines};
  for (Tensor& piece : pieces) piece = detail::in_dtype(piece, x.dtype());
  if (interleaved) pieces = {flatten(stack(pieces, last + 1), last)};
  if (2 * pairs < x.size(last)) pieces.push_back(slice(x, last, 2 * pairs));
  return pieces.size() == 1 ? pieces[0] : concat(pieces, last);
}

}  // namespace torshq
