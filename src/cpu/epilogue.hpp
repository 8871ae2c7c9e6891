// The stages that follow a float or an integer product, in exactly the bits that a Map gives. See epilogue.inc.
#pragma once
#include <cstdint>

#include "cpu/isa/vector.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {

// An Epilogue with its operands. Absent ones are null.
struct BoundEpilogue : Epilogue {
  BoundEpilogue(const Epilogue& epilogue, const KernelCall& call)
      : Epilogue(epilogue),
        bias(call.inputs[kBias].as<float>()),
        scale(call.inputs[kScale].as<float>()),
        shift(call.inputs[kShift].as<float>()),
        residual(call.inputs[kResidual].as<float>()),
        values(call.outputs[kValues].as<float>()),
        codes(call.outputs[kCodes].as<std::uint8_t>()),
        code_scale(codes != nullptr ? *call.inputs[kCodeScale].as<float>() : 1),
        code_zero(codes != nullptr ? *call.inputs[kCodeZero].as<float>() : 0) {}

  // The product goes to `values` as it is.
  bool is_identity() const {
    return bias == nullptr && scale == nullptr && shift == nullptr && residual == nullptr && codes == nullptr &&
           activation == Activation::none;
  }

  const float *bias, *scale, *shift, *residual;
  float* values;
  std::uint8_t* codes;
  float code_scale, code_zero;
};

// A block of products, which may lie in the output's own `values`.
struct ProductTile {
  const float* products;
  std::int64_t stride;  // between rows of `products`
  std::int64_t rows, columns;
  std::int64_t channel;        // of the first column
  std::int64_t position;       // of the first element, in the outputs and the residual
  std::int64_t output_stride;  // between rows there
};

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/epilogue.inc"
#include "cpu/isa/each.inc"
