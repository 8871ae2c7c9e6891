#include "nn/stateless_layers.hpp"

#include "nn/layer_support.hpp"

namespace torshq::nn {

Lambda::Lambda(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {
  if (!function_) detail::fail("Lambda: the function is empty");
}

Dropout::Dropout(float probability) : probability_(detail::dropout_probability("Dropout", probability)) {}

}  // namespace torshq::nn
