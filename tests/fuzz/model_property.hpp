// What must hold for any bytes at all that are given as a saved model.
#pragma once
#include <string>
#include <vector>

#include "fuzz/io_properties.hpp"
#include "fuzz/small_inputs.hpp"
#include "io/crc32.hpp"
#include "plan/inspect.hpp"
#include "plan/modes.hpp"

namespace torshq::detail::properties {

// Just past the JSON object that begins at `first`, and the spaces that pad it. 0 if it does not end.
inline std::size_t end_of_header(const std::string& file, std::size_t first) {
  bool in_string = false;
  for (std::size_t at = first, depth = 0; at < file.size(); ++at) {
    if (in_string && file[at] == '\\') {
      ++at;
    } else if (file[at] == '"') {
      in_string = !in_string;
    } else if (!in_string && file[at] == '{') {
      ++depth;
    } else if (!in_string && file[at] == '}' && --depth == 0) {
      return std::min(file.find_first_not_of(' ', at + 1), file.size());
    }
  }
  return 0;
}

// With the header's length and the checksum that its contents call for, as a file made on purpose would have. Those two
// would otherwise stop every mutation.
inline std::string resealed(std::string file) {
  constexpr std::string_view kOpening = R"({"__metadata__":{"torshq.checksum":")";
  constexpr std::size_t kLength = 8, kStart = kLength + kOpening.size(), kDigits = 8;
  if (file.size() < kStart + kDigits || file.compare(kLength, kOpening.size(), kOpening) != 0) return file;
  if (const std::size_t end = end_of_header(file, kLength); end != 0) {
    std::string length;
    append_little_endian(length, end - kLength, kLength);
    file.replace(0, kLength, length);
  }
  const std::uint32_t sum = crc32_of(bytes_of(file.substr(0, kStart) + file.substr(kStart + kDigits)));
  std::string digits;
  for (const unsigned shift : {24U, 16U, 8U, 0U}) digits += hex_digits(static_cast<std::uint8_t>(sum >> shift));
  return file.replace(kStart, kDigits, digits);
}

// It is refused with an Error, or loads and gives each of its outputs. They are computed if they need little memory.
inline Verdict loads_and_runs(const Bytes& input) {
  constexpr std::size_t kSmall = 1U << 18U;
  const auto complete = unless_refused([&] {
    const auto model = load_model(input.data, input.size);
    const ModeScope deferred(Mode::deferred);
    const Tensors outputs = model->call(small_inputs_for(*model, 16));
    const bool small = pending_memory().bytes_total <= kSmall;
    for (const Tensor& output : outputs) {
      if (!output.defined()) return false;
      if (small && static_cast<std::uint64_t>(output.numel()) <= kSmall) output.to_vector();
    }
    return outputs.size() == model->outputs().size();
  });
  return complete ? read_if(*complete) : Verdict::refused;
}

// The bytes are tried as they are, and then resealed.
inline Verdict saved_model(const Bytes& input) {
  const Verdict as_given = loads_and_runs(input);
  const std::string sealed = resealed(std::string(input.view()));
  if (as_given == Verdict::broken || sealed == input.view()) return as_given;
  const std::vector<char> exact(sealed.begin(), sealed.end());  // so that a sanitizer sees a read past the end
  return loads_and_runs(Bytes::borrowed(exact.data(), exact.size()));
}

}  // namespace torshq::detail::properties
