#include "io/idx.hpp"

#include "io/inflate.hpp"

namespace torshq::detail {
namespace {

constexpr std::uint64_t idx_header_size(int rank) { return 4 + 4 * static_cast<std::uint64_t>(rank); }

StoredType idx_type(std::uint8_t code) {
  switch (code) {
    case 0x08: return StoredType::u8;
    case 0x09: return StoredType::i8;
    case 0x0B: return StoredType::i16;
    case 0x0C: return StoredType::i32;
    case 0x0D: return StoredType::f32;
    case 0x0E: return StoredType::f64;
    default: fail_on_input("its IDX type 0x", hex_digits(code), " is not known");
  }
}

StoredLayout read_idx_header(const Bytes& file) {
  refuse_lookalikes(file);
  const Bytes magic = file.slice(0, 4, "the IDX header");
  if (magic.data[0] != 0 || magic.data[1] != 0) {
    fail_on_input("it is not an IDX file: it begins ", excerpt(file.view().substr(0, 12)));
  }
  StoredLayout layout;
  layout.type = idx_type(magic.data[2]);
  layout.big_endian = true;
  for (int axis = 0; axis < magic.data[3]; ++axis) {
    std::uint64_t extent = 0;
    for (const char byte : file.slice(idx_header_size(axis), 4, "the IDX header").view()) {
      extent = extent * 256 + static_cast<std::uint8_t>(byte);
    }
    layout.add_axis(extent);
  }
  return layout;
}

// The header says how much to unpack, and one byte more shows whether anything follows.
Bytes gunzip_idx(const Bytes& file) {
  const StoredLayout layout = read_idx_header(gunzip_at_most(file, idx_header_size(Shape::kMaxRank + 1)));
  const std::uint64_t size = idx_header_size(layout.shape.rank()) + layout.bytes();
  check_expansion(file.size, size);
  return gunzip_at_most(file, size + 1);
}

}  // namespace

LoadedArray read_idx(const Bytes& file) {
  const Bytes plain = is_gzip(file) ? gunzip_idx(file) : file;
  const StoredLayout layout = read_idx_header(plain);
  const std::uint64_t start = idx_header_size(layout.shape.rank());
  return load_array(layout, plain.slice(start, plain.size - start, "the data"));
}

}  // namespace torshq::detail
