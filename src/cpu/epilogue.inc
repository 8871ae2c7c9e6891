namespace {

// x / 6 for x in [0, 6], correctly rounded: one step of Newton's method is enough for this divisor.
TORSHQ_INLINE Bundle sixth_of(const Bundle& x) {
  const Bundle sixth = bundled::splat(1.0F / 6), rough = x * sixth;
  return mul_add(mul_add(rough, bundled::splat(-6.0F), x), sixth, rough);
}

// All but the last take an integer layer's sums, with one scale for all rows, to codes alone.
enum class Finish {
  plain,   // a bias and a clip
  coded,   // any stage but a smooth activation
  smooth,  // any stage, and a smooth activation
  general,
};

// Some columns of a tile, on their way down the rows. A bundle is kAcross vectors of each of kWays / kAcross rows. Only
// a lone vector may be partly used.
template <int kAcross>
class ColumnStrip {
 public:
  static constexpr int kDown = kWays / kAcross;

  TORSHQ_INLINE ColumnStrip(const ProductTile& tile, std::int64_t column)
      : column_(column), count_(lanes_for(tile.columns - column)) {}

  // `store_bundle(codes, v)` writes a bundle's codes.
  template <Finish kFinish, class Store>
  TORSHQ_INLINE void run(const BoundEpilogue& stages, const ProductTile& tile, const Store& store_bundle) const {
    constexpr bool kGeneral = kFinish == Finish::general;
    // Adding -0 and multiplying by 1 change no bits.
    const Bundle bias = per_column(stages.bias, tile.channel, -0.0F);
    const Bundle shared_scale = bundled::splat(tile.row_scales != nullptr && tile.row_step == 0 ? *tile.row_scales : 1);
    const Bundle factor = shared_scale * per_column(tile.column_scales, 0, 1);
    for (std::int64_t first = 0; first < tile.rows; first += kDown) {
      std::int64_t rows[kWays], from[kWays], to[kWays];
      TORSHQ_EACH_WAY {  // rows past the end repeat the last
        rows[way] = way < kAcross ? first : std::min(first + way / kAcross, tile.rows - 1);
        from[way] = rows[way] * tile.stride + column_of(way);
        to[way] = tile.position + rows[way] * tile.output_stride + column_of(way);
      }
      Bundle v;
      if (!kGeneral || tile.sums != nullptr) {
        TORSHQ_EACH_WAY v.ways[way] = to_float(read(tile.sums + from[way]));
      } else {
        TORSHQ_EACH_WAY v.ways[way] = read(tile.products + from[way]);
      }
      if (kGeneral && tile.row_step != 0) {
        TORSHQ_EACH_WAY v.ways[way] = v.ways[way] * (splat(tile.row_scales[rows[way]]) * factor.ways[way]);
      } else {
        v = v * factor;
      }
      v = v + bias;
      if constexpr (kFinish != Finish::plain) v = with_terms(stages, tile, to, v);
      if (kGeneral && stages.activation == Epilogue::Activation::clip)  // else the quantizer clips
        v = clip(v, splat(stages.clip_lo), splat(stages.clip_hi));
      if ((kGeneral || kFinish == Finish::coded) && stages.activation == Epilogue::Activation::hardswish)
        v = v * sixth_of(at_most(at_least(v + bundled::splat(3.0F), 0), 6));
      if (kGeneral && stages.values != nullptr) write_values(stages.values, tile, rows, to, v);
      if (!kGeneral || stages.codes != nullptr) write_codes(stages.codes, store_bundle, to, v);
    }
  }

 private:
  TORSHQ_INLINE std::int64_t column_of(int way) const { return column_ + way % kAcross * kLanes; }
  TORSHQ_INLINE bool is_whole() const { return kAcross > 1 || count_ == kLanes; }
  template <class T>
  TORSHQ_INLINE auto read(const T* from) const {
    return is_whole() ? load(from) : load_first(from, count_);
  }

  TORSHQ_INLINE Bundle per_column(const float* values, std::int64_t first, float otherwise) const {
    Bundle result = bundled::splat(otherwise);
    if (values != nullptr) TORSHQ_EACH_WAY result.ways[way] = read(values + first + column_of(way));
    return result;
  }

  // The tile below most often comes next. Its lines lie too far apart for the processor to foresee them.
  TORSHQ_INLINE static void prefetch_below(const float* data, const ProductTile& tile,
                                           const std::int64_t (&to)[kWays]) {
    TORSHQ_EACH_WAY {
      if (way % kAcross * kLanes % 16 == 0) prefetch_far_ahead(data + to[way], 4 * tile.rows * tile.output_stride);
    }
  }

  TORSHQ_INLINE Bundle with_terms(const BoundEpilogue& stages, const ProductTile& tile, const std::int64_t (&to)[kWays],
                                  Bundle v) const {
    if (stages.scale != nullptr || stages.shift != nullptr)
      v = v * per_column(stages.scale, tile.channel, 1) + per_column(stages.shift, tile.channel, -0.0F);
    if (stages.residual != nullptr) {
      TORSHQ_EACH_WAY v.ways[way] = v.ways[way] + read(stages.residual + to[way]);
      prefetch_below(stages.residual, tile, to);
    } else if (stages.residual_codes != nullptr) {
      Bundle codes;
      TORSHQ_EACH_WAY codes.ways[way] = to_float(read(stages.residual_codes + to[way]));
      v = v + (codes - bundled::splat(stages.residual_zero)) * bundled::splat(stages.residual_scale);
      prefetch_far_ahead(stages.residual_codes + to[0], tile.rows * tile.output_stride);
    }
    return v;
  }

  TORSHQ_INLINE void write_values(float* values, const ProductTile& tile, const std::int64_t (&rows)[kWays],
                                  const std::int64_t (&to)[kWays], const Bundle& v) const {
    TORSHQ_EACH_WAY {
      float* const target = values + (tile.staging != 0 ? rows[way] * tile.staging + column_of(way) : to[way]);
      is_whole() ? store(target, v.ways[way]) : store_first(target, v.ways[way], count_);
    }
    if (tile.sums != nullptr && tile.staging == 0) prefetch_below(values, tile, to);
  }

  template <class Store>
  TORSHQ_INLINE void write_codes(std::uint8_t* codes, const Store& store_bundle, const std::int64_t (&to)[kWays],
                                 const Bundle& v) const {
    if (kDown == 1 && is_whole()) return store_bundle(codes + to[0], v);
    std::uint8_t bytes[kBundleLanes];
    store_bundle(bytes, v);
    TORSHQ_UNROLL
    for (int way = 0; way < kWays; way += kAcross) {
      if (is_whole()) {
        std::memcpy(codes + to[way], bytes + way * kLanes, kAcross * kLanes);
      } else {
        store_first(codes + to[way], load(bytes + way * kLanes), count_);
      }
    }
  }

  std::int64_t column_;
  int count_;
};

struct CodeStore {
  TORSHQ_INLINE explicit CodeStore(const BoundEpilogue& stages) : grid(stages.quantizer) {}
  TORSHQ_INLINE void operator()(std::uint8_t* codes, const Bundle& v) const { store_codes(codes, grid, v); }

  ByteQuantizer grid;
};

// Returns the first column that is left. Local copies tell the compiler that no store changes them.
template <int kAcross, Finish kFinish>
TORSHQ_NOINLINE std::int64_t finish_strips(const BoundEpilogue& given, const ProductTile& whole, std::int64_t column) {
  const BoundEpilogue stages = given;
  const ProductTile tile = whole;
  const std::conditional_t<kFinish == Finish::smooth, SmoothCodeStore, CodeStore> store_bundle(given);
  for (; column + (kAcross > 1 ? kAcross * kLanes : 1) <= tile.columns; column += kAcross * kLanes)
    ColumnStrip<kAcross>(tile, column).template run<kFinish>(stages, tile, store_bundle);
  return column;
}

template <Finish kFinish>
bool finish_columns(const BoundEpilogue& stages, const ProductTile& tile) {
  std::int64_t column = tile.columns >= kBundleLanes ? finish_strips<kWays, kFinish>(stages, tile, 0) : 0;
  if constexpr (kWays > 2 && kFinish != Finish::general) {
    if (column + 2 * kLanes <= tile.columns) column = finish_strips<2, kFinish>(stages, tile, column);
  }
  if (column < tile.columns) finish_strips<1, kFinish>(stages, tile, column);
  return true;
}

// False, with nothing done, for a smooth activation that must be computed in full.
bool finish_tile(const BoundEpilogue& stages, const ProductTile& tile) {
  [[maybe_unused]] const bool gives_codes = tile.sums != nullptr && tile.row_step == 0 && stages.values == nullptr;
  if (stages.is_smooth()) {
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
    if (gives_codes && SmoothCodeStore::suits(stages.quantizer)) return finish_columns<Finish::smooth>(stages, tile);
#endif
    return false;
  }
  if constexpr (kIsa != Isa::portable) {
    const bool has_terms = stages.residual != nullptr || stages.residual_codes != nullptr || stages.scale != nullptr ||
                           stages.shift != nullptr;
    if (gives_codes && !has_terms && stages.activation <= Epilogue::Activation::clip)
      return finish_columns<Finish::plain>(stages, tile);
    if (gives_codes) return finish_columns<Finish::coded>(stages, tile);
  }
  return finish_columns<Finish::general>(stages, tile);
}

}  // namespace
