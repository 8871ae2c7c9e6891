// f32 matmul. Weights change between calls, so nothing is packed ahead of time, and the route is chosen by whether
// packing can pay for itself within the call:
//   - one side thin, both operands contiguous along k: dot products, reading each operand once where it lies;
//   - few rows against a row-major b: tiles on b in place, a few of its rows at a time, so that memory is streamed;
//   - a small row-major b: tiles on b in place;
//   - otherwise: b packed by blocks.
// The route depends on shapes and strides alone. Threads take whole matrices of a batch, else columns, else rows, or
// fixed slices of k. An exact product takes no slices, and its route changes no bit.
#include "cpu/core_kernels.hpp"
#include "cpu/float/product.hpp"

namespace torshq::detail::f32 {
namespace {

struct MatrixOperand {
  const float* data;
  Index row_stride, column_stride;

  MatrixOperand transposed() const { return {data, column_stride, row_stride}; }
};

MatrixOperand last_two_axes(const Operand& operand) {
  return {operand.as<const float>(), operand.stride(-2), operand.stride(-1)};
}

class MatmulPlan {
 public:
  MatmulPlan(const KernelCall& call, const Output& output, bool exact)
      : isa_(routines()),
        output_(output),
        a_layout_(*call.inputs[Matmul::kA].layout),
        b_layout_(*call.inputs[Matmul::kB].layout),
        a_(last_two_axes(call.inputs[Matmul::kA])),
        b_(last_two_axes(call.inputs[Matmul::kB])),
        m_(a_layout_.shape[-2]),
        k_(a_layout_.shape[-1]),
        n_(b_layout_.shape[-1]),
        batch_axes_(a_layout_.rank() - 2) {
    fold_batch_into_rows();
    for (int axis = 0; axis < batch_axes_; ++axis) batch_ *= a_layout_.shape[axis];
    // A column-major matrix times a vector is a vector times a row-major matrix, and has the same output.
    flipped_ = n_ == 1 && m_ > 1 && a_.row_stride == 1 && a_.column_stride != 1;
    if (flipped_) {
      a_ = std::exchange(b_, a_.transposed()).transposed();
      std::swap(m_, n_);
    }
    tiles_.exact = exact;
    use_dots_ = a_.column_stride == 1 && b_.row_stride == 1 && dots_pay();
    if (!use_dots_) plan_tiles(call.team.scratch());
  }

  void run(const Team& team) const {
    // Reading an operand from memory costs about as much as multiplying it by this many rows.
    constexpr Index kReadCost = 8;
    const Index threads = useful_threads(team, volume(batch_, k_ + kReadCost) * volume(m_ + kReadCost, n_ + kReadCost));
    if (const Index slices = depth_slices(); slices > 1) return run_sliced(team, threads, slices);
    const Split batches(batch_, threads == 1 ? 1 : 4 * threads);
    const Index ways = batch_ >= 4 * threads || batch_ % threads == 0 ? 1 : threads;
    const Split columns = split_columns(ways);
    const Split rows(m_, round_up(divide_up(m_, kTaskRows), divide_up(ways, columns.parts())), kTileRows);
    const Index parts = rows.parts() * columns.parts();
    run_tasks(team, threads, batches.parts() * parts, [&](Index task, Scratch& scratch) {
      const IndexRange matrices = batches[task / parts];
      const IndexRange row_range = rows[task % parts / columns.parts()];
      const IndexRange column_range = columns[task % columns.parts()];
      for (Index matrix = matrices.first; matrix < matrices.end(); ++matrix) {
        compute(matrix, row_range, column_range, scratch);
      }
    });
  }

 private:
  static constexpr Index kTaskRows = 1536;  // enough that packing b again for each task costs under 1%

  // Matrices that share b, and whose rows continue each other, are one taller matrix.
  void fold_batch_into_rows() {
    for (; batch_axes_ > 0; --batch_axes_) {
      const int axis = batch_axes_ - 1;
      const Index count = a_layout_.shape[axis];
      if (count == 1) continue;
      if (b_layout_.strides[axis] != 0) return;
      if (m_ == 1) a_.row_stride = a_layout_.strides[axis];
      if (a_layout_.strides[axis] != m_ * a_.row_stride) return;
      m_ *= count;
    }
  }

  // Dot products spare the transposition of b, and idle lanes, but pay for a reduction at each element.
  bool dots_pay() const {
    constexpr Index kThin = 24, kMostChainedRows = 3;
    if (tiles_.exact) return m_ <= kMostChainedRows;
    if (m_ < n_) return m_ <= kThin && k_ >= 16 * m_;
    return n_ <= kThin && k_ >= 8 * n_ && n_ % isa_.width != 0;
  }

  void plan_tiles(Scratch& scratch) {
    constexpr Index kFirstLevelFloats = 8192;
    tiles_.a = {nullptr, progression(std::min(m_, kTaskRows), a_.row_stride, scratch),
                progression(k_, a_.column_stride, scratch)};
    tiles_.b = {nullptr, progression(k_, b_.row_stride, scratch), b_.column_stride};
    tiles_.depth = k_;
    tiles_.pack_left = a_.row_stride == 1 && a_.column_stride * k_ > kFirstLevelFloats && n_ > isa_.panel;
    if (b_.column_stride != 1) return;
    const bool small = k_ * b_.row_stride <= kFirstLevelFloats;
    const bool few_rows = m_ <= kTileRows * divide_up(isa_.panel, kLineFloats);
    if (small || few_rows) tiles_.reading = Product::Reading::in_place;
    // The processor follows only so many streams, and each row of b is one.
    if (few_rows && !small && b_.row_stride > 4 * kLineFloats)
      tiles_.depth_block = m_ == 1 ? kVectorDepth : m_ < 4 ? 16 : 32;
  }

  // A small result of a long sum has too few rows and columns to share out, and a vector is best served by whole rows
  // of b. Both are cut along k, by their shape alone.
  Index depth_slices() const {
    if (use_dots_ || tiles_.exact || batch_ > 1 || m_ * n_ > 16384 || m_ > kTaskRows) return 1;
    const Index least = m_ == 1 ? std::max<Index>(64, 131072 / n_) : 2048;
    Index slices = 1;
    while (slices < 8 && 2 * slices * least <= k_) slices *= 2;
    return slices;
  }

  void run_sliced(const Team& team, Index threads, Index slices) const {
    const Split depths(k_, slices, kLineFloats), columns(n_, divide_up(threads, slices), isa_.panel);
    const Index stride = round_up(n_, kLineFloats);
    const Rows partials{team.scratch().take<float>(slices * m_ * stride), stride};
    run_tasks(team, threads, slices * columns.parts(), [&](Index task, Scratch& scratch) {
      const Index slice = task / columns.parts();
      const IndexRange depth = depths[slice], part = columns[task % columns.parts()];
      Product product = tiles_of(a_.data + depth.first * a_.column_stride,
                                 b_.data + depth.first * b_.row_stride + part.first * b_.column_stride, m_, part.count);
      product.depth = depth.count;
      multiply(isa_, product, partials.from(slice * m_, part.first), scratch);
    });
    for (Index slice = 1; slice < slices; ++slice)
      isa_.add(partials.from(slice * m_, 0).data, stride, partials, m_, n_);
    finish(partials, {0, n_, m_, n_, 0});
  }

  Product tiles_of(const float* a, const float* b, Index rows, Index columns) const {
    Product product = tiles_;
    product.a.data = a;
    product.b.data = b;
    product.panels = as_panels(isa_, b, b_.row_stride);
    product.rows = rows;
    product.columns = columns;
    return product;
  }

  // A flipped product's one row is the output's one channel.
  void finish(Rows sums, const Region& region) const {
    if (flipped_) return output_.finish({sums.data, 1}, {region.offset, 1, region.columns, 1, 0});
    output_.finish(sums, region);
  }

  // Threads that share columns each pack them, so columns are dealt first, unless there are far more rows.
  Split split_columns(Index ways) const {
    const Index panels = divide_up(n_, isa_.panel);
    if (ways == 1 || (m_ > n_ && (panels < 4 * ways || use_dots_))) return {n_, 1};
    if (use_dots_) return {n_, ways, kLineFloats};
    const bool large = m_ > 4 * kTileRows && n_ >= 512 * ways;
    if (large) return {n_, std::min<Index>(n_ / (256 * ways), 4) * ways, isa_.panel};
    return {n_, std::min(ways, panels), panels % ways == 0 ? isa_.panel : kLineFloats};
  }

  void compute(Index matrix, IndexRange rows, IndexRange columns, Scratch& scratch) const {
    const Scratch::Frame frame(scratch);
    Index offsets[2] = {0, 0};
    Index rest = matrix;
    for (int axis = batch_axes_ - 1; axis >= 0; --axis) {
      const Index position = axis == 0 ? rest : rest % a_layout_.shape[axis];
      offsets[0] += position * a_layout_.strides[axis];
      offsets[1] += position * b_layout_.strides[axis];
      if (axis > 0) rest /= a_layout_.shape[axis];
    }
    const float* a = a_.data + offsets[flipped_ ? 1 : 0] + rows.first * a_.row_stride;
    const float* b = b_.data + offsets[flipped_ ? 0 : 1] + columns.first * b_.column_stride;
    const Region region = Region{matrix * m_ * n_, n_, m_, n_, 0}.part(rows, columns);
    const Rows sums = output_.sums(region, scratch);
    if (use_dots_) {
      isa_.dots({a, b, a_.row_stride, b_.column_stride, sums, rows.count, k_, columns.count, tiles_.exact});
      return finish(sums, region);
    }
    multiply(isa_, tiles_of(a, b, rows.count, columns.count), sums, scratch, flipped_ ? nullptr : &output_, region);
    if (flipped_) finish(sums, region);
  }

  const Routines& isa_;
  const Output& output_;
  const Layout &a_layout_, &b_layout_;
  MatrixOperand a_, b_;
  Index m_, k_, n_;
  int batch_axes_;
  Index batch_ = 1;
  bool flipped_ = false, use_dots_ = false;
  Product tiles_;
};

}  // namespace
}  // namespace torshq::detail::f32

namespace torshq::detail {

void run_matmul(const Matmul& matmul, const KernelCall& call) {
  f32::with_output(matmul.epilogue, call,
                   [&](const f32::Output& output) { f32::MatmulPlan(call, output, matmul.exact).run(call.team); });
}

}  // namespace torshq::detail
