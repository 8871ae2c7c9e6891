// Device code for packed weights and integer layers.
#pragma once

namespace torshq::detail::gpu {

// Sixteen bytes of a row hold 8 / kBits planes of 16 codes: byte b has code b of each, the first plane in the lowest
// bits. A shift and a mask then turn a word into four codes in the places where the tensor cores want them.
inline constexpr char kPackedCode[] = R"cuda(
constexpr u32 kOnes = 0x01010101;

struct alignas(8) Group {
  f32 scale;
  int sum;  // of its codes
};

template <int kBits, bool kGrouped>
struct Packed {
  u8* first;
  u64 rows, layer_rows, depth, row_words, groups, codes_at, groups_at, zeros_at;
  Divisor group_size;
  static constexpr int bits = kBits, planes = 8 / kBits, raise = kBits == 1 ? 6 : 8 - kBits;
  static constexpr bool grouped = kGrouped;

  u32& has_zeros() const { return *reinterpret_cast<u32*>(first); }
  u32* words(u32 row) const { return reinterpret_cast<u32*>(first + codes_at) + row * row_words; }
  Group& group(u32 row, u32 number) const { return reinterpret_cast<Group*>(first + groups_at)[number * rows + row]; }
  f32& scale(u32 row, u32 number) const { return group(row, number).scale; }
  int& zero(u32 row) const { return reinterpret_cast<int*>(first + zeros_at)[row]; }

  static u32 depth_of(u32 word, u32 plane) { return (word / 4 * planes + plane) * 16 + word % 4 * 4; }
  static u32 field(int code) { return kBits == 1 ? code < 0 : code & ((1 << kBits) - 1); }
  // Four codes as signed bytes, times 2^raise: at the top of a byte, a code needs no extension of its sign.
  static u32 raised(u32 word, u32 plane) {
    return (word << (8 - kBits - plane * kBits) & (0xFF00u >> kBits & 0xFF) * kOnes) | (kBits == 1 ? 0x40 * kOnes : 0);
  }
  u32 quad(u32 row, u32 number) const {
    return raised(words(row)[number / (4 * planes) * 4 + number % 4], number / 4 % planes);
  }
  int code(u32 row, u32 k) const { return i8(quad(row, k / 4) >> (k % 4 * 8)) >> raise; }
  f32 value(u32 row, u32 k, int code) const {
    return kGrouped ? code * scale(row, k / group_size) : (code - zero(row)) * scale(row, 0);
  }
  // How a weight-only layer takes its codes and scales.
  static constexpr f32 kCodeWorth = kBits == 1 ? 0.5f : 1.0f;
  f32 piece_scale(u32 row, u32 number) const { return scale(row, number) / kCodeWorth; }

  // As a factor.
  Spot at_row(u32 layer, u32 row) const { return {0, row < layer_rows ? int(layer * layer_rows + row) : -1, 0}; }
  Spot at_depth(u32, u32 k) const { return {0, 0, int(k)}; }
  bool holds(Spot spot) const { return spot.y >= 0 && u32(spot.x) < u32(depth); }
};

// Without their scales.
template <int kCount, int kBits, bool kGrouped>
inline Pack<f32, kCount> values_at(const Packed<kBits, kGrouped>& weights, Spot spot) {
  Pack<f32, kCount> values = {};
  if (weights.holds(spot)) {
    const u32 row = spot.y, k = spot.x, codes = weights.quad(row, k / 4) >> (kCount == 4 ? 0 : k % 4 * 8);
    const int zero = kGrouped ? 0 : weights.zero(row);
    for (int i = 0; i < kCount; ++i) values.at[i] = ((i8(codes >> 8 * i) >> weights.raise) - zero) * weights.kCodeWorth;
  }
  return values;
}
)cuda";

// A warp for each row.
inline constexpr char kPackCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  const u32 row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= w.rows) return;
  const i8* codes = p.codes + row * w.depth;
  for (u32 word = lane; word < w.row_words; word += 32) {
    u32 bits = 0;
    for (u32 place = 0; place < 4 * w.planes; ++place) {
      const u32 plane = place / 4, byte = place % 4, k = w.depth_of(word, plane) + byte;
      if (k < w.depth) bits |= w.field(codes[k]) << (8 * byte + plane * w.bits);
    }
    w.words(row)[word] = bits;
  }
  for (u32 group = 0; group < w.groups; ++group) {
    int sum = 0;
    const u64 first = group * w.group_size.value, last = min(first + w.group_size.value, w.depth);
    for (u64 k = first + lane; k < last; k += 32) sum += codes[k];
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (lane == 0) w.group(row, group) = {p.scales[row * w.groups + group], sum};
  }
  if (lane == 0) w.zero(row) = p.has_zeros ? int(p.zeros[row]) : 0;
  if (lane == 0 && row == 0) w.has_zeros() = p.has_zeros;
}
)cuda";

inline constexpr char kUnpackCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  Index line = thread_number<Index>();
  const Index k = peel(line, p.line_length);
  if (line >= p.lines) return;
  const u64 row = p.has_chosen ? i64(p.chosen[line]) : line;
  const bool real = row < w.rows;
  if (p.has_codes && k < w.depth) p.codes[line * w.depth + k] = real ? w.code(row, k) : 0;
  if (p.has_values && k < w.depth) p.values[line * w.depth + k] = real ? w.value(row, k, w.code(row, k)) : 0.0f;
  if (p.has_scales && k < w.groups) p.scales[line * w.groups + k] = real ? w.scale(row, k) : 0.0f;
  if (p.has_zeros && k == 0) p.zeros[line] = real ? w.zero(row) : 0;
}
)cuda";

// The scale and zero point of a row of x.
inline constexpr char kSampleCode[] = R"cuda(
inline u32 sample_of(const Arguments& p, u32 row) { return kPerSample ? min(row, u32(p.rows) - 1) / p.sample_rows : 0; }
inline f32 x_scale(const Arguments& p, u32 row) { return p.x_scale[sample_of(p, row) * p.x_scale_stride]; }
inline int x_zero(const Arguments& p, u32 row) {
  return p.has_x_zero ? int(p.x_zero[sample_of(p, row) * p.x_zero_stride]) : 0;
}
)cuda";

// The definition itself, for what the tiles do not cover.
inline constexpr char kIntegerCellCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Cell cell(p);
  if (cell.row >= p.rows) return;
  const Spot row = p.a.at_row(cell.layer, cell.row);
  const int zero = x_zero(p, cell.row), weight_zero = p.b.zero(cell.channel);
  const auto sum_of = [&](u32 group) {
    i64 sum = 0;
    const u32 first = group * p.b.group_size.value, last = min(u64(p.depth), first + p.b.group_size.value);
    for (u32 k = first; k < last; ++k) {
      const Spot spot = row + p.a.at_depth(cell.layer, k);
      if (p.a.holds(spot)) sum += (*p.a.address(spot) - zero) * (p.b.code(cell.channel, k) - weight_zero);
    }
    return f32(sum);
  };
  f32 product = 0;
  if (p.b.grouped) {
    for (u32 group = 0; group < p.b.groups; ++group) product += sum_of(group) * p.b.scale(cell.channel, group);
    product *= x_scale(p, cell.row);
  } else {
    product = sum_of(0) * (x_scale(p, cell.row) * p.b.scale(cell.channel, 0));
  }
  Epilogue(p, cell.channel).write(p, cell.place, {{product}});
}
)cuda";

// For a small layer on a few rows: a warp for each result, whose threads share the runs of 16 codes, or the groups.
inline constexpr char kIntegerDotCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Cell cell(p);
  if (cell.row >= p.rows) return;
  const u8* x = p.a.address(p.a.at_row(0, cell.row));
  const int zero = x_zero(p, cell.row), weight_zero = p.b.grouped ? 0 : p.b.zero(cell.channel);
  const auto sum_of = [&](u32 first, u32 last, u32 step) {
    u32 sum = 0;
    #pragma unroll 4
    for (u32 k = first; k < last; k += step) {
      const auto quads = load<4, true>(reinterpret_cast<const u32*>(x + k));
      int products = 0, x_sum = -16 * zero;
      for (int i = 0; i < 4; ++i) {
        products = dot_codes(quads.at[i], p.b.quad(cell.channel, k / 16 * 4 + i), products);
        x_sum = dot_codes(quads.at[i], kOnes, x_sum);
      }
      sum += (products >> p.b.raise) - weight_zero * x_sum;
    }
    return sum;
  };
  f32 product = 0;
  if (p.b.grouped) {
    const u32 groups = p.b.groups, size = p.b.group_size.value;
    for (u32 first = 0; first < groups; first += kLanes) {
      const u32 group = min(first + cell.lane, groups - 1);
      const u32 last = min((group + 1) * size, u32(p.depth));
      const int sum = sum_of(group * size, last, 16) - zero * p.b.group(cell.channel, group).sum;
      const f32 term = f32(sum) * p.b.scale(cell.channel, group);
      for (u32 lane = 0; lane < kLanes; ++lane) {
        const f32 next = __shfl_sync(kWholeWarp, term, lane);
        if (first + lane < groups) product += next;
      }
    }
    product *= x_scale(p, cell.row);
  } else {
    const Group whole = p.b.group(cell.channel, 0);
    const int sum = sum_of_lanes<kLanes>(sum_of(cell.lane * 16, p.depth, kLanes * 16)) - zero * whole.sum;
    product = f32(sum) * (x_scale(p, cell.row) * whole.scale);
  }
  if (cell.lane == 0) Epilogue(p, cell.channel).write(p, cell.place, {{product}});
}
)cuda";

// A convolution of short depth. A thread keeps the weights of kWidth channels, and takes runs of kRun pixels of a row,
// which share most of their windows. The channels have the same kInputs inputs, or with kDepthwise one each.
inline constexpr char kWindowCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kLine = Across::size * kInputs, kDepth = Down::size * kLine, kQuads = (kDepth + 3) / 4;
  constexpr int kStep = Across::stride * kInputs, kColumns = (kRun - 1) * kStep + kLine;
  Index team = thread_number<Index>();
  const u32 channel = peel(team, p.team_size) * kWidth, width = p.a.grid_width.value;
  if (team >= p.teams) return;
  u32 weights[kWidth][kQuads];
  #pragma unroll
  for (int i = 0; i < kWidth * kQuads; ++i) {
    weights[i / kQuads][i % kQuads] = p.b.quad(channel + i / kQuads, i % kQuads);
  }
  const auto groups = load<kWidth, true>(&p.b.group(channel, 0));
  const auto weight_zeros = load<kWidth, true>(&p.b.zero(channel));
  const bool has_zeros = p.b.has_zeros();
  const Epilogue epilogue(p, channel);

  for (u32 number = team; number < p.runs; number += p.teams) {
    u32 line = number;
    const u32 x = peel(line, p.line_runs) * kRun, pixel = line * width + x;
    const int zero = x_zero(p, pixel);
    const f32 scale = x_scale(p, pixel);
    const Spot corner = p.a.at_row(channel / p.columns, pixel);
    u32 window[Down::size][kColumns];
    #pragma unroll
    for (int i = 0; i < Down::size * kColumns; ++i) {
      const int y = i / kColumns, column = i % kColumns;
      const Spot spot = corner + p.a.spot(0, y * Down::dilation, column / kInputs * Across::dilation, true);
      const u8* const codes = p.a.address(spot) + column % kInputs;
      const u32* const four = reinterpret_cast<const u32*>(codes);
      window[y][column] = !p.a.holds(spot) ? zero * kOnes : kDepthwise && kWidth == 4 ? *four : *codes;
    }
    #pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const auto tap = [&](int k) { return k < kDepth ? window[k / kLine][k % kLine + j * kStep] : 0; };
      // Channel i's codes at four depths are gathered into a word, for one instruction to multiply.
      const auto dot = [&](int i, auto factor) {
        const int byte = kDepthwise ? i : 0;
        const auto pair = [&](int k) { return __byte_perm(tap(k), tap(k + 1), byte < 2 ? 0x5140 : 0x7362); };
        int sum = 0;
        #pragma unroll
        for (int q = 0; q < kQuads; ++q) {
          sum = dot_codes(__byte_perm(pair(4 * q), pair(4 * q + 2), byte % 2 ? 0x7632 : 0x5410), factor(q), sum);
        }
        return sum;
      };
      int sums[kWidth];
      #pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        sums[i] = (dot(i, [&](int q) { return weights[i][q]; }) >> p.b.raise) - zero * groups.at[i].sum;
      }
      #pragma unroll
      for (int i = 0; has_zeros && i < kWidth; ++i) {
        sums[i] -= weight_zeros.at[i] * (dot(i, [](int) { return kOnes; }) - kDepth * zero);
      }
      Pack<f32, kWidth> product;
      for (int i = 0; i < kWidth; ++i) product.at[i] = f32(sums[i]) * (scale * groups.at[i].scale);
      if (x + j < width) epilogue.write(p, p.row_place(Index(pixel + j)) + channel, product);
    }
  }
}
)cuda";

// A weight-only layer on a few rows. A block takes kRows rows and kColumns channels. In each turn its threads sum
// kSeats pieces of each channel, reading kRun codes at once, and then one thread for each result adds those in order.
inline constexpr char kWeightDotCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kSeats = kThreads / kColumns;
  __shared__ f32 of_piece[kRows + 1][kSeats][kColumns];  // the sums, and then the scales
  const auto& w = p.b;
  u32 part = blockIdx.x;
  const u32 across = threadIdx.x % kColumns, seat = threadIdx.x / kColumns;
  const u32 own = peel(part, p.column_parts) * kColumns + across, row = part * kRows;
  const u32 last_row = p.rows - 1, column = min(own, u32(p.columns.value) - 1), group_size = w.group_size.value;
  // A raised code, offset by 128, becomes the lowest byte of a float in which it counts as what it is worth.
  constexpr u32 kCarrier = (150 - decltype(p.b)::raise - (decltype(p.b)::bits == 1)) << 23;
  const f32 offset = __uint_as_float(kCarrier + 128) + w.zero(column) * w.kCodeWorth;
  f32 total = 0;
  for (u32 before = 0; before < p.pieces; before += kSeats) {
    u32 group = min(before + seat, u32(p.pieces) - 1);
    const u32 within = peel(group, p.group_pieces) * kPiece, first = group * group_size + within;
    const u32 last = before + seat < p.pieces ? min(first + min(group_size - within, u32(kPiece)), u32(p.depth)) : first;
    const f32 scale = w.piece_scale(column, group);
    f32 sums[kRows] = {};
    #pragma unroll kRunsAtOnce
    for (u32 k = first; k < last; k += kRun) {
      constexpr int kTaken = kRun > 1 ? 4 : 1;
      Pack<u32, 4> words;
      if (kRun > 4) words = load<4, true>(w.words(column) + k / kRun * 4);
      #pragma unroll
      for (int number = 0; number < kRun / kTaken; ++number) {
        if (kRun > 4 && kRagged && k + 4 * number >= last) break;
        const u32 raised = kRun > 4 ? w.raised(words.at[number % 4], number / 4) : w.quad(column, k / 4);
        const u32 quad = (raised ^ 0x80 * kOnes) >> (kRun > 1 ? 0 : k % 4 * 8);
        #pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const f32* const line = p.a.first + min(row + r, last_row) * p.depth;
          const auto x = load<kTaken, kRunsOfA == kAlongDepth>(line + k + 4 * number);
          for (int i = 0; i < kTaken; ++i) {
            sums[r] = fmaf(x.at[i], __uint_as_float(__byte_perm(quad, kCarrier, 0x7650 + i)) - offset, sums[r]);
          }
        }
      }
    }
    __syncthreads();
    for (int r = 0; r < kRows; ++r) of_piece[r][seat][across] = sums[r];
    of_piece[kRows][seat][across] = scale;
    __syncthreads();
    if (seat >= kRows) continue;
    #pragma unroll
    for (int piece = 0; piece < kSeats; ++piece) {
      if (before + piece < p.pieces) total = fmaf(of_piece[seat][piece][across], of_piece[kRows][piece][across], total);
    }
  }
  if (seat >= kRows || row + seat > last_row || own != column) return;
  Epilogue(p, column).write(p, p.row_place(Index(row + seat)) + column, {{total}});
}
)cuda";

// The cores multiply the codes as they are, and the zero points are taken out afterwards:
//   sum((x - zx) (w - zw)) = sum(x w) - zx sum(w) - zw (sum(x) - depth zx)
// With kOverlap, one turn's products may still run while the next one's start.
// Tiles are copied kAhead turns before they are multiplied. A stage holds kSpans tiles of x, each 128 deep, the codes
// for all of them, still packed, and with groups a Group for each column and each kPeriod of the depth.
inline constexpr char kIntegerTileCode[] = R"cuda(
using Weights = decltype(Arguments::b);
constexpr bool kLate = kWarpgroups && kSwapped;
constexpr int kTileDepth = 128 * kSpans, kAhead = kStages - 1 - kOverlap;
constexpr int kCodeChunks = kTileDepth / 16 / Weights::planes, kCodesAt = kRows * kTileDepth;
constexpr int kGroupsAt = kCodesAt + kColumns * kCodeChunks * 16;

// As chunk_offset, for rows of any length.
inline u32 code_offset(u32 column, u32 chunk) {
  constexpr u32 kMixed = kCodeChunks < 8 ? kCodeChunks : 8;
  return kCodesAt + (column * kCodeChunks + (chunk ^ column * kMixed / 8 % kMixed)) * 16;
}
template <class T> inline T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared + offset); }

// Writes zeros, and reads nothing, unless it is `real`.
template <class T>
inline void copy(u32 offset, const T* source, bool real) {
  const u32 target = shared_address(offset), bytes = real ? sizeof(T) : 0;
  const u64 address = __cvta_generic_to_global(source);
  if constexpr (!kAsynchronous) {
    shared_at<T>(offset) = real ? *source : T{};
  } else if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(target), "l"(address), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(target), "l"(address), "r"(bytes), "n"(sizeof(T)) : "memory");
  }
}

// Deals out kLines lines of kLength things, so that a thread has the same place in each of its lines.
template <int kLines, int kLength>
struct Deal {
  static constexpr int kPasses = (kLines * kLength + kThreads - 1) / kThreads;
  static u32 place() { return threadIdx.x % kLength; }
  // The line is given in two parts. The second is a constant multiple of 8, which changes no swizzle.
  template <class Visit>
  __forceinline__ static void each(Visit visit) {
    #pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 line = threadIdx.x / kLength, further = pass * (kThreads / kLength);
      if (kLines * kLength >= kThreads || line < kLines) visit(pass, line + further % 8, further / 8 * 8);
    }
  }
};

struct Copier {
  using X = Deal<kRows, 8 * kSpans>;
  Spot rows[X::kPasses];
  u32 zeros[X::kPasses];

  __forceinline__ Copier(const Arguments& p, const Tile& tile) {
    X::each([&](int pass, u32 line, u32 further) {
      rows[pass] = p.a.at_row(tile.layer, tile.row + line + further);
      zeros[pass] = kPadded ? x_zero(p, tile.row + line + further) : 0;
    });
  }

  // Padding is the zero point, and what lies past the depth is 0. Neighbouring threads take neighbouring pieces, since
  // a short depth would otherwise idle most of them.
  __forceinline__ void copy_x(const Arguments& p, const Tile& tile, u32 stage, u32 first) const {
    using Piece = Pack<u32, kPieceBytes / 4>;
    #pragma unroll 1
    for (u32 part = 0; part < 16 / kPieceBytes; ++part) {
      const u32 at = (part * 8 * kSpans + X::place()) * kPieceBytes, k = first + at;
      Piece pieces[X::kPasses] = {};
      if (kRunsOfA != kAlongDepth && k < p.depth) {
        #pragma unroll
        for (int byte = 0; byte < 4; ++byte) {
          const Spot depth = p.a.at_depth(tile.layer, k + byte);
          X::each([&](int pass, u32, u32) {
            const u32 fill = k + byte < p.depth ? zeros[pass] : 0;
            pieces[pass].at[0] |= (p.a.holds(rows[pass] + depth) ? *p.a.address(rows[pass] + depth) : fill) << 8 * byte;
          });
        }
      }
      X::each([&](int pass, u32 line, u32 further) {
        const u32 offset = stage + at / 128 * kRows * 128 + chunk_offset(line, at / 16 % 8) + at % 16 + further * 128;
        if (kRunsOfA == kAlongDepth) {
          const Spot spot = rows[pass] + p.a.at_depth(tile.layer, k);
          const bool real = p.a.holds(spot);
          if (real || !kPadded) return copy(offset, reinterpret_cast<const Piece*>(p.a.address(spot)), real);
          for (u32& word : pieces[pass].at) word = k < p.depth ? zeros[pass] * kOnes : 0;
        }
        shared_at<Piece>(offset) = pieces[pass];
      });
    }
  }

  __forceinline__ void copy_weights(const Arguments& p, const Tile& tile, u32 stage, u32 turn) const {
    using Codes = Deal<kColumns, kCodeChunks>;
    const u32 first = tile.layer * p.layer_channels + tile.column, columns = u32(p.columns.value) - tile.column;
    const u32 chunk = turn * kCodeChunks + Codes::place();
    Codes::each([&](int, u32 line, u32 further) {
      const Chunk* const row = reinterpret_cast<const Chunk*>(p.b.words(first + line)) + further * kRowChunks;
      copy(stage + code_offset(line, Codes::place()) + further * kCodeChunks * 16, row + chunk,
                   line + further < columns && chunk < kRowChunks);
    });
    if constexpr (Weights::grouped) {
      using Groups = Deal<kTileDepth / kPeriod, kColumns>;
      Groups::each([&](int, u32 line, u32 further) {
        const u32 k = turn * kTileDepth + (line + further) * kPeriod, column = Groups::place();
        copy(stage + kGroupsAt + ((line + further) * kColumns + column) * 8,
                   &p.b.group(first + column, k / kGroupSize), column < columns && k < p.depth);
      });
    }
  }

  __forceinline__ void start(const Arguments& p, const Tile& tile, u32 turn) const {
    if (turn * kTileDepth < p.depth) {
      copy_x(p, tile, turn % kStages * kTurnBytes, turn * kTileDepth);
      copy_weights(p, tile, turn % kStages * kTurnBytes, turn);
    }
    if constexpr (kAsynchronous) asm volatile("cp.async.commit_group;" ::: "memory");
  }
  static void await() {
    if constexpr (kAsynchronous) asm volatile("cp.async.wait_group %0;" :: "n"(kAhead - 1) : "memory");
    publish<kOverlap>();
  }
};

// visit(stage, span, depth before it, meanwhile) for each span, once it has arrived. It calls meanwhile() when it has
// started its first product, which is when the next copies start with kLate.
template <class Visit>
__forceinline__ void each_span(const Arguments& p, const Tile& tile, Visit visit) {
  const Copier copier(p, tile);
  #pragma unroll 1
  for (u32 turn = 0; turn < kAhead; ++turn) copier.start(p, tile, turn);
  tile.prefetch(p);
  u32 turn = 0;
  #pragma unroll 1
  do {
    copier.await();
    const auto start = [&](bool now) {
      if (now) copier.start(p, tile, turn + kAhead);
    };
    start(!kLate);
    #pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      visit(turn % kStages * kTurnBytes, span, turn * kTileDepth + span * 128, [&] { start(kLate && span == 0); });
    }
  } while (++turn * kTileDepth < p.depth);
}
)cuda";

// With kSwapped, a warp unpacks the codes of its 16 columns in registers, as the instruction's first factor.
inline constexpr char kSpanCode[] = R"cuda(
struct Span {
  static constexpr int kChunks = kCodeChunks / kSpans;
  u32 x;
  Chunk steps[4];

  __forceinline__ Span(u32 stage, int span) : x(stage + span * kRows * 128) {
    const u32 column = Sums<int>::warp_column() + threadIdx.x % 16;
    Chunk codes;
    #pragma unroll
    for (int step = 0; step < 4; ++step) {
      const u32 chunk = span * kChunks + (2 * step / Weights::planes + threadIdx.x / 16 % 2) % kChunks;
      if (step % Weights::planes == 0) codes = load_fragments(stage + code_offset(column, chunk));
      for (int i = 0; i < 4; ++i) {
        const int plane = 2 * step + i / 2;
        steps[step].at[i] = Weights::raised(codes.at[plane / Weights::planes % 2 * 2 + i % 2], plane % Weights::planes);
        if (kWarpgroups) pin(reinterpret_cast<int&>(steps[step].at[i]));
      }
    }
  }

  // Starts adding the products of x with the raised codes, over [first, last) of the span's depth.
  template <class T>
  __forceinline__ void multiply(Sums<T>& sums, int first, int last) const {
    if constexpr (kWarpgroups) {
      sums.pin_all();
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    }
    Chunk rows[kRows / 8];
    #pragma unroll
    for (int step = first / 32; step * 32 < last; ++step) {
      Chunk codes = steps[step];
      for (int i = 0; i < 4; ++i) {
        if (const int k = step * 32 + i / 2 * 16; k < first || k >= last) codes.at[i] = 0;
      }
      if constexpr (kWarpgroups) {
        wgmma(sums.at[0], codes, tile_descriptor(x) + 2 * step);
      } else {
        #pragma unroll
        for (int j = 0; j < kRows / 8; ++j) {
          const u32 offset = x + chunk_offset(threadIdx.x % 8, step / 2 * 4 + threadIdx.x / 8 % 4) + j * 8 * 128;
          if (step % 2 == 0 || step == first / 32) rows[j] = load_fragments(offset);
          mma(sums.at[0][j], codes, rows[j].at[step % 2 * 2], rows[j].at[step % 2 * 2 + 1]);
        }
      }
    }
    if constexpr (kWarpgroups) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }
  __forceinline__ static void await(Sums<int>& sums) {
    if constexpr (kWarpgroups) {
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      sums.pin_all();
    }
  }
};
)cuda";

inline constexpr char kWholeRowsCode[] = R"cuda(
template <class T>
__forceinline__ void multiply_span(Sums<T>& sums, u32 stage, int span) {
  if constexpr (kSwapped) {
    Span(stage, span).multiply(sums, 0, 128);
  } else {
    #pragma unroll
    for (int step = 0; step < kSteps; ++step) multiply(sums, stage, step);
  }
}

__forceinline__ void run(const Arguments& p) {
  const Tile tile(p);
  const bool sums_x = p.b.has_zeros() && threadIdx.x < kRows;
  int x_sum = 0;
  Sums<int> sums;
  each_span(p, tile, [&](u32 stage, int span, u32, auto meanwhile) {
    multiply_span(sums, stage, span);
    meanwhile();
    for (int chunk = 0; sums_x && chunk < 8; ++chunk) {
      const Chunk codes = chunk_at(stage + span * kRows * 128, threadIdx.x, chunk);
      for (const u32 quad : codes.at) x_sum = dot_codes(quad, kOnes, x_sum);
    }
    if (kSwapped) Span::await(sums);
  });

  struct alignas(16) Row {
    f32 scale;
    u32 zero, centered_sum;
  };
  Row* const rows = reinterpret_cast<Row*>(shared + kRowsAt);
  if (threadIdx.x < kRows) {
    const u32 zero = x_zero(p, tile.row + threadIdx.x);
    rows[threadIdx.x] = {x_scale(p, tile.row + threadIdx.x), zero, x_sum - u32(p.depth) * zero};
  }
  sums.write(p, tile, 0, [&](Index channel) {
    const auto groups = load<kWidth, true>(&p.b.group(channel, 0));
    const auto zeros = load<kWidth, true>(&p.b.zero(channel));
    return [=](u32 r, Pack<int, kWidth> raw) {
      const Row row = rows[r];
      Pack<f32, kWidth> product;
      for (int i = 0; i < kWidth; ++i) {
        const int sum = (raw.at[i] >> Weights::raise) - row.zero * groups.at[i].sum - row.centered_sum * zeros.at[i];
        product.at[i] = f32(sum) * (row.scale * groups.at[i].scale);
      }
      return product;
    };
  });
}
)cuda";

// Groups begin and end at multiples of kPeriod. The sum of a short one stays within 2^22, so it can be added to the
// bits of a float, which spares a conversion and a shift.
inline constexpr char kGroupedRowsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kCarrier = kGroupSize <= 128 ? (150 - Weights::raise) << 23 | 1 << 22 : 0;
  const Tile tile(p);
  Sums<int> sums;
  Sums<f32> totals;
  int zeros[Sums<int>::kAcross][2];
  sums.each([&](int, int j, int e) {
    if (e < 2) zeros[j][e] = x_zero(p, tile.row + sums.row(0, j, e));
  });
  each_span(p, tile, [&](u32 stage, int number, u32 before, auto meanwhile) {
    const Span span(stage, number);
    #pragma unroll
    for (int first = 0; first < 128; first += kPeriod) {
      const u32 k = before + first, line = (number * 128 + first) / kPeriod;
      const bool begins = kGroupSize == kPeriod || k % kGroupSize == 0;
      const bool ends = kGroupSize == kPeriod || (k + kPeriod) % kGroupSize == 0 || k + kPeriod >= p.depth;
      const Group* const own = &shared_at<Group>(stage + kGroupsAt) + line * kColumns + sums.column(0, 0, 0);
      const Group groups[2] = {own[0], own[8]};
      const int offsets[2] = {groups[0].sum * -(1 << Weights::raise), groups[1].sum * -(1 << Weights::raise)};
      if (begins) {
        sums.each([&](int, int j, int e) { sums.at[0][j][e] = kCarrier + zeros[j][e % 2] * offsets[e / 2]; });
      }
      span.multiply(sums, first, first + kPeriod);
      if (first == 0) meanwhile();
      span.await(sums);
      if (!ends) continue;
      sums.each([&](int, int j, int e) {
        const int sum = sums.at[0][j][e];
        const f32 value = kCarrier != 0 ? __int_as_float(sum) - __int_as_float(kCarrier) : f32(sum >> Weights::raise);
        totals.at[0][j][e] += value * groups[e / 2].scale;
      });
    }
  });
  totals.write(p, tile, 0, [&](Index) {
    return [&](u32 r, Pack<f32, kWidth> product) {
      for (f32& each : product.at) each *= x_scale(p, tile.row + r);
      return product;
    };
  });
}
)cuda";

}  // namespace torshq::detail::gpu
