// The checksum of zip, gzip and saved models.
#pragma once
#include "base/bytes.hpp"

namespace torshq::detail {

// Pass one result as `so_far` to continue it.
std::uint32_t crc32_of(const Bytes& bytes, std::uint32_t so_far = 0);

}  // namespace torshq::detail
