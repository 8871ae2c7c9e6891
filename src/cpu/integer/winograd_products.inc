// The arithmetic of winograd_layer.cpp. Operands are 16-bit numbers, two channels to a lane; sums wrap in 32 bits.
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

inline constexpr int kWinogradVectors = 4;  // of columns in a block
// Of the products, which are [tile][vector of columns][position].
inline constexpr int kProductTileStride = (kWinogradVectors * kWinogradPositions + 1) * kLanes;

struct Shorts {
  I32 pairs;
};
TORSHQ_INLINE Shorts operator+(Shorts a, Shorts b) { return {add_shorts(a.pairs, b.pairs)}; }
TORSHQ_INLINE Shorts operator-(Shorts a, Shorts b) { return {subtract_shorts(a.pairs, b.pairs)}; }
TORSHQ_INLINE Shorts quadrupled(Shorts a) { return {quadruple_shorts(a.pairs)}; }

// A polynomial with these coefficients at 0, 1, -1, 2, -2 and infinity.
TORSHQ_INLINE void evaluate_taps(Shorts a, Shorts b, Shorts c, Shorts (&at)[6]) {
  const Shorts near = a + c, far = a + quadrupled(c), twice = b + b;
  at[0] = a, at[1] = near + b, at[2] = near - b, at[3] = far + twice, at[4] = far - twice, at[5] = c;
}

TORSHQ_INLINE void spread_pixels(Shorts (&d)[6]) {
  const Shorts even = d[4] - quadrupled(d[2]), odd = d[3] - quadrupled(d[1]);
  const Shorts outer = d[4] - d[2], inner = (d[3] - d[1]) + (d[3] - d[1]);
  d[0] = quadrupled(d[0] - d[2]) + outer;
  d[5] = d[5] - d[3] - (inner + inner);
  d[1] = even + odd, d[2] = even - odd, d[3] = outer + inner, d[4] = outer - inner;
}

// 24 times four results, which clears the fractions that the taps would have needed.
TORSHQ_INLINE void collect_products(const I32 (&m)[6], I32 (&y)[4]) {
  const I32 near_sum = (m[1] + m[2]) << 2, near_gap = (m[1] - m[2]) << 2, far_sum = m[3] + m[4], far_gap = m[3] - m[4];
  y[0] = ((m[0] + m[0] + m[0]) << 1) + far_sum - near_sum;
  y[1] = far_gap + far_gap - near_gap;
  y[2] = (far_sum << 2) - near_sum;
  y[3] = ((far_gap + m[5] + m[5] + m[5]) << 3) - near_gap;
}

inline void transform_winograd_weights(const WinogradBlock& block) {
  const std::int64_t width = block.panels.count * kPanelRows, tap_bytes = block.panels.layout->codes_stride / 9;
  const std::int64_t position_stride = block.position_stride();
  for (std::int64_t pair = 0; pair < block.channels / 2; ++pair) {
    const I32 order = (lane_numbers() & splat(3)) * splat(0x04000400) + splat(pair % 2 == 0 ? 0x018000FF : 0x038002FF);
    const std::uint8_t* const quads = block.panels.codes + (block.first_channel / 4 + pair / 2) * kUnitBytes;
    for (int column = 0; column < width; column += kLanes) {
      const std::uint8_t* const first = quads + column_place(column, block.panels.layout->codes_stride);
      Shorts columns[3][6];
      TORSHQ_UNROLL
      for (int x = 0; x < 3; ++x) {
        Shorts taps[3];
        TORSHQ_UNROLL
        for (int y = 0; y < 3; ++y) {
          prefetch_ahead(first + (3 * y + x) * tap_bytes, 2 * kUnitBytes);
          taps[y] = {signed_high_bytes(shuffle_bytes(load_quads(first + (3 * y + x) * tap_bytes), order))};
        }
        evaluate_taps(taps[0], taps[1], taps[2], columns[x]);
      }
      std::int32_t* target = block.weights + pair * width + column;
      TORSHQ_UNROLL
      for (int y = 0; y < 6; ++y) {
        Shorts row[6];
        evaluate_taps(columns[0][y], columns[1][y], columns[2][y], row);
        TORSHQ_UNROLL
        for (const Shorts& value : row) {
          store(target, value.pairs);
          target = kept_in_a_register(target + position_stride);
        }
      }
    }
  }
}

// With kHalf, only the first 16 channels exist.
template <bool kHalf>
TORSHQ_INLINE void transform_channels(const WinogradPixels& pixels, std::int64_t channel, std::int32_t* target) {
  Shorts columns[6][6];
  TORSHQ_UNROLL
  for (int x = 0; x < 6; ++x) {
    TORSHQ_UNROLL
    for (int y = 0; y < 6; ++y) {
      const std::uint8_t* const from = pixels[y][x] + channel;
#if defined(TORSHQ_IN_AVX512)
      columns[x][y].pairs.raw =
          _mm512_cvtepu8_epi16(kHalf ? _mm256_zextsi128_si256(avx2::load_128_bits(from)) : load_256_bits(from));
#else
      columns[x][y].pairs.raw = _mm256_cvtepu8_epi16(load_128_bits(from));
#endif
    }
    spread_pixels(columns[x]);
  }
  TORSHQ_UNROLL
  for (int y = 0; y < 6; ++y) {
    Shorts row[6] = {columns[0][y], columns[1][y], columns[2][y], columns[3][y], columns[4][y], columns[5][y]};
    spread_pixels(row);
    TORSHQ_UNROLL
    for (int x = 0; x < 6; ++x) store(target + (6 * y + x) * kWinogradInputStride, row[x].pairs);
  }
}

inline void transform_winograd_tile(const WinogradBlock& block, const WinogradPixels& pixels, int tile) {
  std::int32_t* target = block.inputs + tile * kWinogradPairs;
  std::int64_t channel = block.first_channel;
  const std::int64_t end = channel + block.channels;
  for (; channel + 2 * kLanes <= end; channel += 2 * kLanes, target += kLanes)
    transform_channels<false>(pixels, channel, target);
  if constexpr (kLanes == 16) {
    if (channel < end) transform_channels<true>(pixels, channel, target);
  }
}

// One position's products for kRows tiles from `tile` on, and kVectors of columns from `vector` on.
template <class Route, int kRows, int kVectors>
TORSHQ_INLINE void multiply_at_position(const WinogradBlock& block, int position, int tile, int vector) {
  const std::int64_t width = block.panels.count * kPanelRows;
  const std::int32_t* x = block.inputs + position * kWinogradInputStride + tile * kWinogradPairs;
  const std::int32_t* w = block.weights + position * block.position_stride() + vector * kLanes;
  I32 sums[kRows * kVectors];
  TORSHQ_UNROLL
  for (I32& sum : sums) sum = splat(0);
  const std::int32_t* const end = x + block.channels / 2;
  do {
    I32 weights[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load(w + v * kLanes);
    TORSHQ_UNROLL
    for (int at = 0; at < kRows * kVectors; ++at)
      sums[at] = Route::add(sums[at], splat(x[at / kVectors * kWinogradPairs]), weights[at % kVectors]);
    x = kept_in_a_register(x + 1);
    w += width;
  } while (x != end);
  std::int32_t* const target = kept_in_a_register(block.products + tile * kProductTileStride +
                                                  (vector * kWinogradPositions + position) * kLanes);
  TORSHQ_UNROLL
  for (int at = 0; at < kRows * kVectors; ++at)
    store(target + at / kVectors * kProductTileStride + at % kVectors * kWinogradPositions * kLanes, sums[at]);
}

// A position's weights serve all the tiles while they are in the nearest cache.
template <class Route, int kVectors>
TORSHQ_NOINLINE void multiply_winograd_columns(const WinogradBlock& given, int tiles, int vector) {
  constexpr int kRows = std::min(kWinogradStrip, (kRegisters == 32 ? 24 : 12) / kVectors);
  const WinogradBlock block = given;
  for (int position = 0; position < kWinogradPositions; ++position) {
    int tile = 0;
    for (; tile + kRows <= tiles; tile += kRows)
      multiply_at_position<Route, kRows, kVectors>(block, position, tile, vector);
    for (; tile + 4 <= tiles; tile += 4) multiply_at_position<Route, 4, kVectors>(block, position, tile, vector);
    for (; tile + 2 <= tiles; tile += 2) multiply_at_position<Route, 2, kVectors>(block, position, tile, vector);
    if (tile < tiles) multiply_at_position<Route, 1, kVectors>(block, position, tile, vector);
  }
}

template <class Route, int kVectors = kRegisters / 8>
void multiply_winograd_from(const WinogradBlock& block, int tiles, int vector) {
  for (; (vector + kVectors) * kLanes <= block.panels.count * kPanelRows; vector += kVectors)
    multiply_winograd_columns<Route, kVectors>(block, tiles, vector);
  if constexpr (kVectors * kLanes > kPanelRows) multiply_winograd_from<Route, kVectors / 2>(block, tiles, vector);
}

inline void collect_winograd_tile(const WinogradBlock& block, int tile, std::int32_t lift, std::int32_t* sums) {
  // A result is 576 times the sum, which is 64 times an odd number. So that one has an inverse modulo 2^32.
  const I32 ninth = splat(0x38E38E39);
  const bool is_first = block.first_channel == 0;
  for (int column = 0; column < block.panels.count * kPanelRows; column += kLanes) {
    const std::int32_t* const products = block.products + tile * kProductTileStride + column * kWinogradPositions;
    const I32 lifted = splat(lift) * SpanFacts(block.panels, column).sums(0);
    I32 columns[6][4];
    TORSHQ_UNROLL
    for (int x = 0; x < 6; ++x) {
      I32 m[6];
      TORSHQ_UNROLL
      for (int y = 0; y < 6; ++y) m[y] = load(products + (6 * y + x) * kLanes);
      collect_products(m, columns[x]);
    }
    TORSHQ_UNROLL
    for (int y = 0; y < 4; ++y) {
      I32 row[4];
      collect_products({columns[0][y], columns[1][y], columns[2][y], columns[3][y], columns[4][y], columns[5][y]}, row);
      TORSHQ_UNROLL
      for (int x = 0; x < 4; ++x) {
        std::int32_t* const target = sums + y * kWinogradLineStride + x * kBlockColumns + column;
        store(target, ((row[x] * ninth) >> 6) + (is_first ? lifted : load(target)));
      }
    }
  }
}

template <class Route>
inline constexpr WinogradRoute kWinogradRoute = {multiply_winograd_from<Route>, transform_winograd_weights,
                                                 transform_winograd_tile,       collect_winograd_tile,
                                                 kWinogradVectors* kLanes,      !std::is_same_v<Route, ShortProduct>};

#else

template <class Route>
inline constexpr WinogradRoute kWinogradRoute = {};

#endif
