// f32 matmul. The route is chosen by whether packing can pay for itself within the call:
//   - one side thin, both operands contiguous along k: dot products, reading each operand once where it lies;
//   - few rows against a row-major b: tiles on b in place, a few of its rows at a time, so that memory is streamed;
//   - a small row-major b: tiles on b in place;
//   - otherwise: b packed by blocks, or once and for all if it is a constant of the plan.
// The route depends on shapes and strides alone. Threads take whole matrices of a batch, else columns, else rows, or
// fixed slices of k. An exact product takes no slices, and its route changes no bit.
#include "cpu/core_kernels.hpp"
#include "cpu/float/product.hpp"
#include "cpu/map/loops.hpp"
#include "cpu/walk.hpp"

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
  // b's columns are those from `first_column` on, of an output that is `width` wide.
  MatmulPlan(const Operand& a, const Operand& b, const Output& output, Index first_column, Index width, bool exact,
             const Team& team)
      : isa_(routines()),
        output_(output),
        a_layout_(*a.layout),
        b_layout_(*b.layout),
        a_(last_two_axes(a)),
        b_(last_two_axes(b)),
        first_column_(first_column),
        width_(width),
        m_(a_layout_.shape[-2]),
        k_(a_layout_.shape[-1]),
        n_(b_layout_.shape[-1]),
        batch_axes_(a_layout_.rank() - 2) {
    fold_batch_into_rows();
    for (int axis = 0; axis < batch_axes_; ++axis) batch_ *= a_layout_.shape[axis];
    // A column-major matrix times a vector is a vector times a row-major matrix, and has the same output.
    flipped_ = width == 1 && m_ > 1 && a_.row_stride == 1 && a_.column_stride != 1;
    if (flipped_) {
      a_ = std::exchange(b_, a_.transposed()).transposed();
      std::swap(m_, n_);
      width_ = n_;
    }
    tiles_.exact = exact;
    use_dots_ = a_.column_stride == 1 && b_.row_stride == 1 && dots_pay();
    if (use_dots_) return;
    plan_tiles(team.scratch());
    if (b.kept != nullptr && batch_ == 1 && !flipped_ && tiles_.reading == Product::Reading::pack)
      pack_once(*b.kept, team);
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

  void pack_once(KeptForms& kept, const Team& team) {
    const Index key[] = {kMatrixPanels, isa_.panel, address_as_word(b_.data), k_, n_, b_.row_stride, b_.column_stride};
    float* const memory =
        weight_form(&kept, {key, std::size(key)}, panels_floats(isa_, k_, n_), team.scratch(), [&](float* empty) {
          const Split columns = Split::by_size(n_, 4 * isa_.panel, isa_.panel);
          team.run(columns.parts(), [&](Index part, Scratch& /*unused*/) {
            const IndexRange own = columns[part];
            isa_.pack(Right{b_.data, tiles_.b.steps, b_.column_stride}.from(0, own.first),
                      panels_from(isa_, panels_at(isa_, k_, n_, empty), 0, own.first), k_, own.count);
          });
        });
    tiles_.panels = panels_at(isa_, k_, n_, memory);
    tiles_.reading = Product::Reading::streamed;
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
      Product product = tiles_of(a_.data + depth.first * a_.column_stride, b_.data, depth.first, part, m_);
      product.depth = depth.count;
      multiply(isa_, product, partials.from(slice * m_, part.first), scratch);
    });
    for (Index slice = 1; slice < slices; ++slice)
      isa_.add(partials.from(slice * m_, 0).data, stride, partials, m_, n_);
    finish(partials, whole_region(0));
  }

  Region whole_region(Index matrix) const {
    return {matrix * m_ * width_ + first_column_, width_, m_, n_, first_column_};
  }

  // Against some columns of the matrix at `b`, from row k on.
  Product tiles_of(const float* a, const float* b, Index k, IndexRange columns, Index rows) const {
    Product product = tiles_;
    product.a.data = a;
    product.b.data = b + k * b_.row_stride + columns.first * b_.column_stride;
    product.panels = tiles_.reading == Product::Reading::streamed ? panels_from(isa_, tiles_.panels, k, columns.first)
                                                                  : as_panels(isa_, product.b.data, b_.row_stride);
    product.rows = rows;
    product.columns = columns.count;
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
    // With nothing to pack, small tasks cost little, and keep a fast core from waiting for a slow one.
    if (tiles_.reading == Product::Reading::streamed) {
      const Index most = std::min(n_ / std::max<Index>(isa_.panel, 32), static_cast<Index>(volume(m_, k_, n_) / 2e6));
      return {n_, std::clamp<Index>(most / ways, 1, 16) * ways, isa_.panel};
    }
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
    const float* b = b_.data + offsets[flipped_ ? 0 : 1];
    const Region region = whole_region(matrix).part(rows, columns);
    const Rows sums = output_.sums(region, scratch);
    if (use_dots_) {
      isa_.dots({a, b + columns.first * b_.column_stride, a_.row_stride, b_.column_stride, sums, rows.count, k_,
                 columns.count, tiles_.exact});
      return finish(sums, region);
    }
    multiply(isa_, tiles_of(a, b, 0, columns, rows.count), sums, scratch, flipped_ ? nullptr : &output_, region);
    if (flipped_) finish(sums, region);
  }

  const Routines& isa_;
  const Output& output_;
  const Layout &a_layout_, &b_layout_;
  MatrixOperand a_, b_;
  Index first_column_, width_, m_, k_, n_;
  int batch_axes_;
  Index batch_ = 1;
  bool flipped_ = false, use_dots_ = false;
  Product tiles_;
};

// A few columns of b at a time are widened into the cache, so memory is read at 16 bits a weight.
void multiply_by_halves(const Matmul& matmul, const KernelCall& call, const Output& output) {
  constexpr Index kPieceFloats = 8192;
  const Operand &a = call.inputs[Matmul::kA], &b = call.inputs[Matmul::kB];
  const Index m = a.extent(0), k = b.extent(0), n = b.extent(1);
  const bool by_columns = b.stride(1) != 1;  // as it lies in memory
  const Index unit = by_columns && m <= 3 ? kLineFloats : 4 * kLineFloats;
  const Split pieces =
      Split::by_size(n, round_up(std::max<Index>(kPieceFloats / std::max<Index>(k, 1), 1), unit), unit);
  const MapLoop widen = load_loop(b.dtype);
  run_tasks(call.team, useful_threads(call.team, volume(m + 8, k, n)), pieces.parts(),
            [&](Index piece, Scratch& scratch) {
              const IndexRange columns = pieces[piece];
              const Layout given = b.layout->narrowed(1, 0, columns.count);
              const Layout wide =
                  by_columns ? Layout::dense({columns.count, k}).permuted({1, 0}) : Layout::dense({k, columns.count});
              const Walk halves(b.as<std::uint16_t>() + columns.first * b.stride(1),
                                by_columns ? given.permuted({1, 0}) : given, b.dtype);
              float* const floats = scratch.take<float>(k * columns.count);
              auto* const spare = scratch.take<std::uint16_t>(kPieceFloats);
              for (Index at = 0; at < k * columns.count; at += kPieceFloats) {
                const Index count = std::min(kPieceFloats, k * columns.count - at);
                widen(floats + at, halves.view(at, count, spare), nullptr, nullptr, static_cast<int>(count), {});
              }
              const Team alone(scratch);
              MatmulPlan(a, {floats, &wide}, output, columns.first, n, matmul.exact, alone).run(alone);
            });
}

}  // namespace
}  // namespace torshq::detail::f32

namespace torshq::detail {

void run_matmul(const Matmul& matmul, const KernelCall& call) {
  const Operand &a = call.inputs[Matmul::kA], &b = call.inputs[Matmul::kB];
  f32::with_output(matmul.epilogue, call, [&](const f32::Output& output) {
    if (b.dtype != DType::f32) return f32::multiply_by_halves(matmul, call, output);
    f32::MatmulPlan(a, b, output, 0, b.extent(-1), matmul.exact, call.team).run(call.team);
  });
}

}  // namespace torshq::detail
