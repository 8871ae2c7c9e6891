#include "io/arrays.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "torshq needs a little-endian target"
#endif

namespace torshq::detail {
namespace {

// Smaller arrays are copied, so that a bias which is kept does not keep its whole file.
constexpr std::size_t kSmallestSharedArray = 4096;

// A floating-point type of a byte or less, from the OCP's FP8 and microscaling specifications or a variant of them.
struct MiniFloat {
  enum class Special { none, ieee, top_is_nan, negative_zero_is_nan, exponent_alone };
  unsigned bits;
  unsigned mantissa_bits;
  int bias;
  Special special;

  float value_of(unsigned code) const {
    constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
    if (special == Special::exponent_alone) {
      return code == 255 ? kNotANumber : std::ldexp(1.0F, static_cast<int>(code) - bias);
    }
    const unsigned sign = 1U << (bits - 1);
    const unsigned magnitude = code % sign;
    const unsigned hidden_bit = 1U << mantissa_bits;
    const int exponent = static_cast<int>(magnitude / hidden_bit);
    const unsigned significand = magnitude % hidden_bit + (exponent > 0 ? hidden_bit : 0);
    float value =
        std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - static_cast<int>(mantissa_bits));
    if (special == Special::ieee && magnitude >= sign - hidden_bit) {
      value = significand == hidden_bit ? std::numeric_limits<float>::infinity() : kNotANumber;
    }
    if (special == Special::top_is_nan && magnitude == sign - 1) return kNotANumber;
    if (special == Special::negative_zero_is_nan && code == sign) return kNotANumber;
    return code >= sign ? -value : value;
  }
};

const MiniFloat& mini_float_of(StoredType type) {
  using Special = MiniFloat::Special;
  static constexpr MiniFloat kFormats[] = {
      {8, 3, 7, Special::top_is_nan},
      {8, 2, 15, Special::ieee},
      {8, 3, 8, Special::negative_zero_is_nan},
      {8, 2, 16, Special::negative_zero_is_nan},
      {8, 0, 127, Special::exponent_alone},
      {6, 3, 1, Special::none},
      {6, 2, 3, Special::none},
      {4, 1, 1, Special::none},
  };
  return kFormats[static_cast<int>(type) - static_cast<int>(StoredType::f8_e4m3)];
}

std::size_t stored_bits(StoredType type) {
  if (type <= StoredType::boolean) return 8 * dtype_size(static_cast<DType>(type));
  switch (type) {
    case StoredType::i16:
    case StoredType::u16: return 16;
    case StoredType::u32: return 32;
    case StoredType::u64:
    case StoredType::f64: return 64;
    case StoredType::long_double: return 8 * sizeof(long double);
    default: return mini_float_of(type).bits;
  }
}

// Row-major and little-endian, with the type unchanged.
Bytes in_native_order(const StoredLayout& layout, const Bytes& stored) {
  const std::size_t width = stored_bits(layout.type) / 8;
  const int rank = layout.shape.rank();
  const bool swap = layout.big_endian && width > 1;
  const bool transpose = layout.column_major && rank > 1;
  if ((!swap && !transpose) || stored.size == 0) return stored;

  std::size_t extents[Shape::kMaxRank] = {};
  std::size_t strides[Shape::kMaxRank] = {};
  std::size_t stride = width;
  for (int step = 0; step < rank; ++step) {
    const int axis = transpose ? step : rank - 1 - step;
    extents[axis] = static_cast<std::size_t>(layout.shape[axis]);
    strides[axis] = std::exchange(stride, stride * extents[axis]);
  }

  std::uint8_t* to = nullptr;
  Bytes result = allocate_bytes(stored.size, to);
  std::size_t position[Shape::kMaxRank] = {};
  std::size_t from = 0;
  for (const std::uint8_t* const end = to + stored.size; to != end; to += width) {
    for (std::size_t byte = 0; byte < width; ++byte) to[byte] = stored.data[from + (swap ? width - 1 - byte : byte)];
    for (int axis = rank; axis-- > 0;) {
      from += strides[axis];
      if (++position[axis] < extents[axis]) break;
      from -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return result;
}

template <class To, class Element>
LoadedArray array_of_elements(DType dtype, const Shape& shape, const Element& element_at) {
  std::uint8_t* to = nullptr;
  Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(shape.numel()) * sizeof(To), to);
  for (std::size_t index = 0; index < bytes.size / sizeof(To); ++index) {
    const To value = element_at(index);
    std::memcpy(to + index * sizeof value, &value, sizeof value);
  }
  return {dtype, shape, std::move(bytes)};
}

template <class From, class To>
LoadedArray converted_array(DType dtype, const Shape& shape, const Bytes& stored) {
  return array_of_elements<To>(dtype, shape, [&stored](std::size_t index) {
    From value;
    std::memcpy(&value, stored.data + index * sizeof value, sizeof value);
    if constexpr (std::is_same_v<From, std::uint64_t>) {
      if (value > INT64_MAX) fail_on_input("element ", index, " is ", value, ", which i64 cannot hold");
    }
    return static_cast<To>(value);
  });
}

// Codes narrower than a byte follow one another from the least significant bit up.
LoadedArray mini_float_array(const MiniFloat& format, const Shape& shape, const Bytes& stored) {
  const unsigned codes = 1U << format.bits;
  float values[256];
  for (unsigned code = 0; code < codes; ++code) values[code] = format.value_of(code);
  return array_of_elements<float>(DType::f32, shape, [&](std::size_t index) {
    const std::uint64_t bit = std::uint64_t{index} * format.bits;
    const std::uint8_t* const first = stored.data + bit / 8;
    const unsigned window = first[0] + (bit % 8 + format.bits > 8 ? 256U * first[1] : 0);
    return values[(window >> (bit % 8)) % codes];
  });
}

LoadedArray unconverted_array(DType dtype, const Shape& shape, const Bytes& stored) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(stored.data) % dtype_size(dtype) == 0;
  if (stored.owner != nullptr && aligned && stored.size >= kSmallestSharedArray) return {dtype, shape, stored};
  std::uint8_t* copy = nullptr;
  return {dtype, shape, resized_bytes(stored, stored.size, copy)};
}

}  // namespace

void StoredLayout::add_axis(std::uint64_t extent) {
  if (shape.rank() == Shape::kMaxRank) fail_on_input("it has more than ", Shape::kMaxRank, " axes");
  if (extent > INT64_MAX) fail_on_input("its shape has too many elements: one axis has ", extent);
  shape.push_back(static_cast<std::int64_t>(extent));
}

std::uint64_t StoredLayout::bytes() const {
  check_extents((ErrorSubject::prefix() + "the header").c_str(), shape);
  const auto count = static_cast<std::uint64_t>(shape.numel());
  const std::size_t bits = stored_bits(type);
  if (count % 8 * bits % 8 != 0) fail_on_input(count, " values of ", bits, " bits do not fill whole bytes");
  return count / 8 * bits + count % 8 * bits / 8;
}

void check_stored_size(const StoredLayout& layout, std::uint64_t size) {
  const std::uint64_t needed = layout.bytes();
  if (size == needed) return;
  fail_on_input("shape ", layout.shape, " needs ", needed, " bytes, but there are ", size,
                size < needed ? ": the file is truncated or damaged" : ": something else follows the array");
}

LoadedArray load_array(const StoredLayout& layout, const Bytes& stored) {
  check_stored_size(layout, stored.size);
  const Shape& shape = layout.shape;
  const Bytes native = in_native_order(layout, stored);
  if (layout.type < StoredType::boolean) return unconverted_array(static_cast<DType>(layout.type), shape, native);
  switch (layout.type) {
    case StoredType::boolean: return converted_array<std::uint8_t, bool>(DType::boolean, shape, native);
    case StoredType::i16: return converted_array<std::int16_t, std::int32_t>(DType::i32, shape, native);
    case StoredType::u16: return converted_array<std::uint16_t, std::int32_t>(DType::i32, shape, native);
    case StoredType::u32: return converted_array<std::uint32_t, std::int64_t>(DType::i64, shape, native);
    case StoredType::u64: return converted_array<std::uint64_t, std::int64_t>(DType::i64, shape, native);
    case StoredType::f64: return converted_array<double, float>(DType::f32, shape, native);
    case StoredType::long_double: return converted_array<long double, float>(DType::f32, shape, native);
    default: return mini_float_array(mini_float_of(layout.type), shape, native);
  }
}

}  // namespace torshq::detail
