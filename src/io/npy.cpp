#include "io/npy.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "io/zip.hpp"

namespace torshq::detail {
namespace {

// NumPy writes the code, and reads all three spellings.
struct NpyType {
  StoredType type;
  std::string_view code;
  std::string_view letter;
  std::string_view name;
};
constexpr NpyType kNpyTypes[] = {
    {StoredType::boolean, "b1", "?", "bool"},
    {StoredType::i8, "i1", "b", "int8"},
    {StoredType::u8, "u1", "B", "uint8"},
    {StoredType::i16, "i2", "h", "int16"},
    {StoredType::u16, "u2", "H", "uint16"},
    {StoredType::i32, "i4", "i", "int32"},
    {StoredType::u32, "u4", "I", "uint32"},
    {StoredType::i64, "i8", "q", "int64"},
    {StoredType::u64, "u8", "Q", "uint64"},
    {StoredType::f16, "f2", "e", "float16"},
    {StoredType::f32, "f4", "f", "float32"},
    {StoredType::f64, "f8", "d", "float64"},
    // Its bits differ from platform to platform and the file does not say which it has; like NumPy, take the host's.
    {StoredType::long_double,
     sizeof(long double) == 16   ? "f16"
     : sizeof(long double) == 12 ? "f12"
                                 : "f8",
     "g", "longdouble"},
};

const char* npy_kind_name(std::string_view code) {
  switch (code.empty() ? '\0' : code[0]) {
    case 'c': return "complex numbers";
    case 'O': return "pickled Python objects";
    case 'S':
    case 'U': return "text";
    case 'M':
    case 'm': return "dates or times";
    case 'V': return "raw bytes";
    default: return "no type that is known here";
  }
}

void read_npy_type(std::string_view descr, StoredLayout& layout) {
  const bool has_order = descr.find_first_of("<>|=") == 0;
  const std::string_view code = descr.substr(has_order ? 1 : 0);
  layout.big_endian = has_order && descr[0] == '>';
  for (const NpyType& known : kNpyTypes) {
    if (code == known.code || code == known.letter || code == known.name) {
      layout.type = known.type;
      return;
    }
  }
  fail_on_input("its dtype ", excerpt(descr), " (", npy_kind_name(code), ") cannot be loaded");
}

// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view header) : rest_(header) {}

  StoredLayout parse() {
    std::vector<std::string_view> missing = {"descr", "fortran_order", "shape"};
    expect("{");
    parse_items("}", [&] {
      const std::string_view key = parse_string();
      const auto found = std::find(missing.begin(), missing.end(), key);
      if (found == missing.end()) fail_on_input("the header has the unknown or repeated key ", excerpt(key));
      missing.erase(found);
      expect(":");
      parse_member(key);
    });
    if (!missing.empty()) fail_on_input("the header lacks the key ", excerpt(missing[0]));
    skip_space();
    if (!rest_.empty()) expected("its end");
    return layout_;
  }

 private:
  [[noreturn]] void expected(std::string_view wanted) const {
    fail_on_input("the header is malformed: expected ", std::string(wanted), ", found ", excerpt(rest_.substr(0, 12)));
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view token) {
    skip_space();
    const bool found = rest_.substr(0, token.size()) == token;
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  void expect(std::string_view token) {
    if (!take(token)) expected(token);
  }

  // Python allows a comma after the last item.
  template <class ParseItem>
  void parse_items(std::string_view close, const ParseItem& parse_item) {
    while (!take(close)) {
      parse_item();
      if (!take(",")) return expect(close);
    }
  }

  std::string_view parse_string() {
    const char quote = take("'") ? '\'' : take("\"") ? '"' : '\0';
    const std::size_t length = rest_.find(quote);
    if (quote == '\0' || length == std::string_view::npos) expected("a string");
    return std::exchange(rest_, rest_.substr(length + 1)).substr(0, length);
  }

  std::uint64_t parse_extent() {
    const std::size_t length = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    if (length == 0) expected("an extent");
    if (length > 19) fail_on_input("its shape has too many elements: one axis has ", excerpt(rest_.substr(0, length)));
    std::uint64_t extent = 0;
    for (const char digit : rest_.substr(0, length)) extent = extent * 10 + static_cast<std::uint64_t>(digit - '0');
    rest_.remove_prefix(length);
    take("L");  // Python 2
    return extent;
  }

  void parse_member(std::string_view key) {
    if (key == "descr") {
      if (take("[") || take("("))
        fail_on_input("its dtype is structured, which cannot be loaded; save each field alone");
      read_npy_type(parse_string(), layout_);
    } else if (key == "shape") {
      expect("(");
      parse_items(")", [this] { layout_.add_axis(parse_extent()); });
    } else {
      layout_.column_major = take("True");
      if (!layout_.column_major && !take("False")) expected("True or False");
    }
  }

  std::string_view rest_;
  StoredLayout layout_;
};

struct NpyHeader {
  StoredLayout layout;
  std::uint64_t end;
};

NpyHeader read_npy_header(const Bytes& file) {
  if (!is_npy(file)) fail_on_input("it is not a NumPy array: it begins ", excerpt(file.view().substr(0, 12)));
  const std::uint64_t version = file.little_endian(6, 1, "the version");
  if (version < 1 || version > 3) fail_on_input("it is .npy version ", version, "; versions 1 to 3 can be read");
  const std::size_t width = version == 1 ? 2 : 4;
  const std::uint64_t size = file.little_endian(8, width, "the header's length");
  if (size > kMaxNpyHeader) fail_on_input("its header claims ", size, " bytes, but the limit is ", kMaxNpyHeader);
  return {NpyHeaderParser(file.slice(8 + width, size, "the header").view()).parse(), 8 + width + size};
}

std::string npy_header_for(const ArrayToSave& array) {
  const NpyType* const type = std::find_if(std::begin(kNpyTypes), std::end(kNpyTypes), [&](const NpyType& known) {
    return known.type == stored_type_of(array.dtype);
  });
  if (type == std::end(kNpyTypes)) {
    fail_on_input("tensor ", excerpt(array.name), " is ", array.dtype,
                  ", which NumPy does not have; convert it to f32, ", "or save it as safetensors");
  }
  std::string extents = array.shape.str();
  extents = extents.substr(1, extents.size() - 2) + (array.shape.rank() == 1 ? "," : "");
  std::string literal = text("{'descr': '", dtype_size(array.dtype) == 1 ? '|' : '<', std::string(type->code),
                             "', 'fortran_order': False, 'shape': (", extents, "), }");
  constexpr std::size_t kPreambleSize = 10;
  literal.resize(aligned_size(kPreambleSize + literal.size() + 1) - kPreambleSize, ' ');
  literal.back() = '\n';

  std::string header("\x93NUMPY\1\0", 8);
  append_little_endian(header, literal.size(), 2);
  return header + literal;
}

// Folders, and what macOS adds when it packs one.
bool is_archive_clutter(const std::string& name) {
  const std::string last_part = name.substr(name.rfind('/') + 1);
  return (last_part.empty() && !name.empty()) || last_part == ".DS_Store" || name.rfind("__MACOSX/", 0) == 0;
}

}  // namespace

LoadedArray read_npy(const Bytes& file) {
  const NpyHeader header = read_npy_header(file);
  return load_array(header.layout, file.slice(header.end, file.size - header.end, "the data"));
}

LoadedArrays read_npz(const Bytes& file) {
  constexpr std::string_view kSuffix = ".npy";
  LoadedArrays arrays;
  for (const ZipMember& member : zip_members(file)) {
    if (is_archive_clutter(member.name)) continue;
    const ErrorSubject subject("member " + excerpt(member.name));
    // The header is unpacked first, so that a size which does not fit it is refused before it is allocated.
    const NpyHeader header =
        read_npy_header(member.first_bytes(std::min<std::uint64_t>(member.size, 12 + kMaxNpyHeader)));
    check_stored_size(header.layout, member.size - header.end);

    std::string name = member.name;
    const std::size_t stem = name.size() - std::min(name.size(), kSuffix.size());
    if (name.substr(stem) == kSuffix) name.resize(stem);
    if (!arrays.emplace(name, read_npy(member.contents())).second) fail_on_input("another member has the same name");
  }
  return arrays;
}

void write_npy(ByteSink& sink, const ArrayToSave& array) {
  sink.put(npy_header_for(array));
  sink.put(array.bytes().view());
}

void write_npz(ByteSink& sink, const std::vector<ArrayToSave>& arrays) {
  ZipWriter writer(sink);
  for (const ArrayToSave& array : arrays) {
    require_utf8(array.name, "the tensor name");
    const std::string name = array.name + ".npy";
    if (is_archive_clutter(name)) fail_on_input("the name ", excerpt(array.name), " cannot be kept in an .npz file");
    const std::string header = npy_header_for(array);
    writer.add(name, header, array.bytes());
  }
  writer.finish();
}

}  // namespace torshq::detail
