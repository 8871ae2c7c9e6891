// Moving matrices between layouts.
inline void copy_rows(const float* from, f32::Index from_stride, f32::Rows to, f32::Index rows, f32::Index columns) {
  if (from_stride == columns && to.stride == columns) columns *= std::exchange(rows, 1);
  for (; rows > 0; --rows, from += from_stride, to.data += to.stride) {
    if (columns < kLanes) {
      store_first(to.data, load_first(from, static_cast<int>(columns)), static_cast<int>(columns));
      continue;
    }
    // The last vector may overlap the one before it.
    const f32::Index last = columns - kLanes;
    for (f32::Index at = 0; at < last; at += kLanes) store(to.data + at, load(from + at));
    store(to.data + last, load(from + last));
  }
}

inline void add_rows(const float* from, f32::Index from_stride, f32::Rows to, f32::Index rows, f32::Index columns) {
  for (; rows > 0; --rows, from += from_stride, to.data += to.stride) {
    for (f32::Index at = 0; at < columns; at += kLanes) store(to.data + at, load(to.data + at) + load(from + at));
  }
}

inline void pack_adjacent_columns(const f32::Right from, const f32::Panels to, f32::Index depth, f32::Index columns) {
  for (f32::Index k = 0; k < depth; ++k) {
    const float* const source = from.data + from.steps[k];
    float* target = to.data + k * to.step;
    f32::Index column = 0;
    for (; column + kPanelColumns <= columns; column += kPanelColumns, target += to.panel_stride) {
      TORSHQ_UNROLL
      for (int at = 0; at < kPanelColumns; at += kLanes) store(target + at, load(source + column + at));
    }
    for (; column < columns; column += kLanes, target += kLanes) {
      store(target, load_first(source + column, lanes_for(columns - column)));
    }
  }
}

// Whole squares of an operand that is contiguous along k.
inline void pack_squares(const f32::Right from, const f32::Panels to, f32::Index depth, f32::Index columns) {
  for (f32::Index column = 0; column < columns; column += kLanes) {
    float* target = panel_column(to, column);
    for (f32::Index k = 0; k < depth; k += kLanes) {
      const float* source = from.data + from.steps[0] + column * from.column_stride + k;
      F32 square[kLanes];
      TORSHQ_UNROLL
      for (int row = 0; row < kLanes; ++row, source += from.column_stride) square[row] = load(source);
      transpose(square);
      TORSHQ_UNROLL
      for (int row = 0; row < kLanes; ++row, target += to.step) store(target, square[row]);
    }
  }
}

// Any operand. Steps that lie within one vector of the first, such as a filter's taps, are transposed together.
TORSHQ_NOINLINE inline void pack_runs(const f32::Right from, const f32::Panels to, f32::IndexRange depth,
                                      f32::IndexRange columns) {
  for (f32::Index k = depth.first, end = k; k < depth.end(); k = end) {
    const f32::Index first = from.steps[k];
    for (++end; end < depth.end() && from.steps[end] > from.steps[end - 1] && from.steps[end] < first + kLanes;) ++end;
    const int span = static_cast<int>(from.steps[end - 1] - first) + 1;
    for (f32::Index column = columns.first; column < columns.end(); column += kLanes) {
      const int count = lanes_for(columns.end() - column);
      const float* const source = from.data + first + column * from.column_stride;
      float* const target = panel_column(to, column);
      if (span == 1) {
        store(target + k * to.step, splat(0.0F));
        for (int lane = 0; lane < count; ++lane) target[k * to.step + lane] = source[lane * from.column_stride];
        continue;
      }
      F32 square[kLanes];
      TORSHQ_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        square[row] = row < count ? load_first(source + row * from.column_stride, span) : splat(0.0F);
      }
      transpose(square);
      for (f32::Index at = k; at < end; ++at) store(target + at * to.step, square[from.steps[at] - first]);
    }
  }
}

inline void pack_panels(const f32::Right& from, const f32::Panels& to, f32::Index depth, f32::Index columns) {
  if (from.column_stride == 1) return pack_adjacent_columns(from, to, depth, columns);
  f32::Index contiguous = 0;
  while (contiguous < depth && from.steps[contiguous] == from.steps[0] + contiguous) ++contiguous;
  const f32::Index square_depth = contiguous / kLanes * kLanes, square_columns = columns / kLanes * kLanes;
  if (square_depth > 0) pack_squares(from, to, square_depth, square_columns);
  if (square_columns < columns) pack_runs(from, to, {0, square_depth}, {square_columns, columns - square_columns});
  pack_runs(from, to, {square_depth, depth - square_depth}, {0, columns});
}
