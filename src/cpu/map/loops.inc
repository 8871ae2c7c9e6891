namespace {

TORSHQ_INLINE F32 one_where(Mask condition) { return select(condition, splat(1.0F), zeros()); }

// ---- Elements in memory ----

TORSHQ_INLINE I32 bf16_bits(F32 a) {
  const I32 bits = to_bits(a), high = shift_right_unsigned(bits, 16);
  return select(is_nan(a), high | splat(0x40), shift_right_unsigned(bits + splat(0x7FFF) + (high & splat(1)), 16));
}

template <DType kType>
TORSHQ_INLINE F32 load_elements(const std::byte* from, int count) {
  if constexpr (kType == DType::f32) {
    return load_up_to(reinterpret_cast<const float*>(from), count);
  } else if constexpr (kType == DType::i8) {
    return to_float(load_up_to(reinterpret_cast<const std::int8_t*>(from), count));
  } else if constexpr (dtype_size(kType) == 1) {
    const I32 bytes = load_up_to(reinterpret_cast<const std::uint8_t*>(from), count);
    return to_float(kType == DType::boolean ? min(bytes, splat(1)) : bytes);
  } else {
    std::uint16_t tail[kLanes] = {};
    if (count < kLanes) std::memcpy(tail, from, static_cast<std::size_t>(count) * 2);
    const std::uint16_t* halves = count < kLanes ? tail : reinterpret_cast<const std::uint16_t*>(from);
    return kType == DType::f16 ? load_f16(halves) : from_bits(load(halves) << 16);
  }
}

template <DType kType>
TORSHQ_INLINE void store_elements(std::byte* to, F32 a, int count) {
  if constexpr (kType == DType::f32) {
    store_up_to(reinterpret_cast<float*>(to), a, count);
  } else if constexpr (dtype_size(kType) == 1) {
    store_up_to(reinterpret_cast<std::uint8_t*>(to), to_int(a), count);
  } else {
    std::uint16_t tail[kLanes];
    std::uint16_t* halves = count < kLanes ? tail : reinterpret_cast<std::uint16_t*>(to);
    kType == DType::f16 ? store_f16(halves, a) : store(halves, bf16_bits(a));
    if (count < kLanes) std::memcpy(to, tail, static_cast<std::size_t>(count) * 2);
  }
}

// ---- Instructions ----

template <DType kType>
TORSHQ_INLINE F32 cast_lanes(F32 a) {
  if constexpr (kType == DType::f32) {
    return a;
  } else if constexpr (kType == DType::boolean) {
    return one_where(a != zeros());
  } else if constexpr (kType == DType::bf16) {
    return from_bits(bf16_bits(a) << 16);
  } else if constexpr (kType == DType::f16) {
    std::uint16_t halves[kLanes];
    store_f16(halves, a);
    return load_f16(halves);
  } else {
    // Floats from 2^31 up are multiples of 256, and so is the least int64; the greatest ends in eight ones.
    const I32 huge = select(splat(0x1p63F) <= a, splat(-1), splat(0));
    const I32 whole = select(abs(a) < splat(0x1p31F), to_int(a), huge);
    return to_float(kType == DType::u8 ? whole & splat(255) : whole << 24 >> 24);
  }
}

template <bool kCosine>
TORSHQ_INLINE F32 sine_or_cosine(F32 a) {
  const F32 result = turned_sine(a, kCosine ? 1 : 0);
  if (!any(splat(kLargestReducedAngle) < abs(a))) return result;
  float angles[kLanes], results[kLanes];
  store(angles, a);
  store(results, result);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (std::fabs(angles[lane]) > kLargestReducedAngle) results[lane] = far_sine(angles[lane], kCosine);
  }
  return load(results);
}

template <Opcode kOpcode>
TORSHQ_INLINE F32 compute_lanes([[maybe_unused]] F32 a, [[maybe_unused]] F32 b, [[maybe_unused]] F32 c,
                                [[maybe_unused]] F32 lo, [[maybe_unused]] F32 hi) {
  if constexpr (kOpcode == Opcode::neg) return -a;
  if constexpr (kOpcode == Opcode::abs) return abs(a);
  if constexpr (kOpcode == Opcode::sign) return select(a < zeros(), splat(-1.0F), one_where(zeros() < a));
  if constexpr (kOpcode == Opcode::floor) return floor(a);
  if constexpr (kOpcode == Opcode::ceil) return ceil(a);
  if constexpr (kOpcode == Opcode::round) return round(a);
  if constexpr (kOpcode == Opcode::sqrt) return sqrt(a);
  if constexpr (kOpcode == Opcode::ceil_pow2) {
    return from_bits((to_bits(min(max(a, splat(0x1p-126F)), splat(0x1p127F))) + splat(0x7FFFFF)) & splat(0x7F800000));
  }
  if constexpr (kOpcode == Opcode::clip) return clip(a, lo, hi);
  if constexpr (kOpcode == Opcode::exp) return exp(a);
  if constexpr (kOpcode == Opcode::log) return log(a);
  if constexpr (kOpcode == Opcode::log1p) return log1p(a);
  if constexpr (kOpcode == Opcode::expm1) return expm1(a);
  if constexpr (kOpcode == Opcode::sin || kOpcode == Opcode::cos) return sine_or_cosine<kOpcode == Opcode::cos>(a);
  if constexpr (kOpcode == Opcode::tanh) return tanh(a);
  if constexpr (kOpcode == Opcode::erf) return erf(a);
  if constexpr (kOpcode == Opcode::sigmoid) return sigmoid(a);
  if constexpr (kOpcode == Opcode::gelu) return gelu(a);
  if constexpr (kOpcode == Opcode::gelu_tanh) return gelu_tanh(a);
  if constexpr (kOpcode == Opcode::silu) return silu(a);
  if constexpr (kOpcode == Opcode::hardswish) return hardswish(a);
  if constexpr (kOpcode == Opcode::add) return a + b;
  if constexpr (kOpcode == Opcode::sub) return a - b;
  if constexpr (kOpcode == Opcode::mul) return a * b;
  if constexpr (kOpcode == Opcode::div) return a / b;
  if constexpr (kOpcode == Opcode::min) return select(is_nan(a), a, min(a, b));
  if constexpr (kOpcode == Opcode::max) return select(is_nan(a), a, max(a, b));
  if constexpr (kOpcode == Opcode::equal) return one_where(a == b);
  if constexpr (kOpcode == Opcode::not_equal) return one_where(a != b);
  if constexpr (kOpcode == Opcode::less) return one_where(a < b);
  if constexpr (kOpcode == Opcode::less_equal) return one_where(a <= b);
  if constexpr (kOpcode == Opcode::select) return select(a != zeros(), b, c);
  if constexpr (kOpcode == Opcode::scale_shift) return a * b + c;
  if constexpr (kOpcode == Opcode::quantize) return quantize(a, b, c, lo, hi);
  if constexpr (kOpcode == Opcode::fake_quantize) return (min(hi, max(lo, unclamped_code(a, b, c))) - c) * b;
  if constexpr (kOpcode == Opcode::in_code_range) {
    const F32 code = unclamped_code(a, b, c);
    return one_where((lo <= code) & (code <= hi));
  }
}

// What a loop does to each vector, and the dtypes of the memory that it reads and writes.
template <Opcode kOpcode>
struct OneInstruction {
  static constexpr DType kIn = DType::f32, kOut = DType::f32;
  static constexpr int kOperands = operand_count(kOpcode);
  static constexpr bool kUnrolls = kOpcode < Opcode::exp || kOpcode > Opcode::silu;
  static TORSHQ_INLINE F32 apply(F32 a, F32 b, F32 c, F32 lo, F32 hi) {
    return compute_lanes<kOpcode>(a, b, c, lo, hi);
  }
};

template <Opcode kFirst, Opcode kSecond, bool kSwapped>
struct TwoInstructions : OneInstruction<Opcode::select> {
  static TORSHQ_INLINE F32 apply(F32 a, F32 b, F32 c, F32 lo, F32 hi) {
    const F32 first = compute_lanes<kFirst>(a, b, c, lo, hi);
    if (kSecond == Opcode::select) return compute_lanes<kSecond>(first, kSwapped ? lo : c, kSwapped ? c : lo, lo, hi);
    return compute_lanes<kSecond>(kSwapped ? c : first, kSwapped ? first : c, c, lo, hi);
  }
};

template <DType kFrom, DType kRounded, DType kTo>
struct Conversion {
  static constexpr DType kIn = kFrom, kOut = kTo;
  static constexpr int kOperands = 1;
  static constexpr bool kUnrolls = dtype_size(kFrom) != 2 && dtype_size(kRounded) != 2 && dtype_size(kTo) != 2;
  static TORSHQ_INLINE F32 apply(F32 a, F32 /*b*/, F32 /*c*/, F32 /*lo*/, F32 /*hi*/) {
    return cast_lanes<kRounded>(a);
  }
};

template <class Work>
TORSHQ_INLINE void run_lanes(std::byte* out, const std::byte* a, const std::byte* b, const std::byte* c, int count,
                             F32 lo, F32 hi) {
  const F32 first = load_elements<Work::kIn>(a, count);
  const F32 second = Work::kOperands > 1 ? load_elements<DType::f32>(b, count) : first;
  const F32 third = Work::kOperands > 2 ? load_elements<DType::f32>(c, count) : first;
  store_elements<Work::kOut>(out, Work::apply(first, second, third, lo, hi), count);
}

template <class Work>
void vector_loop(void* out, const void* a, const void* b, const void* c, int count, const LoopSettings& settings) {
  constexpr int kGroup = kIsa == Isa::portable ? 1 : 4;
  constexpr std::ptrdiff_t kIn = kLanes * dtype_size(Work::kIn), kOut = kLanes * dtype_size(Work::kOut);
  const F32 lo = splat(settings.lo), hi = splat(settings.hi);
  // An operand that is not used follows the first, and the compiler drops it.
  const std::ptrdiff_t a_step = settings.moves[0] * kIn;
  const std::ptrdiff_t b_step = Work::kOperands > 1 ? settings.moves[1] * kIn : a_step;
  const std::ptrdiff_t c_step = Work::kOperands > 2 ? settings.moves[2] * kIn : a_step;
  auto* to = static_cast<std::byte*>(out);
  const auto* x = static_cast<const std::byte*>(a);
  const auto* y = static_cast<const std::byte*>(Work::kOperands > 1 ? b : a);
  const auto* z = static_cast<const std::byte*>(Work::kOperands > 2 ? c : a);
  for (; Work::kUnrolls && count >= kGroup * kLanes; count -= kGroup * kLanes) {
    TORSHQ_UNROLL
    for (int at = 0; at < kGroup; ++at)
      run_lanes<Work>(to + at * kOut, x + at * kIn, y + at * kIn, z + at * kIn, kLanes, lo, hi);
    to += kGroup * kOut;
    x += kGroup * a_step;
    y += kGroup * b_step;
    z += kGroup * c_step;
  }
  for (int at = 0; at * kLanes < count; ++at) {
    run_lanes<Work>(to + at * kOut, x + at * a_step, y + at * b_step, z + at * c_step, count - at * kLanes, lo, hi);
  }
}

void quantize_to_bytes(void* out, const void* a, const void* b, const void* c, int count,
                       const LoopSettings& settings) {
  const ByteQuantizer grid(*static_cast<const float*>(b), *static_cast<const float*>(c), settings.lo, settings.hi);
  const auto* x = static_cast<const float*>(a);
  auto* codes = static_cast<std::uint8_t*>(out);
  int at = 0;
  for (; at + kBundleLanes <= count; at += kBundleLanes) store_codes(codes + at, grid, bundled::load(x + at));
  for (; at < count; at += kLanes) {
    const F32 code =
        quantize(load_up_to(x + at, count - at), splat(grid.scale), splat(grid.zero), splat(grid.lo), splat(grid.hi));
    store_up_to(codes + at, to_int(code), count - at);
  }
}

// The functions that networks spend their time in.
template <Opcode kOpcode>
void bundled_loop(void* out, const void* a, const void* /*b*/, const void* /*c*/, int count,
                  const LoopSettings& settings) {
  const auto* x = static_cast<const float*>(a);
  auto* y = static_cast<float*>(out);
  const bool moves = settings.moves[0] != 0;
  for (; kWays > 1 && moves && count >= kBundleLanes; count -= kBundleLanes, x += kBundleLanes, y += kBundleLanes) {
    const Bundle v = bundled::load(x);
    if constexpr (kOpcode == Opcode::exp) store(y, exp(v));
    if constexpr (kOpcode == Opcode::tanh) store(y, tanh(v));
    if constexpr (kOpcode == Opcode::sigmoid) store(y, sigmoid(v));
    if constexpr (kOpcode == Opcode::gelu) store(y, gelu(v));
    if constexpr (kOpcode == Opcode::gelu_tanh) store(y, gelu_tanh(v));
    if constexpr (kOpcode == Opcode::silu) store(y, silu(v));
  }
  if (count > 0) vector_loop<OneInstruction<kOpcode>>(y, x, nullptr, nullptr, count, settings);
}

TORSHQ_INLINE I32 rotate_left(I32 a, int count) {
#if defined(TORSHQ_IN_AVX512)
  return {_mm512_rolv_epi32(a.raw, splat(count).raw)};
#else
  return (a << count) | shift_right_unsigned(a, 32 - count);
#endif
}

TORSHQ_INLINE I32 splat_low_word(std::uint64_t value) {
  return splat(static_cast<std::int32_t>(static_cast<std::uint32_t>(value)));
}

// random_uniform() in each lane.
void uniform_loop(void* out, const void* a, const void* b, const void* /*c*/, int count, const LoopSettings& /*none*/) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto first = static_cast<std::uint64_t>(*static_cast<const std::int64_t*>(a));
  const auto key = static_cast<std::uint64_t>(*static_cast<const std::int64_t*>(b));
  const I32 keys[] = {splat_low_word(key), splat_low_word(key >> 32U),
                      splat_low_word(0x1BD11BDAU ^ key ^ (key >> 32U))};
  for (int at = 0; at < count; at += kLanes) {
    const I32 low = splat_low_word(first) + splat(at) + lane_numbers();
    const I32 carry = shift_right_unsigned(splat_low_word(first) & (low ^ splat(-1)), 31);
    I32 left = low + keys[0], right = splat_low_word(first >> 32U) + carry + keys[1];
    TORSHQ_UNROLL
    for (int turn = 0; turn < 13; ++turn) {
      left = left + right;
      right = rotate_left(right, kRotations[turn % 8]) ^ left;
      if (turn % 4 == 3) {
        left = left + keys[(turn / 4 + 1) % 3];
        right = right + keys[(turn / 4 + 2) % 3] + splat(turn / 4 + 1);
      }
    }
    store_up_to(static_cast<float*>(out) + at, to_float(shift_right_unsigned(left, 8)) * splat(0x1p-24F), count - at);
  }
}

template <DType kType>
MapLoop conversion_loop(MapConversion conversion) {
  constexpr DType kStored = dtype_size(kType) == 1 ? DType::u8 : kType;
  if (conversion == MapConversion::load) return vector_loop<Conversion<kType, DType::f32, DType::f32>>;
  if (conversion == MapConversion::store) return vector_loop<Conversion<DType::f32, DType::f32, kStored>>;
  return vector_loop<Conversion<DType::f32, kType, DType::f32>>;
}

MapLoop find_conversion_loop(MapConversion conversion, DType type) {
  switch (type) {
    case DType::f32: return conversion_loop<DType::f32>(conversion);
    case DType::f16: return conversion_loop<DType::f16>(conversion);
    case DType::bf16: return conversion_loop<DType::bf16>(conversion);
    case DType::i8: return conversion_loop<DType::i8>(conversion);
    case DType::u8: return conversion_loop<DType::u8>(conversion);
    case DType::boolean: return conversion_loop<DType::boolean>(conversion);
    default: return nullptr;
  }
}

template <Opcode kFirst, Opcode kSecond>
MapLoop ordered_pair_loop(bool swapped) {
  return swapped ? vector_loop<TwoInstructions<kFirst, kSecond, true>>
                 : vector_loop<TwoInstructions<kFirst, kSecond, false>>;
}

template <Opcode kFirst>
MapLoop arithmetic_pair_loop(Opcode second, bool swapped) {
  switch (second) {
    case Opcode::add: return vector_loop<TwoInstructions<kFirst, Opcode::add, false>>;
    case Opcode::mul: return vector_loop<TwoInstructions<kFirst, Opcode::mul, false>>;
    case Opcode::sub: return ordered_pair_loop<kFirst, Opcode::sub>(swapped);
    default: return nullptr;
  }
}

MapLoop find_paired_loop(Opcode first, Opcode second, bool swapped) {
  if (first == Opcode::sub) return arithmetic_pair_loop<Opcode::sub>(second, swapped);
  if (first == Opcode::mul) return arithmetic_pair_loop<Opcode::mul>(second, swapped);
  if (second != Opcode::select) return nullptr;
  if (first == Opcode::less) return ordered_pair_loop<Opcode::less, Opcode::select>(swapped);
  return first == Opcode::less_equal ? ordered_pair_loop<Opcode::less_equal, Opcode::select>(swapped) : nullptr;
}

// Null for what has no vector loop.
MapLoop find_vector_loop(Opcode opcode, DType type) {
#define TORSHQ_LOOP(name) \
  case Opcode::name: return vector_loop<OneInstruction<Opcode::name>>
  switch (opcode) {
    case Opcode::cast: return find_conversion_loop(MapConversion::cast, type);
    case Opcode::exp: return bundled_loop<Opcode::exp>;
    case Opcode::tanh: return bundled_loop<Opcode::tanh>;
    case Opcode::sigmoid: return bundled_loop<Opcode::sigmoid>;
    case Opcode::gelu: return bundled_loop<Opcode::gelu>;
    case Opcode::gelu_tanh: return bundled_loop<Opcode::gelu_tanh>;
    case Opcode::silu: return bundled_loop<Opcode::silu>;
    case Opcode::uniform:
      return uniform_loop;
      TORSHQ_LOOP(neg);
      TORSHQ_LOOP(abs);
      TORSHQ_LOOP(sign);
      TORSHQ_LOOP(floor);
      TORSHQ_LOOP(ceil);
      TORSHQ_LOOP(round);
      TORSHQ_LOOP(sqrt);
      TORSHQ_LOOP(ceil_pow2);
      TORSHQ_LOOP(clip);
      TORSHQ_LOOP(log);
      TORSHQ_LOOP(log1p);
      TORSHQ_LOOP(expm1);
      TORSHQ_LOOP(sin);
      TORSHQ_LOOP(cos);
      TORSHQ_LOOP(erf);
      TORSHQ_LOOP(hardswish);
      TORSHQ_LOOP(add);
      TORSHQ_LOOP(sub);
      TORSHQ_LOOP(mul);
      TORSHQ_LOOP(div);
      TORSHQ_LOOP(min);
      TORSHQ_LOOP(max);
      TORSHQ_LOOP(equal);
      TORSHQ_LOOP(not_equal);
      TORSHQ_LOOP(less);
      TORSHQ_LOOP(less_equal);
      TORSHQ_LOOP(select);
      TORSHQ_LOOP(scale_shift);
      TORSHQ_LOOP(quantize);
      TORSHQ_LOOP(fake_quantize);
      TORSHQ_LOOP(in_code_range);
    default: return nullptr;
  }
#undef TORSHQ_LOOP
}

// ---- Folds ----

// Element i goes to partial result i % kMostLanes, and those are then folded by halves, whatever the vectors' width.
template <Opcode kOpcode>
void fold_vector_rows(void* out, const void* in, int rows, int length) {
  constexpr int kParts = kMostLanes / kLanes;
  const F32 neutral = splat(kOpcode == Opcode::add   ? 0.0F
                            : kOpcode == Opcode::mul ? 1.0F
                            : kOpcode == Opcode::min ? kInfiniteFloat
                                                     : -kInfiniteFloat);
  for (int row = 0; row < rows; ++row) {
    const float* from = static_cast<const float*>(in) + row * length;
    F32 parts[kParts];
    TORSHQ_UNROLL
    for (F32& part : parts) part = neutral;
    for (int at = 0; at < length; at += kMostLanes) {
      TORSHQ_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int left = length - at - part * kLanes;
        if (left <= 0) break;
        const F32 next = padded(load_up_to(from + at + part * kLanes, left), left, neutral);
        parts[part] = compute_lanes<kOpcode>(parts[part], next, next, next, next);
      }
    }
    TORSHQ_UNROLL
    for (int half = kParts / 2; half > 0; half /= 2) {
      for (int part = 0; part < half; ++part)
        parts[part] = compute_lanes<kOpcode>(parts[part], parts[part + half], neutral, neutral, neutral);
    }
    F32 folded = parts[0];
    TORSHQ_UNROLL
    for (int half = kLanes / 2; half > 0; half /= 2)
      folded = compute_lanes<kOpcode>(folded, swap_lanes(folded, half), neutral, neutral, neutral);
    static_cast<float*>(out)[row] = first_lane(folded);
  }
}

RowFoldLoop find_row_fold_loop(Fold fold) {
  switch (fold) {
    case Fold::sum: return fold_vector_rows<Opcode::add>;
    case Fold::product: return fold_vector_rows<Opcode::mul>;
    case Fold::min: return fold_vector_rows<Opcode::min>;
    default: return fold_vector_rows<Opcode::max>;
  }
}

void add_widened(double* totals, const float* terms, int count, int period) {
  for (; count > 0; count -= period, terms += period) {
    const int length = std::min(count, period);
    int at = 0;
#if defined(TORSHQ_IN_AVX512)
    for (; at + 8 <= length; at += 8)
      _mm512_storeu_pd(totals + at, _mm512_add_pd(_mm512_loadu_pd(totals + at),
                                                  _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(terms + at))));
#elif defined(TORSHQ_IN_AVX2)
    for (; at + 4 <= length; at += 4)
      _mm256_storeu_pd(totals + at,
                       _mm256_add_pd(_mm256_loadu_pd(totals + at), _mm256_cvtps_pd(_mm_loadu_ps(terms + at))));
#else
    for (; at + kLanes <= length; at += kLanes) {  // the fixed length lets the compiler vectorize it
      for (int lane = 0; lane < kLanes; ++lane) (totals + at)[lane] += static_cast<double>((terms + at)[lane]);
    }
#endif
    for (; at < length; ++at) totals[at] += static_cast<double>(terms[at]);
  }
}

void narrow_all(float* out, const double* in, int count) {
  int at = 0;
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  for (; at + 4 <= count; at += 4) _mm_storeu_ps(out + at, _mm256_cvtpd_ps(_mm256_loadu_pd(in + at)));
#endif
  for (; at < count; ++at) out[at] = static_cast<float>(in[at]);
}

}  // namespace
