#include "io/helpers.hpp"
#include "io/npy.hpp"
#include "io/zip.hpp"

namespace torshq::detail {
namespace {

using namespace std::string_literals;

LoadedArray from_npy(const std::string& file) { return read_npy(bytes_of(file)); }

void check_bad_npy(const std::string& file, const std::string& cause) {
  check_refused([&] { from_npy(file); }, {cause});
}

void check_bad_npz(const std::string& file, const std::string& cause) {
  check_refused([&] { read_npz(bytes_of(file)); }, {cause});
}

std::string archive_of(const std::vector<std::pair<std::string, std::string>>& members) {
  StringSink sink;
  ZipWriter writer(sink);
  for (const auto& [name, contents] : members) writer.add(name, {}, bytes_of(contents));
  writer.finish();
  return sink.bytes;
}

TEST_CASE("a big-endian Fortran-order array of three axes is put in row-major order") {
  std::string data;
  for (char value = 0; value < 12; ++value) data += {1, value};
  const LoadedArray array = from_npy(npy_file("'>i2'", "(2, 3, 2)", data, "True"));
  CHECK(array.shape == Shape{2, 3, 2});
  CHECK(elements<int>(array) == std::vector<int>{256, 262, 258, 264, 260, 266, 257, 263, 259, 265, 261, 267});
}

TEST_CASE("an npy header is read in every version and spelling") {
  const std::string header = "{ \"shape\" : (1L,2L,) ,\"fortran_order\":False,\"descr\":\"float32\",}  \n";
  for (const std::string& start : {"\x93NUMPY\1\0"s, "\x93NUMPY\2\0"s, "\x93NUMPY\3\0"s}) {
    const LoadedArray array = from_npy(with_length(start, header, start[6] == 1 ? 2 : 4) + raw_bytes<float>({3, 4}));
    CHECK(array.shape == Shape{1, 2});
    CHECK(elements<float>(array) == Floats{3, 4});
  }
  CHECK(from_npy(npy_file("'?'", "()", "\1")).dtype == DType::boolean);
  const std::string long_double = text("'=f", sizeof(long double), "'");
  CHECK(elements<float>(from_npy(npy_file(long_double, "(1,)", raw_bytes<long double>({2.5L})))) == Floats{2.5F});
}

TEST_CASE("NumPy types that are not real numbers are refused by name") {
  check_bad_npy(npy_file("'<c8'", "(1,)", ""), "\"<c8\" (complex numbers)");
  check_bad_npy(npy_file("'|O'", "(1,)", ""), "pickled Python objects");
  check_bad_npy(npy_file("'<U5'", "(1,)", ""), "text");
  check_bad_npy(npy_file("'<M8[s]'", "(1,)", ""), "dates");
  check_bad_npy(npy_file("[('x', '<f4')]", "(1,)", ""), "structured");
}

TEST_CASE("a malformed npy file is refused with the cause") {
  check_bad_npy(npy_file("'<f8'", "(100000, 100000)", "1234"), "needs 80000000000 bytes, but there are 4");
  check_bad_npy(npy_file("'|u1'", "(2,)", "123"), "something else follows");
  check_bad_npy(npy_file("'|u1'", "(99999999999999999999,)", ""), "too many elements");
  check_bad_npy(npy_file("'|u1'", "(-1,)", ""), "expected an extent");
  check_bad_npy(npy_file("'|u1'", "(), 'shape': ()", "1"), "repeated key \"shape\"");
  check_bad_npy(npy_file("'|u1'", "()", "1", "0"), "True or False");
  check_bad_npy(with_length("\x93NUMPY\1\0"s, "{'descr': 'u1'}", 2), "lacks the key");
  check_bad_npy("\x93NUMPY\4\0"s, "version 4");
  check_bad_npy("\x93NUMPY\2\0\0\0\0\x7F"s, "the limit is 65535");
}

TEST_CASE("an npz member is named without its extension, and clutter is passed over") {
  const std::string array = npy_file("'|u1'", "(2,)", "ab");
  const std::string archive = archive_of({{"a/", ""}, {"a/w.npy", array}, {"__MACOSX/a/._w.npy", "?"}, {"v", array}});
  const std::string comment = "holds PK\5\6 and goes on for long enough to pass for a record";
  const LoadedArrays arrays = read_npz(bytes_of(patched(archive, archive.size() - 2, comment.size(), 2) + comment));
  CHECK(arrays.size() == 2);
  CHECK(arrays.at("a/w").bytes.view() == "ab");
  CHECK(arrays.at("v").bytes.view() == "ab");
  check_bad_npz(archive_of({{"w", array}, {"w.npy", array}}), "the same name");
  check_bad_npz(archive_of({{"notes.txt", "hello"}}), "member \"notes.txt\": it is not a NumPy array");
}

TEST_CASE("a damaged or unreadable npz member is refused by name") {
  const std::string file = sample("types.npz");
  const std::size_t entry = file.find("PK\1\2");
  check_bad_npz(patched(file, entry + 8, 1, 2), "member \"<f8.npy\": it is encrypted");
  check_bad_npz(patched(file, entry + 10, 12, 2), "compressed with bzip2");
  check_bad_npz(patched(file, entry + 16, 0, 4), "checksum does not match");
  check_bad_npz(patched(file, entry + 24, 4'000'000'000, 4), "compressed bytes cannot hold");
  check_bad_npz(patched(file, entry + 24, 50'000, 4), "needs 48 bytes");
  check_bad_npz(patched(file, entry + 20, 300, 4), "overlaps another");
  check_bad_npz(patched(file, entry + 42, 1, 4), "not where it should be");
}

TEST_CASE("the CRC-32 of the standard check string is right, whole or in parts") {
  CHECK(crc32_of(bytes_of("123456789")) == 0xCBF43926U);
  CHECK(crc32_of(bytes_of("6789"), crc32_of(bytes_of("12345"))) == 0xCBF43926U);
}

}  // namespace
}  // namespace torshq::detail
