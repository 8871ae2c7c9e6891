// The libFuzzer target for the ONNX parser and importer.
#include <cstdlib>

#include "fuzz/limited_memory.hpp"
#include "fuzz/onnx_property.hpp"

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  torshq::detail::properties::refuse_large_allocations();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace torshq::detail;
  if (properties::onnx_model(Bytes::borrowed(data, size)) == properties::Verdict::broken) std::abort();
  return 0;
}
