// The libFuzzer target for the ONNX parser and importer.
#include <cstdlib>

#include "base/host.hpp"
#include "fuzz/onnx_property.hpp"

// A valid model may compute an index or a shape from a tensor of any size. Running out of memory is then the answer.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const auto allocate = [](std::size_t bytes, std::size_t alignment) {
    return bytes > (16U << 20U) ? nullptr : std::aligned_alloc(alignment, torshq::detail::aligned_size(bytes));
  };
  torshq::set_allocator({allocate, [](void* memory, std::size_t /*bytes*/) { std::free(memory); }});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace torshq::detail;
  if (properties::onnx_model(Bytes::borrowed(data, size)) == properties::Verdict::broken) std::abort();
  return 0;
}
