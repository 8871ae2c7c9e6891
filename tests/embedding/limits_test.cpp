// Files that claim more than the limits allow, or as much as they do, read within 1 GB of address space.
#include <sys/resource.h>

#include "../../examples/csv.hpp"
#include "embedding/child_process.hpp"
#include "io/helpers.hpp"
#include "io/idx.hpp"
#include "io/tensor_files.hpp"
#include "io/zip.hpp"
#include "onnx/onnx.hpp"
#include "onnx/proto/proto.hpp"

namespace torshq::testing {
namespace {

using detail::npy_file;
using detail::safetensors_file;

using Reader = void (*)(const std::string& file);
void as_tensors(const std::string& file) { load_tensors(file.data(), file.size()); }
void as_json(const std::string& file) { detail::Json::parse(file, "file"); }
void as_idx(const std::string& file) { detail::read_idx(detail::bytes_of(file)); }
void as_onnx(const std::string& file) { load_onnx(file.data(), file.size()); }
void as_csv(const std::string& file) { csv::parse(file); }

// The gigabyte is counted from what is mapped already, which for a process that has had threads is much.
void check_refused_within_1gb(Reader read, const std::string& file, const std::string& cause) {
  const auto mapped = std::stoull(detail::read_file("/proc/self/statm")) * static_cast<rlim_t>(getpagesize());
  const rlimit limit{mapped + 1'000'000'000, mapped + 1'000'000'000};
  const ChildOutcome outcome = in_child([&] {
    if (setrlimit(RLIMIT_AS, &limit) != 0) return 2;
    read(file);
    return 0;
  });
  check_child_threw(outcome, cause);
}

std::string repeated(const std::string& piece, std::size_t times) {
  std::string all = piece;
  while (all.size() < piece.size() * times) all += all;
  all.resize(piece.size() * times);
  return all;
}

// One DEFLATE block of fixed codes: `start`, whose bytes are below 144, and then its last byte 2 GB times more.
std::string deflate_bomb(const std::string& start) {
  std::string stream;
  unsigned used = 0;
  const auto put = [&](unsigned code, unsigned bits) {
    for (; bits-- > 0; ++used) {
      if (used % 8 == 0) stream += '\0';
      stream.back() = static_cast<char>(static_cast<unsigned char>(stream.back()) | (code >> bits & 1U) << used % 8);
    }
  };
  put(0b110, 3);
  for (const char byte : start) put(0x30U + static_cast<unsigned char>(byte), 8);
  const auto put_match = [&] { put(0b1100'0101'00000, 13); };  // 258 bytes, from 1 back
  while (used % 8 != 0) put_match();
  const std::size_t aligned = stream.size();
  for (int match = 0; match < 8; ++match) put_match();
  return stream + repeated(stream.substr(aligned), 1'000'000) + '\0';
}

TEST_CASE("a claim of 2 GB does run out of memory under the cap" * doctest::skip(kSanitizer)) {
  const Reader trusting = [](const std::string& /*file*/) {
    std::uint8_t* writable = nullptr;
    detail::allocate_bytes(2'000'000'000, writable);
  };
  check_refused_within_1gb(trusting, "", "out of memory");
}

// A sanitizer maps far more than it uses.
TEST_CASE("hostile tensor files are refused by their cause" * doctest::skip(kSanitizer)) {
  const auto tensor_of = [](const std::string& shape, const std::string& end) {
    return safetensors_file(R"({"x":{"dtype":"U8","shape":[)" + shape + R"(],"data_offsets":[0,)" + end + "]}}", "x");
  };
  const auto check = [](const std::string& file, const char* cause) {
    check_refused_within_1gb(as_tensors, file, cause);
  };
  check(detail::patched(tensor_of("1", "1"), 0, 2'000'000'000, 8), "the most is 100000000");
  check(tensor_of("2000000000", "2000000000"), "truncated");
  check(tensor_of("1,1,1,1,1,1,1,1,1", "1"), "more than 8 axes");
  check(tensor_of(repeated("[", 100'000), "1"), "nested more than 64 deep");

  check(std::string("\x93NUMPY\2\0\xFF\xFF\xFF\x7F", 12), "the limit is 65535");
  check(npy_file("'<f8'", "(2000000000,)", "x"), "needs 16000000000 bytes");
  check(npy_file("'|u1'", "(1,1,1,1,1,1,1,1,1)", "x"), "more than 8 axes");
  check(npy_file(repeated("[", 60'000), "(1,)", "x"), "structured");

  detail::StringSink sink;
  detail::ZipWriter writer(sink);
  writer.add("x.npy", "packed", {});
  writer.finish();
  const std::size_t entry = sink.bytes.find("PK\1\2");
  check(detail::patched(detail::patched(sink.bytes, entry + 10, 8, 2), entry + 55, 2'000'000'000, 8), "cannot hold");

  // The directory's one entry over and over, with the 64-bit end record and its locator brought into line.
  const std::size_t end = sink.bytes.find("PK\6\6");
  const std::string directory = repeated(sink.bytes.substr(entry, end - entry), 1'000'001);
  const std::string tail = detail::patched(sink.bytes.substr(end), 40, directory.size(), 8);
  check(sink.bytes.substr(0, entry) + directory + detail::patched(tail, 64, entry + directory.size(), 8),
        "more than 1000000 members");

  const std::string gzip("\x1F\x8B\x08\0\0\0\0\0\0\0", 10);
  check_refused_within_1gb(as_idx, gzip + deflate_bomb({"\0\0\x08\1\0\0\0\1x", 9}), "needs 1 bytes");
  check_refused_within_1gb(as_idx, {"\0\0\x08\1\x7F\0\0\0x", 9}, "needs 2130706432 bytes");
}

TEST_CASE("hostile JSON, ONNX and CSV files are refused by their cause" * doctest::skip(kSanitizer)) {
  namespace onnx = detail::onnx;
  check_refused_within_1gb(as_json, "[" + repeated("0,", 20'000'000), "more than 4000000 values");

  check_refused_within_1gb(as_onnx, "\x3A\xFF\xFF\xFF\xFF\x07", "needs 2147483647 bytes");
  // A graph of 4,194,304 empty nodes, each of which takes a hundred times its two bytes in memory.
  check_refused_within_1gb(as_onnx, "\x3A\x80\x80\x80\x04" + repeated({"\x0A\0", 2}, 1 << 22), "more than 2000000");
  const auto with_weight_of = [](const std::vector<std::int64_t>& extents) {
    onnx::ModelProto model{10, {{"", 21}}};
    model.graph.initializers.push_back(onnx::make_tensor("w", detail::Element::u8, extents, "x", 1));
    model.graph.outputs.push_back({"w", detail::Element::u8});
    return onnx::serialize(model);
  };
  check_refused_within_1gb(as_onnx, with_weight_of({2'000'000'000}), "2000000000 bytes");
  check_refused_within_1gb(as_onnx, with_weight_of(std::vector<std::int64_t>(9, 1)), "8 axes");

  check_refused_within_1gb(as_csv, repeated(",", 100'000), "more than 16384 columns");
  check_refused_within_1gb(as_csv, repeated("a,", 16'000) + "\n" + repeated("1\n", 7000), "more than 100000000 cells");
}

}  // namespace
}  // namespace torshq::testing
