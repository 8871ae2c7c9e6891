// The stages that follow a float or an integer product, in exactly the bits that a Map gives.
#pragma once
#include <cstdint>

#include "cpu/bundle.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {

// An Epilogue with its operands. Absent ones are null.
struct BoundEpilogue : Epilogue {
  BoundEpilogue(const Epilogue& epilogue, const KernelCall& call);

  // The product goes to `values` as it is.
  bool is_identity() const {
    return bias == nullptr && scale == nullptr && shift == nullptr && residual == nullptr &&
           residual_codes == nullptr && codes == nullptr && activation == Activation::none;
  }

  bool is_smooth() const { return activation > Activation::clip && activation != Activation::hardswish; }

  const float *bias, *scale, *shift, *residual;
  const std::uint8_t* residual_codes = nullptr;  // in its place
  float residual_scale = 0, residual_zero = 0;
  float* values;
  std::uint8_t* codes;
  ByteQuantizer quantizer;  // with the clip, if that is the activation
};

// A block of products, which may lie in the output's own `values`.
struct ProductTile {
  const float* products;
  std::int64_t stride;  // between rows of `products`, or of `sums`
  std::int64_t rows, columns;
  std::int64_t channel;        // of the first column
  std::int64_t position;       // of the first element, in the outputs and the residual
  std::int64_t output_stride;  // between rows there

  // An integer layer's products are f32(sum) * (row scale * column scale). Its sums are here, or else in `products`.
  const std::int32_t* sums = nullptr;
  const float *column_scales = nullptr, *row_scales = nullptr;
  std::int64_t row_step = 0;  // 0 when all rows share a scale

  std::int64_t staging = 0;  // unless 0, `values` holds this tile alone, with so many floats to a row
};

void finish_products(const BoundEpilogue& stages, const ProductTile& tile);

}  // namespace torshq::detail
