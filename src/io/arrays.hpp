// Arrays as files store them, and as tensors need them. The formats deal in these, and never see a Tensor.
#pragma once
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/bytes.hpp"
#include "base/dtype.hpp"
#include "base/shape.hpp"

namespace torshq::detail {

// The first eight are DType's. The rest load as the nearest of those: i16 and u16 as i32, u32 and u64 as i64, and the
// floating-point types as f32.
// clang-format off
enum class StoredType {
  f32, f16, bf16, i8, u8, i32, i64, boolean,
  i16, u16, u32, u64, f64, long_double,
  f8_e4m3, f8_e5m2, f8_e4m3_fnuz, f8_e5m2_fnuz, f8_e8m0, f6_e2m3, f6_e3m2, f4_e2m1
};
// clang-format on

constexpr StoredType stored_type_of(DType dtype) { return static_cast<StoredType>(dtype); }

struct StoredLayout {
  StoredType type = StoredType::f32;
  Shape shape;
  bool big_endian = false;
  bool column_major = false;

  void add_axis(std::uint64_t extent);  // refuses too many, or too long
  std::uint64_t bytes() const;          // refuses a shape with too many elements
};

// Row-major, aligned, in the host's byte order, and with an owner.
struct LoadedArray {
  DType dtype = DType::f32;
  Shape shape;
  Bytes bytes;
};
using LoadedArrays = std::map<std::string, LoadedArray>;

// Large arrays that need no conversion refer to `stored`, if that has an owner. Throws unless it is the right size.
LoadedArray load_array(const StoredLayout& layout, const Bytes& stored);
void check_stored_size(const StoredLayout& layout, std::uint64_t size);

// The bytes are asked for when their turn comes, so that a save holds one array's copy at a time.
struct ArrayToSave {
  std::string name;
  DType dtype;
  Shape shape;
  std::function<Bytes()> bytes;
};

}  // namespace torshq::detail
