#include "base/bytes.hpp"

#include <algorithm>
#include <cstring>

#include "base/host.hpp"
#include "base/out_of_memory.hpp"

namespace torshq::detail {
namespace {

const ErrorSubject*& innermost_error_subject() {
  static thread_local const ErrorSubject* subject = nullptr;
  return subject;
}

bool is_markup(std::string_view start) {
  const std::string lower = lower_case(start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size())));
  return lower.rfind("<!doctype html", 0) == 0 || lower.rfind("<html", 0) == 0 || lower.rfind("<?xml", 0) == 0;
}

// Protocols 2 to 5, bare or inside the zip archive that torch.save writes.
bool is_pickle(std::string_view start) {
  if (start.substr(0, 4) == "PK\3\4") return start.find("/data.pkl") != std::string_view::npos;
  return start.size() >= 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
}

}  // namespace

Bytes Bytes::slice(std::uint64_t offset, std::uint64_t count, std::string_view what) const {
  if (offset > size || count > size - offset) {
    fail_on_input(std::string(what), " needs ", count, " bytes at offset ", offset, ", but there are only ", size,
                  " in all: the file is truncated or damaged");
  }
  return {data + offset, static_cast<std::size_t>(count), owner};
}

std::uint64_t Bytes::little_endian(std::uint64_t offset, std::size_t width, std::string_view what) const {
  const std::uint8_t* const first = slice(offset, width, what).data;
  std::uint64_t value = 0;
  for (std::size_t index = width; index-- > 0;) value = (value << 8U) | first[index];
  return value;
}

Bytes allocate_bytes(std::uint64_t size, std::uint8_t*& writable) {
  const auto count = static_cast<std::size_t>(size);
  void* const memory = size <= SIZE_MAX / 2 ? host_allocate(std::max<std::size_t>(count, 1)) : nullptr;
  if (memory == nullptr) fail_for_memory(ErrorSubject::prefix(), "out of memory for ", byte_count(size));
  writable = static_cast<std::uint8_t*>(memory);
  return {writable, count, std::shared_ptr<void>(memory, host_release)};
}

Bytes resized_bytes(const Bytes& old, std::uint64_t size, std::uint8_t*& writable) {
  Bytes result = allocate_bytes(size, writable);
  if (old.size > 0) std::memcpy(writable, old.data, std::min(old.size, result.size));
  return result;
}

void append_little_endian(std::string& out, std::uint64_t value, std::size_t width) {
  for (std::size_t index = 0; index < width; ++index, value >>= 8U) out += static_cast<char>(value & 0xFFU);
}

ErrorSubject::ErrorSubject(std::string subject)
    : subject_(std::move(subject)), outer_(std::exchange(innermost_error_subject(), this)) {}

ErrorSubject::~ErrorSubject() { innermost_error_subject() = outer_; }

std::string ErrorSubject::prefix() {
  std::string result;
  for (const ErrorSubject* at = innermost_error_subject(); at != nullptr; at = at->outer_) {
    if (!at->subject_.empty()) result.insert(0, at->subject_ + ": ");
  }
  return result;
}

std::size_t utf8_length(std::string_view rest) {
  const auto byte = [rest](std::size_t index) {
    return index < rest.size() ? static_cast<unsigned char>(rest[index]) : 0xFFU;
  };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // The second byte's range rules out overlong forms, surrogates and whatever lies past U+10FFFF.
  const unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < lowest || byte(1) > highest) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (std::size_t index = 2; index < length; ++index) {
    if ((byte(index) & 0xC0U) != 0x80) return 0;
  }
  return length;
}

void require_utf8(std::string_view raw, const char* what) {
  for (std::size_t at = 0, length = 0; at < raw.size(); at += length) {
    length = utf8_length(raw.substr(at));
    if (length == 0) fail_on_input(what, " ", excerpt(raw), " is not UTF-8");
  }
}

std::string lower_case(std::string_view raw) {
  std::string result(raw);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::string hex_digits(std::uint8_t byte) {
  constexpr const char* kDigits = "0123456789abcdef";
  return {kDigits[byte >> 4U], kDigits[byte & 15U]};
}

std::string excerpt(std::string_view raw) {
  constexpr std::size_t kLongest = 120;
  std::string result = "\"";
  while (!raw.empty() && result.size() <= kLongest) {
    const auto lead = static_cast<std::uint8_t>(raw[0]);
    const std::size_t length = lead < 0x20 || lead == 0x7F ? 0 : utf8_length(raw);
    result += length == 0 ? "\\x" + hex_digits(lead) : std::string(raw.substr(0, length));
    raw.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result + (raw.empty() ? "\"" : "...\"");
}

std::string quoted_list(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += text(list.empty() ? "\"" : ", \"", name, "\"");
  return list;
}

void refuse_lookalikes(const Bytes& bytes) {
  const std::string_view start = bytes.view().substr(0, 320);
  if (start.empty()) fail_on_input("it is empty");
  if (bytes.starts_with("version https://git-lfs")) {
    fail_on_input("it is a Git LFS pointer, not the file itself; run `git lfs pull`, or download the file directly");
  }
  if (is_markup(start)) fail_on_input("it is a web page, not the file itself; the download went wrong");
  if (is_pickle(start)) {
    fail_on_input("it is a Python pickle, as torch.save writes, which cannot be read without running Python; save the ",
                  "weights with safetensors.torch.save_model instead");
  }
}

}  // namespace torshq::detail
