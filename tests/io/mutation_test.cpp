#include "io/helpers.hpp"
#include "support/mutate.hpp"

namespace torshq::detail {
namespace {

using properties::Verdict;

// On a block of just the right size, so that a sanitizer sees any read past its end.
Verdict judge(Verdict (*property)(const Bytes&), const std::string& input) {
  const std::vector<char> exact(input.begin(), input.end());
  return property(Bytes::borrowed(exact.data(), exact.size()));
}

void check_parser(Verdict (*property)(const Bytes&), const std::string& name) {
  INFO(name);
  const std::string original = sample(name);
  REQUIRE(judge(property, original) == Verdict::read);
  for (std::size_t size = 0; size < original.size(); ++size) {
    if (judge(property, original.substr(0, size)) != Verdict::refused) FAIL("it was read when cut to ", size, " bytes");
  }
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    if (judge(property, testing::mutated(original, seed)) == Verdict::broken) FAIL("seed ", seed);
  }
}

TEST_CASE("every parser refuses every truncation, and either refuses a mutated file or reads it consistently") {
  check_parser(properties::json, "document.json");
  check_parser(properties::safetensors, "types.safetensors");
  check_parser(properties::npy, "fortran.npy");
  check_parser(properties::npz, "stored.npz");
  check_parser(properties::npz, "types.npz");
  check_parser(properties::inflate, "images.deflate");
  check_parser(properties::idx, "images.idx.gz");
  check_parser(properties::idx, "labels.idx");
}

}  // namespace
}  // namespace torshq::detail
