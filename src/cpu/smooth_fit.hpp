// A cheap stand-in for GELU and SiLU, for where only a result's code is wanted. It never decides a code by itself:
// where its error could reach a rounding boundary, the function does.
#pragma once
#include "kernels/kernel.hpp"

namespace torshq::detail {

// Each function is max(x, 0) less a dip that depends on |x| and dies away. With t = 1 + |x| * stretch, limited to
// kLastPlace, the dip is a polynomial on each of the pieces that t's exponent and first bits tell apart.
struct SmoothFit {
  static constexpr float kLastPlace = 0x1.fffffep3F;
  // |stand-in - function| is within the first plus the second times |function|, for every finite f32.
  static constexpr float kError = 0x1p-19F, kRelativeError = 0x1p-22F;
  static constexpr int terms_for(int pieces) { return pieces == 16 ? 5 : 7; }

  float terms[7][16];  // [power][piece], in t less the piece's start
  float stretch;
};

// With 8 or 16 pieces, which is a vector's lanes.
const SmoothFit& smooth_fit(Epilogue::Activation activation, int pieces);

// The stand-in itself, for a multiple of 16 values. False for an instruction set that has none.
bool apply_smooth_fit(Epilogue::Activation activation, float* values, std::int64_t count);

}  // namespace torshq::detail
