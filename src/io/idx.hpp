// IDX, the format of MNIST: two zero bytes, a type, a rank, the extents, and the values, all big-endian.
#pragma once
#include "io/arrays.hpp"

namespace torshq::detail {

// Gzipped or not.
LoadedArray read_idx(const Bytes& file);

}  // namespace torshq::detail
