namespace {

// Floats in registers. Only the last vector may be partly in use.
template <int kVectors>
struct DirectStrip {
  TORSHQ_INLINE void read(const void* from, int count) {
    TORSHQ_UNROLL
    for (int part = 0; part < kVectors; ++part)
      parts[part] = load_up_to(static_cast<const float*>(from) + part * kLanes, left(part, count));
  }
  TORSHQ_INLINE void write(void* to, int count) const {
    TORSHQ_UNROLL
    for (int part = 0; part < kVectors; ++part)
      store_up_to(static_cast<float*>(to) + part * kLanes, parts[part], left(part, count));
  }
  TORSHQ_INLINE void add_products(float factor, const float* weights) {
    TORSHQ_UNROLL
    for (int part = 0; part < kVectors; ++part)
      parts[part] = mul_add(splat(factor), load(weights + part * kLanes), parts[part]);
  }
  static TORSHQ_INLINE int left(int part, int count) { return part + 1 < kVectors ? kLanes : count - part * kLanes; }

  F32 parts[kVectors];
};

template <CellWork kWork, int kVectors>
TORSHQ_INLINE void direct_apply(DirectStrip<kVectors>& held, const DirectCall& call, int count) {
  if (!call.is_held) held.read(call.operands[1], count);
  DirectStrip<kVectors> other = held;
  if (kWork >= CellWork::add && kWork <= CellWork::mul) other.read(call.operands[2], count);
  TORSHQ_UNROLL
  for (int part = 0; part < kVectors; ++part) {
    F32& a = held.parts[part];
    if constexpr (kWork == CellWork::add) a = a + other.parts[part];
    if constexpr (kWork == CellWork::sub) a = a - other.parts[part];
    if constexpr (kWork == CellWork::mul) a = a * other.parts[part];
    if constexpr (kWork == CellWork::clip) a = clip(a, splat(call.settings.lo), splat(call.settings.hi));
    if constexpr (kWork == CellWork::tanh) a = tanh(a);
    if constexpr (kWork == CellWork::sigmoid) a = sigmoid(a);
  }
  held.write(call.operands[0], count);
}

// The row of the ring that a cursor names, or null if it has none such.
TORSHQ_INLINE float* direct_row(const DirectCall& call, void* ring, int cursor, int width) {
  const std::int32_t row = static_cast<const std::int32_t*>(call.operands[2])[cursor];
  return row >= 0 && row < call.length ? static_cast<float*>(ring) + std::ptrdiff_t{row} * width : nullptr;
}

// One row times some columns of a matrix, each element as one chain. Then the bias and the term. False for a bad
// cursor.
template <int kVectors>
TORSHQ_INLINE bool direct_columns(DirectStrip<kVectors>& sums, const DirectCall& call, int first, int stride) {
  constexpr int kRun = kIsa == Isa::portable || kVectors > 4 ? 1 : kVectors > 1 ? 4 : 8;
  const float* weights = static_cast<const float*>(call.operands[3]) + first;
  TORSHQ_UNROLL
  for (F32& sum : sums.parts) sum = zeros();
  for (int cursor = 0; cursor < call.cursors; ++cursor) {
    const float* x = call.operands[2] != nullptr ? direct_row(call, call.operands[1], cursor, call.depth)
                                                 : static_cast<const float*>(call.operands[1]);
    if (x == nullptr) return false;
    const float* const end = x + call.depth;
    for (; end - x >= kRun; x += kRun, weights += kRun * stride) {
      TORSHQ_UNROLL
      for (int k = 0; k < kRun; ++k) sums.add_products(x[k], weights + k * stride);
    }
    for (; x != end; ++x, weights += stride) sums.add_products(*x, weights);
  }
  TORSHQ_UNROLL
  for (int part = 0; part < kVectors; ++part) sums.parts[part] = sums.parts[part] + load(weights + part * kLanes);
  if (call.operands[4] != nullptr) {
    DirectStrip<kVectors> terms;
    terms.read(static_cast<const float*>(call.operands[4]) + first, call.count - first);
    TORSHQ_UNROLL
    for (int part = 0; part < kVectors; ++part) sums.parts[part] = sums.parts[part] + terms.parts[part];
  }
  sums.write(static_cast<float*>(call.operands[0]) + first, call.count - first);
  return true;
}

const DirectCall* direct_product(const DirectCall* call) {
  DirectStrip<8> many;
  DirectStrip<2> two;
  DirectStrip<1> one;
  for (int first = 0; first < call->count;) {
    const int left = call->count - first, vectors = left > 7 * kLanes ? 8 : left > kLanes ? 2 : 1;
    if (!(vectors == 8   ? direct_columns(many, *call, first, call->stride)
          : vectors == 2 ? direct_columns(two, *call, first, call->stride)
                         : direct_columns(one, *call, first, call->stride))) {
      return call;
    }
    first += vectors * kLanes;
  }
  return call + 1;
}

const DirectCall* direct_rows(const DirectCall* call) {
  const bool writes = call->work == CellWork::write_row;
  for (int cursor = 0; cursor < call->cursors; ++cursor) {
    float* const row = direct_row(*call, call->operands[writes ? 0 : 1], cursor, call->count);
    if (row == nullptr) return call;
    float* const other = static_cast<float*>(call->operands[writes ? 1 : 0]) + cursor * call->count;
    for (int at = 0, left = call->count; left > 0; at += kLanes, left -= kLanes)
      store_up_to((writes ? row : other) + at, load_up_to((writes ? other : row) + at, left), left);
  }
  return call + 1;
}

template <int kVectors>
const DirectCall* direct_cell(const DirectCall* call) {
  constexpr int kStride = (kVectors * kLanes + kMostLanes - 1) / kMostLanes * kMostLanes;
  const int count = call->count;
  DirectStrip<kVectors> held = {};
  for (;; ++call) {
    switch (call->work) {
      case CellWork::add: direct_apply<CellWork::add>(held, *call, count); break;
      case CellWork::sub: direct_apply<CellWork::sub>(held, *call, count); break;
      case CellWork::mul: direct_apply<CellWork::mul>(held, *call, count); break;
      case CellWork::clip: direct_apply<CellWork::clip>(held, *call, count); break;
      case CellWork::tanh: direct_apply<CellWork::tanh>(held, *call, count); break;
      case CellWork::sigmoid: direct_apply<CellWork::sigmoid>(held, *call, count); break;
      case CellWork::product:
        if (!direct_columns(held, *call, 0, kStride)) return call;
        break;
      case CellWork::write_row: {
        float* const row = direct_row(*call, call->operands[0], 0, count);
        if (row == nullptr) return call;
        if (!call->is_held) held.read(call->operands[1], count);
        held.write(row, count);
        break;
      }
      default: direct_apply<CellWork::copy>(held, *call, count);
    }
    if (call->ends_cell) return call + 1;
  }
}

// Null if that many floats are too many. Portable arithmetic is too slow to gain from a cell.
DirectRoutine find_direct_cell([[maybe_unused]] int count) {
#if !defined(TORSHQ_IN_PORTABLE)
  constexpr DirectRoutine kCells[] = {direct_cell<1>, direct_cell<2>, direct_cell<3>, direct_cell<4>};
  if (count > 0 && count <= 4 * kLanes) return kCells[(count - 1) / kLanes];
#endif
  return nullptr;
}

}  // namespace
