#include "io/idx.hpp"

#include "io/helpers.hpp"
#include "io/inflate.hpp"

namespace torshq::detail {
namespace {

using namespace std::string_literals;

// One stored block. `header` holds the flags and all that follows them.
std::string gzip_member(const std::string& contents, const std::string& header = std::string(7, '\0')) {
  std::string member = "\x1F\x8B\x08" + header + "\1";
  append_little_endian(member, contents.size(), 2);
  append_little_endian(member, ~contents.size(), 2);
  member += contents;
  append_little_endian(member, crc32_of(bytes_of(contents)), 4);
  append_little_endian(member, contents.size(), 4);
  return member;
}

void check_bad_idx(const std::string& file, const std::string& cause) {
  check_refused([&] { read_idx(bytes_of(file)); }, {cause});
}

void check_bad_stream(const std::string& stream, const std::string& cause) {
  check_refused([&] { inflate_at_most(bytes_of(stream), 100); }, {cause});
}

TEST_CASE("a gzipped IDX file unpacks to the pixels that went in") {
  const LoadedArray images = read_idx(bytes_of(sample("images.idx.gz")));
  REQUIRE(images.shape == Shape{30, 20, 17});
  CHECK(images.dtype == DType::u8);
  std::vector<std::uint8_t> expected(images.bytes.size);
  for (std::size_t at = 0; at < expected.size(); ++at) {
    expected[at] = static_cast<std::uint8_t>(at % 7 == 0 ? at * at % 251 : at % 3);
  }
  CHECK(elements<std::uint8_t>(images) == expected);
}

TEST_CASE("gzip members may follow one another, carry optional fields, and be padded with zeros") {
  const std::string labels = sample("labels.idx");
  const std::string every_field = "\x1E\0\0\0\0\0\0"s + "\2\0xy"s + "name\0comment\0"s + "cc";
  const std::string file = gzip_member(labels.substr(0, 5), every_field) + gzip_member(labels.substr(5)) + "\0\0"s;
  CHECK(elements<int>(read_idx(bytes_of(file))) == std::vector<int>{1, -2, 300});
}

TEST_CASE("a damaged IDX file is refused with the cause") {
  const std::string file = sample("images.idx.gz");
  check_bad_idx(patched(file, file.size() - 8, 0, 4), "checksum does not match");
  check_bad_idx(file + "and some more text", "is not gzip data");
  check_bad_idx(gzip_member("\0\0\x08\2\0\1\0\0\0\1\0\0"s + std::string(100, 'x')), "compressed bytes cannot hold");
  check_bad_idx(gzip_member("\0\0\x08\1\0\x80\0\0"s + std::string(20'000, 'x')), "needs 8388608 bytes");
  check_bad_idx(gzip_member(sample("labels.idx") + "x"), "something else follows");
  check_bad_idx("\0\0\x07\1\0\0\0\0"s, "type 0x07");
  check_bad_idx("label,pixel1\n", "not an IDX file: it begins \"label,pixel1\"");
}

TEST_CASE("a damaged DEFLATE stream is refused with the cause") {
  check_bad_stream("\x07", "no known type");
  check_bad_stream("\1\1\0\0\0x"s, "two different lengths");
  check_bad_stream("\1\2\0\xFD\xFFx"s, "ends early");
  check_bad_stream("\x03\x02\0"s, "before the start");
  check_bad_stream("\x05\0\x92\x04"s, "too many codes");
}

}  // namespace
}  // namespace torshq::detail
