#include "cpu/smooth_fit.hpp"

#include "cpu/isa/vector.hpp"

namespace torshq::detail {
namespace {

using SmoothFunction = portable::F32 (*)(portable::F32);

// Interpolates at each piece's Chebyshev nodes.
SmoothFit fitted(SmoothFunction function, float reach, int pieces) {
  SmoothFit fit{{}, 15 / reach};
  const int count = SmoothFit::terms_for(pieces), per_octave = pieces / 4;
  for (int piece = 0; piece < pieces; ++piece) {
    const double width = static_cast<double>(1 << piece / per_octave) / per_octave;
    const double start = width * (per_octave + piece % per_octave);
    double nodes[7], slopes[7], powers[8] = {};
    for (int at = 0; at < count; ++at) {
      const float angle = 1.57079633F * static_cast<float>(2 * at + 1) / static_cast<float>(count);
      const double cosine = first_lane(portable::turned_sine(portable::splat(angle), 1));
      const auto x = static_cast<float>((start - 1 + width * (1 + cosine) / 2) / fit.stretch);
      nodes[at] = 1 + double{x} * fit.stretch - start;
      slopes[at] = -first_lane(function(portable::splat(-x)));
    }
    for (int order = 1; order < count; ++order) {
      for (int at = count - 1; at >= order; --at)
        slopes[at] = (slopes[at] - slopes[at - 1]) / (nodes[at] - nodes[at - order]);
    }
    for (int at = count - 1; at >= 0; --at) {
      for (int power = count - 1; power >= 0; --power)
        powers[power] = (power > 0 ? powers[power - 1] : slopes[at]) - nodes[at] * powers[power];
    }
    // The exponent field of 1 ends in the bits 11, so the first octave's pieces come last.
    for (int power = 0; power < count; ++power)
      fit.terms[power][(piece + 3 * per_octave) % pieces] = static_cast<float>(powers[power]);
  }
  return fit;
}

template <int kPieces>
const SmoothFit& fit_in_pieces(Epilogue::Activation activation) {
  static const SmoothFit kFits[] = {fitted(portable::gelu, 5.5F, kPieces), fitted(portable::gelu_tanh, 5.5F, kPieces),
                                    fitted(portable::silu, 18, kPieces)};
  return kFits[static_cast<int>(activation) - static_cast<int>(Epilogue::Activation::gelu)];
}

}  // namespace

const SmoothFit& smooth_fit(Epilogue::Activation activation, int pieces) {
  return pieces == 16 ? fit_in_pieces<16>(activation) : fit_in_pieces<8>(activation);
}

}  // namespace torshq::detail
