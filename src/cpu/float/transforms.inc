// The one-dimensional maps of Winograd's F(2, 3), and the loop that applies one along both axes of a patch.
struct SpreadInput {
  static constexpr int kFrom = 4, kTo = 4;
  static TORSHQ_INLINE void map(const F32* x, F32* y) {
    y[0] = x[0] - x[2];
    y[1] = x[1] + x[2];
    y[2] = x[2] - x[1];
    y[3] = x[3] - x[1];
  }
};

struct SpreadWeight {
  static constexpr int kFrom = 3, kTo = 4;
  static TORSHQ_INLINE void map(const F32* x, F32* y) {
    const F32 ends = (x[0] + x[2]) * splat(0.5F);
    y[0] = x[0];
    y[1] = loose_mul_add(x[1], splat(0.5F), ends);
    y[2] = loose_mul_add(x[1], splat(-0.5F), ends);
    y[3] = x[2];
  }
};

struct SpreadGradient {
  static constexpr int kFrom = 2, kTo = 4;
  static TORSHQ_INLINE void map(const F32* x, F32* y) {
    y[0] = x[0];
    y[1] = x[0] + x[1];
    y[2] = x[0] - x[1];
    y[3] = x[1];
  }
};

struct FoldOutput {
  static constexpr int kFrom = 4, kTo = 2;
  static TORSHQ_INLINE void map(const F32* x, F32* y) {
    y[0] = x[0] + (x[1] + x[2]);
    y[1] = (x[1] - x[2]) + x[3];
  }
};

struct FoldWeight {
  static constexpr int kFrom = 4, kTo = 3;
  static TORSHQ_INLINE void map(const F32* x, F32* y) {
    const F32 middle = (x[1] + x[2]) * splat(0.5F);
    y[0] = x[0] + middle;
    y[1] = (x[1] - x[2]) * splat(0.5F);
    y[2] = x[3] + middle;
  }
};

template <class Line>
TORSHQ_INLINE void transform_patch(const f32::Patches& from, const f32::Patches& to, const float* source,
                                   float* target) {
  F32 halfway[Line::kFrom][Line::kTo];
  TORSHQ_UNROLL
  for (int i = 0; i < Line::kFrom; ++i, source += from.row) {
    F32 row[Line::kFrom];
    TORSHQ_UNROLL
    for (int j = 0; j < Line::kFrom; ++j) row[j] = load(source + j * from.column);
    Line::map(row, halfway[i]);
  }
  TORSHQ_UNROLL
  for (int j = 0; j < Line::kTo; ++j, target += to.column) {
    F32 column[Line::kFrom], mapped[Line::kTo];
    TORSHQ_UNROLL
    for (int i = 0; i < Line::kFrom; ++i) column[i] = halfway[i][j];
    Line::map(column, mapped);
    TORSHQ_UNROLL
    for (int i = 0; i < Line::kTo; ++i) store(target + i * to.row, mapped[i]);
  }
}

template <class Line>
void transform_patches(const f32::Patches& sources, const f32::Patches& targets, f32::Index count,
                       f32::Index channels) {
  const f32::Patches from = sources, to = targets;  // copies that no store can change
  for (f32::Index item = 0; item < count; ++item) {
    for (f32::Index channel = 0; channel < channels; channel += kLanes) {
      transform_patch<Line>(from, to, from.data + item * from.item + channel, to.data + item * to.item + channel);
    }
  }
}
