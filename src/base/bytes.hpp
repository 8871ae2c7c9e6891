// Where parsers get their bytes, where writers put them, and how their errors come to name the file.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/scoped.hpp"

namespace torshq::detail {

struct Bytes {
  const std::uint8_t* data = nullptr;
  std::size_t size = 0;
  std::shared_ptr<const void> owner;  // keeps them alive; null when they are the caller's, and must not be kept
  bool mapped = false;                // a whole file, as map_file() gave it

  static Bytes borrowed(const void* first, std::size_t count) {
    return {static_cast<const std::uint8_t*>(first), count, nullptr};
  }
  std::string_view view() const { return {reinterpret_cast<const char*>(data), size}; }
  bool starts_with(std::string_view prefix) const { return view().substr(0, prefix.size()) == prefix; }
  // Throws "<what> needs ... bytes at offset ..., but there are only ..." unless the range lies inside.
  Bytes slice(std::uint64_t offset, std::uint64_t count, std::string_view what) const;
  // The unsigned little-endian integer of `width` bytes at `offset`, checked like slice().
  std::uint64_t little_endian(std::uint64_t offset, std::size_t width, std::string_view what) const;
};

// Uninitialized, aligned memory from the host's allocator. Fill it through `writable`.
Bytes allocate_bytes(std::uint64_t size, std::uint8_t*& writable);
// The same, beginning with as much of `old` as fits.
Bytes resized_bytes(const Bytes& old, std::uint64_t size, std::uint8_t*& writable);

void append_little_endian(std::string& out, std::uint64_t value, std::size_t width);

class ByteSink : Pinned {
 public:
  virtual ~ByteSink() = default;
  virtual void write(const void* data, std::size_t size) = 0;
  void put(std::string_view bytes) { write(bytes.data(), bytes.size()); }
};

class StringSink final : public ByteSink {
 public:
  void write(const void* data, std::size_t size) override { bytes.append(static_cast<const char*>(data), size); }
  std::string bytes;
};

// While one lives, this thread's fail_on_input() errors, and so those of the parsers and of Json's accessors, begin
// "<subject>: ". They nest, outermost first.
class ErrorSubject : Pinned {
 public:
  [[nodiscard]] explicit ErrorSubject(std::string subject);
  ~ErrorSubject();
  static std::string prefix();

 private:
  std::string subject_;
  const ErrorSubject* outer_;
};

template <class... Parts>
[[noreturn]] void fail_on_input(const Parts&... parts) {
  fail(ErrorSubject::prefix(), parts...);
}

// The bytes of the well-formed UTF-8 character that `rest` begins with, or 0.
std::size_t utf8_length(std::string_view rest);
void require_utf8(std::string_view raw, const char* what);
std::string lower_case(std::string_view raw);  // of ASCII letters alone
std::string hex_digits(std::uint8_t byte);

// Text taken from a file, in quotes, shortened and with control characters escaped, so that it can go into a message.
std::string excerpt(std::string_view raw);
std::string quoted_list(const std::vector<std::string>& names);

// Throws, saying what it is, for what is often found in place of a model or data file: nothing at all, a Git LFS
// pointer, a web page, a pickle. Otherwise returns.
void refuse_lookalikes(const Bytes& bytes);

}  // namespace torshq::detail
