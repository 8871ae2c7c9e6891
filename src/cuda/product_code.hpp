// Device code that all products share: where their factors come from, and what follows them.
//
// A product has layers (a batch, or a convolution's groups), each a [rows, depth] factor times the transpose of a
// [columns, depth] one.
#pragma once

namespace torshq::detail::gpu {

// A factor gives a Spot for a row and one for a depth. Their sum names an element, so a loop over both divides once
// for each, and not once for each pair.
inline constexpr char kFactorCode[] = R"cuda(
struct Spot {
  Index offset;
  int y, x;
};
inline Spot operator+(Spot a, Spot b) { return {a.offset + b.offset, a.y + b.y, a.x + b.x}; }
constexpr int kNowhere = -(1 << 29);
enum Runs { kNoRuns, kAlongDepth, kAlongRows };

inline int dot_codes(u32 unsigned_codes, u32 signed_codes, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_codes), "r"(signed_codes));
  return sum;
}

template <int kLanes, class T>
inline T sum_of_lanes(T sum) {
  for (int distance = 1; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  return sum;
}

// Zeros for what is outside.
template <int kCount, class Factor>
inline Pack<f32, kCount> values_at(const Factor& factor, Spot spot) {
  Pack<f32, kCount> values = {};
  if (factor.holds(spot)) {
    const auto stored = load<kCount, true>(factor.address(spot));
    for (int i = 0; i < kCount; ++i) values.at[i] = widen(stored.at[i]);
  }
  return values;
}

template <class T, int kLayerAxes>
struct Matrix {
  const T* first;
  u64 rows, depth, row_stride, depth_stride;
  Walk<kLayerAxes> layers;

  Spot at_row(u32 layer, u32 row) const {
    return {layers(Index(layer)) + row * Index(row_stride), row < u32(rows) ? 0 : kNowhere, 0};
  }
  Spot at_depth(u32, u32 k) const { return {k * Index(depth_stride), k < u32(depth) ? 0 : kNowhere, 0}; }
  bool holds(Spot spot) const { return spot.y == 0; }
  const T* address(Spot spot) const { return first + spot.offset; }
};

// Dense [n, height, width, kChannels] images, seen as a row for each pixel of a grid and a depth of [block, tap, channel
// in the block].
// Forward, the grid is the convolution's output. Backward, it is the input, and the images are the output's gradient.
template <class T, class Down, class Across, int kChannels, int kGroupChannels, int kBlock, bool kBackward>
struct Patches {
  const T* first;
  u64 pixels, height, width;
  Divisor grid_height, grid_width;
  static constexpr bool kSpread = kBackward && Down::stride * Across::stride > 1;

  Spot spot(Index offset, int y, int x, bool real) const {
    return {kSpread ? offset : offset + (Index(y) * Index(width) + Index(x)) * kChannels, real ? y : kNowhere, x};
  }
  template <class Side>
  static int origin(int place) { return kBackward ? place + Side::padding : place * Side::stride - Side::padding; }

  Spot at_row(u32 layer, u32 pixel) const {
    u32 image = pixel;
    const int x = peel(image, grid_width), y = peel(image, grid_height);
    return spot(image * Index(height) * Index(width) * kChannels + layer * kGroupChannels, origin<Down>(y),
                origin<Across>(x), pixel < u32(pixels));
  }
  Spot at_depth(u32, u32 k) const {
    constexpr u32 kTaps = Down::size * Across::size;
    const u32 tap = k / kBlock % kTaps, channel = k / (kBlock * kTaps) * kBlock + k % kBlock;
    const int direction = kBackward ? -1 : 1;
    return spot(channel, direction * Down::dilation * int(tap / Across::size),
                direction * Across::dilation * int(tap % Across::size), k < kGroupChannels * kTaps);
  }
  bool holds(Spot spot) const {
    const u32 y = spot.y, x = spot.x;
    if (!kSpread) return y < u32(height) && x < u32(width);
    return y < u32(height) * Down::stride && x < u32(width) * Across::stride && y % Down::stride == 0 &&
           x % Across::stride == 0;
  }
  const T* address(Spot spot) const {
    if (kSpread) spot.offset += (u32(spot.y) / Down::stride * Index(width) + u32(spot.x) / Across::stride) * kChannels;
    return first + spot.offset;
  }
};

template <class Factor>
struct Transposed : Factor {
  Spot at_row(u32 layer, u32 row) const { return Factor::at_depth(layer, row); }
  Spot at_depth(u32 layer, u32 k) const { return Factor::at_row(layer, k); }
};
)cuda";

// For kWidth neighbouring channels.
inline constexpr char kEpilogueCode[] = R"cuda(
struct Epilogue {
  Pack<f32, kWidth> bias, scale, shift;
  Coder coder;

  Epilogue(const Arguments& p, Index channel) {
    if (p.has_bias) bias = load<kWidth, true>(p.bias + channel);
    if (p.has_scale) scale = load<kWidth, true>(p.scale + channel);
    if (p.has_shift) shift = load<kWidth, true>(p.shift + channel);
    if (p.has_codes) coder = Coder(*p.code_scale, p.has_code_zero ? *p.code_zero : 0.0f, p.code_lo, p.code_hi);
  }

  static Pack<f32, kWidth> residual_at(const Arguments& p, Index place) {
    return p.has_residual ? load<kWidth, true>(p.residual + place) : Pack<f32, kWidth>{};
  }
  __forceinline__ void write(const Arguments& p, Index place, const Pack<f32, kWidth>& product) const {
    write_rows<1>(p, {place}, {product}, {residual_at(p, place)}, 1);
  }
  // The first `count` of them. No branch comes between the rows' guesses, so their instructions can be interleaved.
  template <int kCount>
  __forceinline__ void write_rows(const Arguments& p, const Index (&places)[kCount], const Pack<f32, kWidth> (&products)[kCount],
                                  const Pack<f32, kWidth> (&residuals)[kCount], u32 count) const {
    f32 results[kCount][kWidth];
    Pack<u8, kWidth> codes[kCount];
    u32 sure = ~0u;
    #pragma unroll
    for (int r = 0; r < kCount; ++r) {
      f32 guesses[kWidth];
      Pack<Result, kWidth> values;
      #pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        f32 v = products[r].at[i];
        if (p.has_bias) v += bias.at[i];
        if (p.has_scale) v *= scale.at[i];
        if (p.has_shift) v += shift.at[i];
        if (p.has_residual) v += residuals[r].at[i];
        results[r][i] = kEstimates ? v : activation(p, v);
        guesses[i] = estimate(results[r][i]);
        narrow(values.at[i], results[r][i]);
      }
      if (p.has_values && r < count) store<true>(p.values + places[r], values);
      constexpr f32 kError = kEstimates ? kEstimateError : 0;
      if (p.has_codes) codes[r] = coder.guess(guesses, sure, kError, kError);
    }
    coder.settle(codes, results, sure, [&](f32 v) { return kEstimates ? activation(p, v) : v; });
    #pragma unroll
    for (int r = 0; r < kCount; ++r) {
      if (p.has_codes && r < count) store<true>(p.codes + places[r], codes[r]);
    }
  }
};
)cuda";

// Which result a team of kLanes threads computes, in kernels that give it just one. Neighbours take neighbouring
// layers.
inline constexpr char kCellCode[] = R"cuda(
struct Cell {
  u32 lane, layer, column, row;
  Index place, channel;

  explicit Cell(const Arguments& p) : lane(threadIdx.x % kLanes) {
    Index number = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
    layer = peel(number, p.layers);
    column = peel(number, p.columns);
    row = number;
    place = layer * p.layer_pitch + p.row_place(Index(row)) + column;
    channel = layer * p.layer_channels + column;
  }
};
)cuda";

}  // namespace torshq::detail::gpu
