// One libFuzzer target for each parser of src/io. TORSHQ_FUZZ_TARGET names its property.
#include <cstdlib>

#include "fuzz/io_properties.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace torshq::detail;
  if (properties::TORSHQ_FUZZ_TARGET(Bytes::borrowed(data, size)) == properties::Verdict::broken) std::abort();
  return 0;
}
