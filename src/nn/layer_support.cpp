#include "nn/layer_support.hpp"

#include <cmath>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"

namespace torshq::detail {

std::int64_t positive_size(const char* layer, const char* what, std::int64_t size) {
  if (size < 1) fail(layer, ": ", what, " must be at least 1, not ", size);
  return size;
}

float dropout_probability(const char* layer, float probability) {
  if (!(probability >= 0 && probability <= 1))
    fail(layer, ": the dropout probability ", probability, " is not in [0, 1]");
  return probability;
}

Tensor uniform_within(double bound, const Shape& shape) {
  const DeferScope deferred;
  const PoolScope outside_pools(nullptr);
  return rand(shape) * (2 * bound) - bound;
}

Tensor uniform_for_fan_in(std::int64_t fan_in, const Shape& shape) {
  return uniform_within(1 / std::sqrt(static_cast<double>(fan_in)), shape);
}

std::string running_layer(const char* kind) {
  const std::string path = running_module_path();
  return path.empty() ? kind : text(kind, " '", path, "'");
}

}  // namespace torshq::detail
