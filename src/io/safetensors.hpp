// Safetensors: the length of a JSON header, the header, and then the tensors' bytes, back to back.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "io/arrays.hpp"

namespace torshq::detail {

inline constexpr std::uint64_t kMaxSafetensorsHeader = 100'000'000;

struct ArrayFile {
  LoadedArrays arrays;
  std::map<std::string, std::string> metadata;
};

// The format has no magic number, but no other begins with a plausible length and then JSON.
bool is_safetensors(const Bytes& bytes);
ArrayFile read_safetensors(const Bytes& file);
// Loads the tensors that `index`, the file at `path`, lists, each from the shard that it names.
ArrayFile read_sharded_safetensors(const Bytes& index, const std::string& path);

void write_safetensors(ByteSink& sink, const std::vector<ArrayToSave>& arrays,
                       const std::map<std::string, std::string>& metadata);

}  // namespace torshq::detail
