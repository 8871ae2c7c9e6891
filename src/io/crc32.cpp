#include "io/crc32.hpp"

namespace torshq::detail {
namespace {

// Row n gives a byte's contribution when n more bytes follow it, so that eight are taken in one step.
struct Crc32Tables {
  std::uint32_t rows[8][256] = {};

  constexpr Crc32Tables() {
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t sum = byte;
      for (auto& row : rows) {
        for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1U) ^ ((sum & 1U) * 0xEDB88320U);
        row[byte] = sum;
      }
    }
  }
};
constexpr Crc32Tables kCrc32Tables;

}  // namespace

std::uint32_t crc32_of(const Bytes& bytes, std::uint32_t so_far) {
  const auto& rows = kCrc32Tables.rows;
  std::uint32_t sum = ~so_far;
  const std::uint8_t* at = bytes.data;
  const std::uint8_t* const end = at + bytes.size;
  for (; end - at >= 8; at += 8) {
    sum = rows[7][(sum ^ at[0]) & 0xFFU] ^ rows[6][((sum >> 8U) ^ at[1]) & 0xFFU] ^
          rows[5][((sum >> 16U) ^ at[2]) & 0xFFU] ^ rows[4][(sum >> 24U) ^ at[3]] ^ rows[3][at[4]] ^ rows[2][at[5]] ^
          rows[1][at[6]] ^ rows[0][at[7]];
  }
  for (; at != end; ++at) sum = (sum >> 8U) ^ rows[0][(sum ^ *at) & 0xFFU];
  return ~sum;
}

}  // namespace torshq::detail
