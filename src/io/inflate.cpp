#include "io/inflate.hpp"

#include <algorithm>
#include <cstring>

namespace torshq::detail {
namespace {

[[noreturn]] void fail_on_deflate(const char* cause) { fail_on_input("the compressed data is damaged: ", cause); }

// Least significant bit first.
class DeflateBits {
 public:
  explicit DeflateBits(const Bytes& stream) : at_(stream.data), end_(stream.data + stream.size) {}

  // The next 16 bits, with zeros past the end.
  unsigned peek() {
    if (count_ < 16) {
      for (; count_ <= 56 && at_ != end_; count_ += 8) bits_ |= std::uint64_t{*at_++} << count_;
    }
    return static_cast<unsigned>(bits_ & 0xFFFFU);
  }

  void drop(unsigned count) {
    if (count > count_) ends_early();
    bits_ >>= count;
    count_ -= count;
  }

  unsigned take(unsigned count) {
    const unsigned value = peek() & ((1U << count) - 1);
    drop(count);
    return value;
  }

  // Passes over the rest of the current byte, and then takes whole ones.
  const std::uint8_t* take_bytes(std::size_t count) {
    at_ -= count_ / 8;
    bits_ = count_ = 0;
    if (count > static_cast<std::size_t>(end_ - at_)) ends_early();
    return std::exchange(at_, at_ + count);
  }

 private:
  [[noreturn]] static void ends_early() { fail_on_input("the compressed data ends early: the file is truncated"); }

  const std::uint8_t* at_;
  const std::uint8_t* end_;
  std::uint64_t bits_ = 0;
  unsigned count_ = 0;
};

// A canonical Huffman code. Short codes are looked up, and the rare long ones are found length by length.
class HuffmanCode {
 public:
  static constexpr unsigned kMostSymbols = 288;

  HuffmanCode(const std::uint8_t* lengths, unsigned symbols) {
    for (unsigned symbol = 0; symbol < symbols; ++symbol) ++count_[lengths[symbol]];
    count_[0] = 0;
    for (unsigned length = 1; length <= kLongest; ++length) {
      first_code_[length] = (first_code_[length - 1] + count_[length - 1]) * 2;
      first_rank_[length] = first_rank_[length - 1] + count_[length - 1];
      if (first_code_[length] + count_[length] > (1U << length)) fail_on_deflate("there are too many codes");
    }
    unsigned seen[kLongest + 1] = {};
    for (unsigned symbol = 0; symbol < symbols; ++symbol) {
      const unsigned length = lengths[symbol];
      if (length == 0) continue;
      const unsigned order = seen[length]++;
      by_rank_[first_rank_[length] + order] = static_cast<std::uint16_t>(symbol);
      if (length > kLookupBits) continue;
      for (unsigned at = reversed(first_code_[length] + order, length); at < kLookupSize; at += 1U << length) {
        lookup_[at] = static_cast<std::uint16_t>(symbol * 16 + length);
      }
    }
  }

  unsigned decode(DeflateBits& bits) const {
    const unsigned ahead = bits.peek();
    if (const unsigned entry = lookup_[ahead % kLookupSize]; entry != 0) {
      bits.drop(entry % 16);
      return entry / 16;
    }
    const unsigned code = reversed(ahead, kLongest);
    for (unsigned length = kLookupBits + 1; length <= kLongest; ++length) {
      const unsigned order = (code >> (kLongest - length)) - first_code_[length];
      if (order < count_[length]) {
        bits.drop(length);
        return by_rank_[first_rank_[length] + order];
      }
    }
    fail_on_deflate("a code stands for no symbol");
  }

 private:
  static constexpr unsigned kLongest = 15;
  static constexpr unsigned kLookupBits = 10;
  static constexpr unsigned kLookupSize = 1U << kLookupBits;

  static unsigned reversed(unsigned code, unsigned length) {
    unsigned result = 0;
    for (unsigned bit = 0; bit < length; ++bit) result = result * 2 + ((code >> bit) & 1U);
    return result;
  }

  unsigned count_[kLongest + 1] = {};
  unsigned first_code_[kLongest + 1] = {};
  unsigned first_rank_[kLongest + 1] = {};
  std::uint16_t by_rank_[kMostSymbols] = {};
  std::uint16_t lookup_[kLookupSize] = {};  // symbol * 16 + length
};

struct DeflateCodes {
  HuffmanCode literals;  // and lengths, and the end of the block
  HuffmanCode distances;
};

DeflateCodes fixed_deflate_codes() {
  std::uint8_t literals[HuffmanCode::kMostSymbols];
  std::fill(literals, std::end(literals), std::uint8_t{8});
  std::fill(literals + 144, literals + 256, std::uint8_t{9});
  std::fill(literals + 256, literals + 280, std::uint8_t{7});
  std::uint8_t distances[30];
  std::fill(distances, std::end(distances), std::uint8_t{5});
  return {{literals, sizeof literals}, {distances, sizeof distances}};
}

DeflateCodes read_deflate_codes(DeflateBits& bits) {
  constexpr std::uint8_t kOrder[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  const unsigned literals = bits.take(5) + 257;
  const unsigned distances = bits.take(5) + 1;
  std::uint8_t lengths_of_lengths[sizeof kOrder] = {};
  for (unsigned index = 0, count = bits.take(4) + 4; index < count; ++index) {
    lengths_of_lengths[kOrder[index]] = static_cast<std::uint8_t>(bits.take(3));
  }
  const HuffmanCode length_code(lengths_of_lengths, sizeof kOrder);

  std::uint8_t lengths[HuffmanCode::kMostSymbols + 32] = {};
  for (unsigned filled = 0; filled < literals + distances;) {
    const unsigned symbol = length_code.decode(bits);
    if (symbol == 16 && filled == 0) fail_on_deflate("the first code length repeats the one before it");
    const unsigned length = symbol < 16 ? symbol : symbol == 16 ? lengths[filled - 1] : 0;
    const unsigned times = symbol < 16 ? 1 : symbol == 18 ? 11 + bits.take(7) : 3 + bits.take(symbol - 14);
    if (filled + times > literals + distances) fail_on_deflate("there are more code lengths than symbols");
    std::fill_n(lengths + filled, times, static_cast<std::uint8_t>(length));
    filled += times;
  }
  return {{lengths, literals}, {lengths + literals, distances}};
}

// Gathers the output of one stream or of several, and stops when it has enough.
class Inflater {
 public:
  Inflater(std::uint64_t packed, std::uint64_t most) : most_(most) {
    buffer_ = allocate_bytes(std::min(most, 4 * packed + 4096) + kLongestMatch, writable_);
  }

  // Returns the first byte after the stream, or null if it stopped early.
  const std::uint8_t* run(const Bytes& stream) {
    DeflateBits bits(stream);
    stream_start_ = size_;
    for (bool last = false; !last && !has_enough();) {
      last = bits.take(1) != 0;
      switch (bits.take(2)) {
        case 0: copy_block(bits); break;
        case 1: decode_block(bits, fixed_codes_); break;
        case 2: decode_block(bits, read_deflate_codes(bits)); break;
        default: fail_on_deflate("a block is of no known type");
      }
    }
    return has_enough() ? nullptr : bits.take_bytes(0);
  }

  Bytes output() const { return buffer_.slice(0, std::min<std::uint64_t>(size_, most_), "the output"); }
  Bytes output_of_last_stream() const { return buffer_.slice(stream_start_, size_ - stream_start_, "the output"); }

 private:
  static constexpr std::size_t kLongestMatch = 258;

  bool has_enough() const { return size_ >= most_; }

  std::uint8_t* extend(std::size_t count) {
    if (count > buffer_.size - size_) {
      const std::uint64_t doubled = std::min(std::uint64_t{2} * size_, most_) + kLongestMatch;
      buffer_ = resized_bytes(buffer_, std::max(doubled, std::uint64_t{size_} + count), writable_);
    }
    size_ += count;
    return writable_ + size_ - count;
  }

  void copy_block(DeflateBits& bits) {
    bits.take_bytes(0);
    const unsigned count = bits.take(16);
    if ((count ^ bits.take(16)) != 0xFFFFU) fail_on_deflate("a stored block has two different lengths");
    const std::uint8_t* const source = bits.take_bytes(count);
    std::memcpy(extend(count), source, count);
  }

  // Past the first few, each run of 2^`step_bits` symbols takes one more extra bit than the run before it.
  static std::size_t read_magnitude(DeflateBits& bits, unsigned symbol, unsigned step_bits) {
    const unsigned step = 1U << step_bits;
    if (symbol < 2 * step) return symbol;
    const unsigned extra = (symbol >> step_bits) - 1;
    return ((step + (symbol & (step - 1))) << extra) + bits.take(extra);
  }

  void decode_block(DeflateBits& bits, const DeflateCodes& codes) {
    while (!has_enough()) {
      const unsigned symbol = codes.literals.decode(bits);
      if (symbol < 256) {
        *extend(1) = static_cast<std::uint8_t>(symbol);
        continue;
      }
      if (symbol == 256) return;
      if (symbol > 285) fail_on_deflate("a length is out of range");
      const std::size_t length = symbol == 285 ? kLongestMatch : 3 + read_magnitude(bits, symbol - 257, 2);
      const unsigned distance_symbol = codes.distances.decode(bits);
      if (distance_symbol > 29) fail_on_deflate("a distance is out of range");
      const std::size_t distance = 1 + read_magnitude(bits, distance_symbol, 1);
      if (distance > size_ - stream_start_) fail_on_deflate("a match lies before the start");
      // Byte by byte, as a match may repeat what it has just written.
      std::uint8_t* const to = extend(length);
      const std::uint8_t* const from = to - distance;
      for (std::size_t index = 0; index < length; ++index) to[index] = from[index];
    }
  }

  const DeflateCodes fixed_codes_ = fixed_deflate_codes();
  std::uint64_t most_;
  Bytes buffer_;
  std::uint8_t* writable_ = nullptr;
  std::size_t size_ = 0;
  std::size_t stream_start_ = 0;
};

std::uint64_t skip_gzip_header(const Bytes& file, std::uint64_t at) {
  constexpr const char* kWhat = "the gzip header";
  constexpr unsigned kHasChecksum = 2, kHasExtra = 4, kHasName = 8, kHasComment = 16;
  if (!is_gzip(file.slice(at, 10, kWhat))) fail_on_input("what follows offset ", at, " is not gzip data");
  const unsigned method = file.data[at + 2];
  const unsigned flags = file.data[at + 3];
  if (method != 8 || flags >= 32) fail_on_input(kWhat, " has the unknown method ", method, " or flags ", flags);
  at += 10;
  if ((flags & kHasExtra) != 0) at += 2 + file.little_endian(at, 2, kWhat);
  for (const unsigned field : {kHasName, kHasComment}) {
    for (bool more = (flags & field) != 0; more; ++at) more = file.little_endian(at, 1, kWhat) != 0;
  }
  if ((flags & kHasChecksum) != 0) at += 2;
  file.slice(0, at, kWhat);
  return at;
}

}  // namespace

Bytes inflate_at_most(const Bytes& stream, std::uint64_t most) {
  Inflater inflater(stream.size, most);
  inflater.run(stream);
  return inflater.output();
}

Bytes gunzip_at_most(const Bytes& file, std::uint64_t most) {
  Inflater inflater(file.size, most);
  std::uint64_t at = 0;
  do {
    at = skip_gzip_header(file, at);
    const std::uint8_t* const end = inflater.run(file.slice(at, file.size - at, "the compressed data"));
    if (end == nullptr) break;
    at = static_cast<std::uint64_t>(end - file.data);
    const Bytes member = inflater.output_of_last_stream();
    if (file.little_endian(at, 8, "the gzip checksum") != (std::uint64_t{member.size} << 32U | crc32_of(member))) {
      fail_on_deflate("its checksum does not match");
    }
    at += 8;
  } while (file.view().find_first_not_of('\0', static_cast<std::size_t>(at)) != std::string_view::npos);
  return inflater.output();
}

void check_expansion(std::uint64_t packed, std::uint64_t claimed) {
  if (claimed / kMaxExpansion > packed) {
    fail_on_input("it claims ", claimed, " bytes, which ", packed, " compressed bytes cannot hold");
  }
}

}  // namespace torshq::detail
