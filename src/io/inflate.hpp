// DEFLATE (RFC 1951), the gzip container (RFC 1952), and their checksum.
#pragma once
#include <cstddef>
#include <cstdint>

#include "base/bytes.hpp"
#include "io/crc32.hpp"

namespace torshq::detail {

// No DEFLATE stream can grow by more: 258 bytes for 2 bits.
inline constexpr std::uint64_t kMaxExpansion = 1032;

// Each unpacks the first `most` bytes, or all if there are fewer. Memory grows with what has really been unpacked,
// never with what a header claims.
Bytes inflate_at_most(const Bytes& stream, std::uint64_t most);
// Members follow one another. Each one's checksum is verified when its end is reached.
Bytes gunzip_at_most(const Bytes& file, std::uint64_t most);

inline bool is_gzip(const Bytes& bytes) { return bytes.starts_with("\x1F\x8B"); }

// Throws if so few packed bytes cannot hold that many.
void check_expansion(std::uint64_t packed, std::uint64_t claimed);

}  // namespace torshq::detail
