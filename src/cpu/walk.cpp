#include "cpu/walk.hpp"

#include "cpu/core_kernels.hpp"
#include "cpu/isa/vector.hpp"

namespace torshq::detail {
namespace {

constexpr std::int64_t kTransposedBandRows = 32;

struct PlaneCopy {
  struct Side {
    std::byte* data;
    std::int64_t row_stride, column_stride;
  };
  Side from, to;
  std::int64_t rows, columns;
};

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/walk.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

template <std::int64_t kSize>
void copy_plane_elements(const PlaneCopy plane) {
  // Strips of columns keep a transposed source's cache lines in use from row to row.
  const std::int64_t strip = plane.from.column_stride > 1 ? 64 : plane.columns;
  for (std::int64_t first = 0; first < plane.columns; first += strip) {
    const std::int64_t last = std::min(plane.columns, first + strip);
    for (std::int64_t row = 0; row < plane.rows; ++row) {
      const std::byte* from = plane.from.data + row * plane.from.row_stride * kSize;
      std::byte* to = plane.to.data + row * plane.to.row_stride * kSize;
      if (plane.from.column_stride == 1 && plane.to.column_stride == 1) {
        std::memcpy(to, from, static_cast<std::size_t>(last * kSize));
      } else if (kSize == 1 && plane.from.column_stride == 0 && plane.to.column_stride == 1) {
        std::memset(to, static_cast<int>(*from), static_cast<std::size_t>(last));
      } else {
        for (std::int64_t column = first; column < last; ++column) {
          std::memcpy(to + column * plane.to.column_stride * kSize, from + column * plane.from.column_stride * kSize,
                      kSize);
        }
      }
    }
  }
}

// Short rows of bytes, as when channels are joined or split, cost less as words than as calls of memcpy.
bool has_short_rows_of_words(const PlaneCopy& plane) {
  const auto is_of_words = [](const PlaneCopy::Side& side) {
    return side.column_stride == 1 && side.row_stride % 4 == 0 && bit_cast<std::uintptr_t>(side.data) % 4 == 0;
  };
  return plane.columns % 4 == 0 && plane.columns <= 256 && is_of_words(plane.from) && is_of_words(plane.to);
}

void copy_plane(const PlaneCopy& plane, std::int64_t size) {
  if (size == 1 && has_short_rows_of_words(plane)) {
    return TORSHQ_DISPATCH(copy_word_rows)({{plane.from.data, plane.from.row_stride / 4, 1},
                                            {plane.to.data, plane.to.row_stride / 4, 1},
                                            plane.rows,
                                            plane.columns / 4});
  }
  if (size == 4 && plane.to.column_stride == 1) {
    if (plane.from.column_stride <= 1) return TORSHQ_DISPATCH(copy_word_rows)(plane);
    if (plane.from.row_stride == 1 && plane.rows > 1) return TORSHQ_DISPATCH(transpose_words)(plane);
    if (plane.from.column_stride == 2) return TORSHQ_DISPATCH(copy_alternate_words)(plane);
  }
  switch (size) {
    case 1: return copy_plane_elements<1>(plane);
    case 2: return copy_plane_elements<2>(plane);
    case 4: return copy_plane_elements<4>(plane);
    default: return copy_plane_elements<8>(plane);
  }
}

}  // namespace

struct Walk::Place {
  std::int64_t indices[Shape::kMaxRank] = {};
  std::int64_t offset = 0;
};

Walk::Place Walk::place_of(std::int64_t position) const {
  Place place;
  for (int axis = 0; position > 0; ++axis) {
    const bool within = position < extents_[axis];
    place.indices[axis] = within ? position : position % extents_[axis];
    position = within ? 0 : position / extents_[axis];
    place.offset += place.indices[axis] * strides_[axis];
  }
  return place;
}

std::int64_t Walk::period() const {
  if (strides_[rank_ - 1] != 0) return 0;
  std::int64_t positions = 1;
  for (int axis = 0; axis + 1 < rank_; ++axis) positions *= extents_[axis];
  return positions;
}

std::int64_t Walk::band() const {
  return rank_ > 1 && strides_[0] > 1 && strides_[1] == 1 ? kTransposedBandRows * extents_[0] : 0;
}

// Goes plane by plane, where a plane is some whole rows of the two innermost axes, or a part of one row.
void Walk::copy(std::int64_t first, std::int64_t count, std::byte* dense, bool reading) const {
  const std::int64_t width = extents_[0];
  Place place = place_of(first);
  while (count > 0) {
    const std::int64_t columns = std::min(count, width - place.indices[0]);
    const bool whole_rows = rank_ > 1 && columns == width;
    std::int64_t rows = whole_rows ? extents_[1] - place.indices[1] : 1;
    if (rows * columns > count) rows = count / columns;
    const PlaneCopy::Side strided{data_ + place.offset * size_, strides_[1], strides_[0]}, packed{dense, columns, 1};
    copy_plane({reading ? strided : packed, reading ? packed : strided, rows, columns}, size_);
    dense += rows * columns * size_;
    count -= rows * columns;

    std::int64_t advance = whole_rows ? rows : columns;
    for (int axis = whole_rows ? 1 : 0; axis < rank_; ++axis, advance = 1) {
      place.indices[axis] += advance;
      place.offset += advance * strides_[axis];
      if (place.indices[axis] < extents_[axis]) break;
      place.indices[axis] = 0;
      place.offset -= extents_[axis] * strides_[axis];
    }
  }
}

void Walk::read(std::int64_t first, std::int64_t count, void* to) const {
  copy(first, count, static_cast<std::byte*>(to), true);
}

void Walk::write(std::int64_t first, std::int64_t count, const void* from) const {
  copy(first, count, static_cast<std::byte*>(const_cast<void*>(from)), false);
}

const void* Walk::view(std::int64_t first, std::int64_t count, void* buffer) const {
  if (strides_[0] == 1 && count <= extents_[0]) {
    const Place place = place_of(first);
    if (place.indices[0] + count <= extents_[0]) return data_ + place.offset * size_;
  }
  read(first, count, buffer);
  return buffer;
}

void read_all(const Team& team, const Walk& walk, std::int64_t count, void* to) {
  if (walk.is_dense() && walk.data() == to) return;
  const std::int64_t piece = walk.band() > 0 ? walk.band() : 1024;
  share_items(team, divide_up(count, piece), 2 * piece,
              [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
                walk.read(first * piece, std::min(count, last * piece) - first * piece,
                          static_cast<std::byte*>(to) + first * piece * walk.element_size());
              });
}

}  // namespace torshq::detail
