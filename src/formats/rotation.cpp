#include "formats/rotation.hpp"

#include <cmath>

#include "ops/layers/products.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {

int rotation_size(const LayerGeometry& geometry) {
  constexpr int kLongest = 32;  // longer runs gain a tenth of a decibel, for twice the work
  if (!geometry.is_plain_matrix() && !geometry.slides()) return 0;
  int size = kLongest;
  while (geometry.depth() / geometry.taps() % size != 0) size /= 2;
  return size > 1 ? size : 0;
}

// Plain Hadamard rows would gather what all channels share, as after a ReLU, into one. The rows' signs are the
// Rudin-Shapiro sequence, which spreads that evenly too. Files depend on these values.
Tensor hadamard_rotation(int size, Device device) {
  if (size == 0) return {};
  std::vector<float> entries;
  for (int row = 0; row < size; ++row) {
    for (int column = 0; column < size; ++column) {
      float entry = std::sqrt(1 / static_cast<float>(size));
      for (int bits = row & (column ^ row >> 1); bits != 0; bits &= bits - 1) entry = -entry;
      entries.push_back(entry);
    }
  }
  const AsideScope aside;
  return lasting(tensor(entries, {size, size}, device));
}

Tensor rotated_runs(const Tensor& x, const Tensor& rotation) {
  if (!rotation.defined()) return x;
  const std::int64_t size = rotation.size(0);
  return flatten(matmul(unflatten(x.to(DType::f32), -1, {x.size(-1) / size, size}), rotation), -2).to(x.dtype());
}

Tensor rotated_input(const LayerGeometry& geometry, const Tensor& x, const Tensor& rotation) {
  if (!rotation.defined()) return x;
  require_floating(layer_kind_name(geometry.kind), "x", value_of(x));
  geometry.result_shape(x.shape(), {});
  if (!geometry.slides()) return rotated_runs(x, rotation);
  return permute(rotated_runs(permute(x, {0, 2, 3, 1}), rotation), {0, 3, 1, 2});
}

}  // namespace torshq::detail
