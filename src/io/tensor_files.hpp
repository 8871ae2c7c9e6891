// Named tensors in files and in memory: safetensors, NumPy's .npy and .npz, and IDX.
#pragma once
#include <cstddef>
#include <map>
#include <string>

#include "tensor/tensor.hpp"

namespace torshq {

using TensorMap = std::map<std::string, Tensor>;

// Reads safetensors, the JSON index of sharded safetensors, .npz, or .npy (under the key ""), going by the contents and
// not by the name. The tensors are on the CPU. Large ones refer to a mapping of the file, which may then be replaced or
// deleted, but not written into.
TensorMap load_tensors(const std::string& path);
// Copies, so `bytes` need not outlive the call.
TensorMap load_tensors(const void* bytes, std::size_t size);

// The extension picks the format: .npz, .npy (one tensor), and safetensors for any other. The file is written whole or
// not at all.
void save_tensors(const std::string& path, const TensorMap& tensors);

// Reads an IDX file, gzipped or not, such as MNIST's: images come as u8 [count, rows, columns], labels as u8 [count].
Tensor load_idx(const std::string& path);

namespace detail {

// Tensors, and the strings that safetensors keeps under "__metadata__".
struct TensorFile {
  TensorMap tensors;
  std::map<std::string, std::string> metadata;
};

// As load_tensors(). The other formats have no metadata. `name` stands for the bytes in errors.
TensorFile load_tensor_file(const std::string& path);
TensorFile load_tensor_file(const void* bytes, std::size_t size, const std::string& name = "tensors in memory");
// Safetensors, whatever the extension.
void save_safetensors(const std::string& path, const TensorFile& file);
std::string safetensors_bytes(const TensorFile& file);

}  // namespace detail
}  // namespace torshq
