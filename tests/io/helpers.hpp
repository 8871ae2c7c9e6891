// Hand-made files, and ways to look at what is read from them.
#pragma once
#include <doctest/doctest.h>

#include <cstring>
#include <string>
#include <vector>

#include "base/half.hpp"
#include "base/host.hpp"
#include "fuzz/io_properties.hpp"
#include "io/file.hpp"

namespace torshq::detail {

using properties::bytes_of;
using Floats = std::vector<float>;

inline std::string sample_path(const std::string& name) { return TORSHQ_TESTS_DIR "/io/files/" + name; }
inline std::string sample(const std::string& name) { return read_file(sample_path(name)); }

// Checks that the action throws an Error that says all of this, and asks for no large block on the way.
template <class Action>
void check_refused(const Action& action, std::initializer_list<std::string> phrases) {
  static std::size_t largest = 0;
  largest = 0;
  const auto allocate = [](std::size_t size, std::size_t alignment) {
    largest = std::max(largest, size);
    return ::operator new (size, std::align_val_t{alignment});
  };
  set_allocator(
      {allocate, [](void* memory, std::size_t) { ::operator delete (memory, std::align_val_t{kAlignment}); }});
  const AtExit restore([] { set_allocator({}); });
  std::string message = "(nothing was thrown)";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& phrase : phrases) {
    CHECK_MESSAGE(message.find(phrase) != std::string::npos, "\"", phrase, "\" is not in: ", message);
  }
  CHECK(largest < 1'000'000);
}

template <class T>
std::string raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <class T>
std::vector<T> elements(const LoadedArray& array) {
  const T* const first = reinterpret_cast<const T*>(array.bytes.data);
  return {first, first + array.bytes.size / sizeof(T)};
}

inline std::string with_length(std::string start, const std::string& header, std::size_t width) {
  append_little_endian(start, header.size(), width);
  return start + header;
}

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  return with_length("", header, 8) + data;
}

inline std::string npy_file(const std::string& descr, const std::string& shape, const std::string& data,
                            const std::string& fortran_order = "False") {
  const std::string header =
      "{'descr': " + descr + ", 'fortran_order': " + fortran_order + ", 'shape': " + shape + "}\n";
  return with_length({"\x93NUMPY\1\0", 8}, header, 2) + data;
}

inline std::string patched(std::string file, std::size_t offset, std::uint64_t value, std::size_t width) {
  std::string bytes;
  append_little_endian(bytes, value, width);
  return file.replace(offset, width, bytes);
}

}  // namespace torshq::detail
