// The libFuzzer target for the CSV reader of the examples.
#include "fuzz/csv_property.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (!csv::is_refused_or_read_soundly({reinterpret_cast<const char*>(data), size})) std::abort();
  return 0;
}
