// Where a product's sums go, and the epilogue that turns them into a kernel's outputs.
#pragma once
#include "cpu/float/routines.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {
struct BoundEpilogue;
}  // namespace torshq::detail

namespace torshq::detail::f32 {

// A rectangle of the dense output.
struct Region {
  Index offset = 0, stride = 0;
  Index rows = 0, columns = 0;
  Index channel = 0;  // of the first column

  Region part(IndexRange some_rows, IndexRange some_columns) const {
    return {offset + some_rows.first * stride + some_columns.first, stride, some_rows.count, some_columns.count,
            channel + some_columns.first};
  }
};

class Output {
 public:
  explicit Output(const BoundEpilogue& stages);

  // Room for a region's sums: the f32 output itself, if there is one.
  Rows sums(const Region& region, Scratch& scratch) const;
  void add_to_lookahead(const Region& region, Lookahead& ahead) const;
  // What tiles that write these sums may do in place of finish(). It is empty unless that is all there is to do.
  TileStages tile_stages(Rows sums, const Region& region) const;
  // The sums may lie anywhere.
  void finish(Rows sums, const Region& region) const;

 private:
  const BoundEpilogue& stages_;
  bool identity_;
};

// Runs `body` with a call's output. The epilogue's own type stays out of sight, because it brings in the intrinsics.
void with_output(const Epilogue& epilogue, const KernelCall& call, FunctionRef<void(const Output&)> body);

}  // namespace torshq::detail::f32
