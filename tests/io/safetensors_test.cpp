#include "io/safetensors.hpp"

#include <cmath>

#include "io/helpers.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::detail {
namespace {

std::string entry(const std::string& dtype, const std::string& shape, std::size_t begin, std::size_t end) {
  return text(R"({"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":[)", begin, ",", end, "]}");
}

LoadedArray one_tensor(const std::string& dtype, const std::string& shape, const std::string& data) {
  const std::string file = safetensors_file("{\"w\":" + entry(dtype, shape, 0, data.size()) + "}", data);
  return read_safetensors(bytes_of(file)).arrays.at("w");
}

// NaN becomes -1, so that the values can be compared.
Floats decoded(const std::string& dtype, int count, const std::vector<std::uint8_t>& codes) {
  Floats values = elements<float>(one_tensor(dtype, text("[", count, "]"), raw_bytes(codes)));
  for (float& value : values) value = std::isnan(value) ? -1 : value;
  return values;
}

void check_bad_header(const std::string& header, std::size_t data_size, const std::string& cause) {
  check_refused([&] { read_safetensors(bytes_of(safetensors_file(header, std::string(data_size, '\0')))); }, {cause});
}

TEST_CASE("floating-point types of a byte or less load exactly, special values too") {
  CHECK(decoded("F8_E4M3", 5, {0x01, 0x78, 0x7E, 0xFE, 0x7F}) == Floats{0x1p-9F, 256, 448, -448, -1});
  CHECK(decoded("F8_E5M2", 5, {0x01, 0x7B, 0x7C, 0xFC, 0x7D}) == Floats{0x1p-16F, 57344, INFINITY, -INFINITY, -1});
  CHECK(decoded("F8_E4M3FNUZ", 3, {0x01, 0x7F, 0x80}) == Floats{0x1p-10F, 240, -1});
  CHECK(decoded("F8_E5M2FNUZ", 3, {0x01, 0xFF, 0x80}) == Floats{0x1p-17F, -57344, -1});
  CHECK(decoded("F8_E8M0", 4, {0, 127, 254, 255}) == Floats{0x1p-127F, 1, 0x1p127F, -1});
  CHECK(decoded("F4", 4, {0x71, 0x3F}) == Floats{0.5F, 6, -6, 1.5F});
  CHECK(decoded("F6_E2M3", 4, {0xC1, 0xF7, 0x23}) == Floats{0.125F, 7.5F, -7.5F, 1});
  CHECK(decoded("F6_E3M2", 4, {0xC1, 0xF7, 0x23}) == Floats{0.0625F, 28, -28, 0.5F});
  check_refused([] { decoded("F4", 3, {0, 0}); }, {"3 values of 4 bits do not fill whole bytes"});
}

TEST_CASE("unsigned integers widen without changing, and any true byte becomes 1") {
  CHECK(elements<std::int32_t>(one_tensor("U16", "[]", "\xFF\xFF"))[0] == 65535);
  CHECK(elements<std::int32_t>(one_tensor("I16", "[]", "\xFF\xFF"))[0] == -1);
  CHECK(elements<std::int64_t>(one_tensor("U32", "[]", "\xFF\xFF\xFF\xFF"))[0] == 4294967295);
  CHECK(one_tensor("BOOL", "[3]", {"\0\1\x80", 3}).bytes.view() == std::string_view("\0\1\1", 3));
  check_refused(
      [] {
        one_tensor("U64", "[2]", raw_bytes<std::uint64_t>({5, 1ULL << 63U}));
      },
      {"tensor \"w\": element 1 is 9223372036854775808"});
}

TEST_CASE("a large tensor is used in place when it is aligned, and copied when it is not") {
  const Floats values(5000, 1.5F);
  for (std::size_t padding = 0; padding < 4; ++padding) {
    const std::string header = "{\"w\":" + entry("F32", "[50,100]", 0, 20000) + "}" + std::string(padding, ' ');
    std::uint8_t* writable = nullptr;
    const std::string written = safetensors_file(header, raw_bytes(values));
    const Bytes file = resized_bytes(bytes_of(written), written.size(), writable);
    const LoadedArray array = read_safetensors(file).arrays.at("w");
    CHECK((array.bytes.owner == file.owner) == (header.size() % 4 == 0));
    CHECK(elements<float>(array) == values);
  }
}

#if defined(__linux__)
TEST_CASE("the mapped pages of tensors that were copied do not stay in memory") {
  const testing::TemporaryFolder folder;
  const Floats values(1 << 20, 1.5F);
  std::string header = "{\"w\":" + entry("F32", "[1048576]", 0, 4 << 20) + "}";
  header.resize(header.size() | 1U, ' ');
  write_file(folder / "odd.safetensors", safetensors_file(header, raw_bytes(values)));
  const Bytes file = map_file(folder / "odd.safetensors");
  CHECK(elements<float>(read_safetensors(file).arrays.at("w")) == values);
  const std::string mappings = read_file("/proc/self/smaps");
  CHECK(std::stoi(mappings.substr(mappings.find("Rss:", mappings.find("odd.safetensors")) + 4)) == 0);
}
#endif

TEST_CASE("safetensors entries may come in any order, with null metadata and empty tensors between") {
  const std::string header = text(R"({"__metadata__":null,"b":)", entry("U8", "[2]", 1, 3), R"(,"none":)",
                                  entry("F32", "[0,3]", 1, 1), R"(,"a":)", entry("I8", "[]", 0, 1), "}");
  const LoadedArrays arrays = read_safetensors(bytes_of(safetensors_file(header, "xyz"))).arrays;
  CHECK(arrays.at("a").bytes.view() == "x");
  CHECK(arrays.at("b").bytes.view() == "yz");
  CHECK(arrays.at("none").shape == Shape{0, 3});
}

TEST_CASE("a safetensors header that does not fit its data is refused") {
  const auto alone = [](const std::string& member) { return "{\"w\":" + member + "}"; };
  check_bad_header(alone(entry("C64", "[1]", 0, 8)), 8, "tensor \"w\": its dtype \"C64\" is complex");
  check_bad_header(alone(entry("Q4", "[1]", 0, 1)), 1, "\"Q4\" is not known");
  check_bad_header(alone(entry("F32", "[2,3]", 0, 20)), 20, "needs 24 bytes, but data_offsets is [0, 20]");
  check_bad_header(alone(entry("F32", "[500000000]", 0, 2'000'000'000)), 8, "truncated");
  check_bad_header(alone(entry("F32", "[4294967296,4294967296]", 0, 0)), 0, "too many elements");
  check_bad_header(alone(entry("F32", "[18446744073709551615]", 0, 0)), 0, "too many elements");
  check_bad_header(alone(entry("F32", "[-1]", 0, 4)), 4, "non-negative");
  check_bad_header(alone(entry("U8", "[1,1,1,1,1,1,1,1,1]", 0, 1)), 1, "more than 8 axes");
  check_bad_header(alone(entry("U8", "[2]", 1, 3)), 3, "follows a gap");
  check_bad_header(alone(entry("U8", "[2]", 0, 2)), 5, "3 bytes follow the last tensor");
  check_bad_header(alone(entry("U8", "[2]", 0, 2) + ",\"v\":" + entry("U8", "[2]", 1, 3)), 3, "\"v\" overlaps");
  check_bad_header(alone(R"({"dtype":"U8","shape":[]})"), 1, "\"data_offsets\" is missing");
  check_bad_header(R"({"__metadata__":{"step":3}})", 0, "metadata \"step\" should be a string");
}

}  // namespace
}  // namespace torshq::detail
