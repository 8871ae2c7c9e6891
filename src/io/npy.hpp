// NumPy's .npy, versions 1.0 to 3.0, and .npz, which is a zip archive of them.
#pragma once
#include <cstddef>
#include <vector>

#include "io/arrays.hpp"

namespace torshq::detail {

inline constexpr std::size_t kMaxNpyHeader = 65'535;

inline bool is_npy(const Bytes& bytes) { return bytes.starts_with("\x93NUMPY"); }

LoadedArray read_npy(const Bytes& file);
LoadedArrays read_npz(const Bytes& file);

void write_npy(ByteSink& sink, const ArrayToSave& array);
void write_npz(ByteSink& sink, const std::vector<ArrayToSave>& arrays);

}  // namespace torshq::detail
