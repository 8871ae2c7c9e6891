// Copies between a strided layout and its elements in row-major order.
#pragma once
#include <cstddef>
#include <cstdint>

#include "kernels/backend.hpp"

namespace torshq::detail {

// An operand's elements, in the fewest axes, and in at least one.
class Walk {
 public:
  Walk(void* data, const Layout& layout, DType dtype)
      : data_(static_cast<std::byte*>(data)), size_(static_cast<std::int64_t>(dtype_size(dtype))) {
    const std::int64_t* stride = layout.strides.end();
    for (const std::int64_t* extent = layout.shape.end(); extent != layout.shape.begin();)
      add_outer_axis(*--extent, *--stride);
  }
  explicit Walk(const Operand& operand) : Walk(operand.data, *operand.layout, operand.dtype) {}

  std::byte* data() const { return data_; }
  std::int64_t element_size() const { return size_; }
  bool is_scalar() const { return rank_ == 1 && strides_[0] == 0; }
  bool is_dense() const { return rank_ == 1 && strides_[0] == 1; }
  // The number of positions after which the same elements come again; 0 if they never do.
  std::int64_t period() const;
  // A transposed walk is read fastest in bands of whole rows: the positions in such a band, else 0.
  std::int64_t band() const;
  std::int64_t row_length() const { return extents_[0]; }

  // The positions [first, first + count).
  void read(std::int64_t first, std::int64_t count, void* to) const;
  void write(std::int64_t first, std::int64_t count, const void* from) const;
  // The same elements where they are, if they are consecutive, and otherwise read into `buffer`.
  const void* view(std::int64_t first, std::int64_t count, void* buffer) const;

 private:
  void add_outer_axis(std::int64_t extent, std::int64_t stride) {
    const int last = rank_ - 1;
    if (extent == 1) return;
    if (extents_[last] == 1) {
      extents_[last] = extent;
      strides_[last] = stride;
    } else if (stride == extents_[last] * strides_[last]) {
      extents_[last] *= extent;
    } else {
      extents_[rank_] = extent;
      strides_[rank_++] = stride;
    }
  }
  struct Place;
  Place place_of(std::int64_t position) const;
  void copy(std::int64_t first, std::int64_t count, std::byte* dense, bool reading) const;

  std::byte* data_;
  std::int64_t size_;
  int rank_ = 1;
  std::int64_t extents_[Shape::kMaxRank] = {1}, strides_[Shape::kMaxRank] = {0};  // the innermost first
};

// Reads a whole walk into dense memory, on the team's threads.
void read_all(const Team& team, const Walk& walk, std::int64_t count, void* to);

}  // namespace torshq::detail
