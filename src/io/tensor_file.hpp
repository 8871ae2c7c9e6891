// Between tensors and the arrays of files, and the checksum that seals a saved model.
#pragma once
#include "io/safetensors.hpp"
#include "io/tensor_files.hpp"

namespace torshq::detail {

Bytes bytes_of(const Tensor& tensor);  // a copy, in row-major order
Tensor tensor_on_array(const LoadedArray& array);
TensorFile tensor_file_on(ArrayFile file);
// They refer to `tensors`.
std::vector<ArrayToSave> arrays_to_save(const TensorMap& tensors);

// Its value is the CRC-32 of every byte of the file but its own eight digits. It sorts first, so they have a fixed
// place.
inline constexpr const char* kChecksumKey = "torshq.checksum";

// Safetensors with a checksum, written whole or not at all.
void save_sealed(const std::string& path, TensorFile file);
// Throws unless the safetensors file has a checksum, and is as it was written.
void require_intact(const Bytes& file);

}  // namespace torshq::detail
