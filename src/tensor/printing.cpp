// A tensor as text, in the manner of NumPy.
#include <algorithm>

#include "tensor/handle.hpp"

namespace torshq {
namespace detail {
namespace {

class TensorPrinter {
 public:
  explicit TensorPrinter(const Value& value) : abridged_(value.numel() > kMostInFull) {
    if (value.numel() > 0) read_cells(value, 0);
    for (const std::string& cell : cells_) width_ = std::max(width_, cell.size());
  }

  std::string nested(const Shape& shape, int axis) {
    if (axis == shape.rank()) {
      const std::string& cell = cells_[next_++];
      return std::string(width_ - cell.size(), ' ') + cell;
    }
    const auto lines = static_cast<std::size_t>(shape.rank() - 1 - axis);
    const std::string indent(sizeof "tensor(" + static_cast<std::size_t>(axis), ' ');
    const std::string separator = lines == 0 ? ", " : "," + std::string(lines, '\n') + indent;
    const bool cut = is_cut(shape[axis]);
    std::string list = "[";
    for (std::int64_t index = 0; index < (cut ? 2 * kEdge : shape[axis]); ++index) {
      if (index > 0) list += separator;
      if (cut && index == kEdge) list += "..." + separator;
      list += nested(shape, axis + 1);
    }
    return list + "]";
  }

 private:
  static constexpr std::int64_t kMostInFull = 1000;
  static constexpr std::int64_t kEdge = 3;

  bool is_cut(std::int64_t extent) const { return abridged_ && extent > 2 * kEdge; }

  // Only what is shown is read.
  void read_cells(const Value& part, int axis) {
    if (!abridged_ || axis == part.rank()) return append_cells(part);
    const std::int64_t extent = part.shape()[axis];
    for (std::int64_t index = 0; index < extent; ++index) {
      if (is_cut(extent) && index == kEdge) index = extent - kEdge;
      read_cells(part.viewed(part.layout.narrowed(axis, index, 1)), axis + 1);
    }
  }

  void append_cells(const Value& part) {
    const auto count = static_cast<std::size_t>(part.numel());
    if (is_floating(part.dtype)) {
      std::vector<float> reals(count);
      read_value("str", part, DType::f32, reals.data());
      for (const float real : reals) cells_.push_back(real == real ? text(static_cast<double>(real)) : "nan");
      return;
    }
    std::vector<std::int64_t> integers(count);
    read_value("str", part, DType::i64, integers.data());
    for (const std::int64_t integer : integers) {
      cells_.push_back(part.dtype != DType::boolean ? text(integer) : integer != 0 ? "true" : "false");
    }
  }

  bool abridged_;
  std::vector<std::string> cells_;
  std::size_t width_ = 0, next_ = 0;
};

}  // namespace
}  // namespace detail

std::string Tensor::str() const {
  if (!defined()) return "tensor(undefined)";
  const detail::Value& value = detail::value_of(*this);
  const std::string elements = detail::is_placeholder(*this) || value.buffer->symbolic ? "no values"
                               : value.numel() == 0                                    ? "[]"
                                                    : detail::TensorPrinter(value).nested(value.shape(), 0);
  return detail::text("tensor(", elements, ", shape ", value.shape(), ", ", value.dtype, ", ", device(), ")");
}

}  // namespace torshq
