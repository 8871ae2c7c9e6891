// The model target without libFuzzer. If a seed no longer loads, the fuzzer reaches nothing: see fuzz/make_seeds.cpp.
#include <doctest/doctest.h>

#include "fuzz/model_property.hpp"
#include "io/file.hpp"
#include "support/mutate.hpp"

namespace torshq::detail::properties {
namespace {

TEST_CASE("a saved model that is changed and resealed is refused, or runs") {
  for (const std::string name : {"images", "tokens", "lstm", "onnx-images", "onnx-tokens", "onnx-branches"}) {
    INFO(name);
    const std::string original = read_file(TORSHQ_TESTS_DIR "/fuzz/files/" + name + ".safetensors");
    REQUIRE(resealed(original) == original);
    REQUIRE(loads_and_runs(bytes_of(original)) == Verdict::read);

    std::string longer = original;
    longer.insert(end_of_header(original, 8), 8, ' ');
    CHECK(loads_and_runs(bytes_of(longer)) == Verdict::refused);
    CHECK(saved_model(bytes_of(longer)) == Verdict::read);

    for (std::uint64_t seed = 0; seed < 200; ++seed) {
      if (saved_model(bytes_of(testing::mutated(original, seed))) == Verdict::broken) FAIL("seed ", seed);
    }
  }
}

}  // namespace
}  // namespace torshq::detail::properties
