// What must hold for any input at all. Each function says whether it did: the input was refused with an Error, or what
// was read is consistent and survives being written and read again. The fuzzers and the mutation tests share them.
#pragma once
#include <optional>

#include "io/idx.hpp"
#include "io/inflate.hpp"
#include "io/json.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"

namespace torshq::detail::properties {

enum class Verdict { refused, read, broken };

template <class Action>
auto unless_refused(const Action& action) -> std::optional<decltype(action())> {
  try {
    return action();
  } catch (const Error&) {
    return std::nullopt;
  }
}

inline Verdict read_if(bool holds) { return holds ? Verdict::read : Verdict::broken; }

inline Bytes bytes_of(const std::string& held) { return Bytes::borrowed(held.data(), held.size()); }

inline bool same_array(const LoadedArray& a, const LoadedArray& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.bytes.view() == b.bytes.view() &&
         a.bytes.size == static_cast<std::size_t>(a.shape.numel()) * dtype_size(a.dtype);
}

inline bool same_arrays(const LoadedArrays& a, const LoadedArrays& b) {
  for (const auto& [name, array] : a) {
    if (b.count(name) == 0 || !same_array(array, b.at(name))) return false;
  }
  return a.size() == b.size();
}

inline std::vector<ArrayToSave> to_save(const LoadedArrays& arrays) {
  std::vector<ArrayToSave> result;
  for (const auto& [name, array] : arrays) {
    result.push_back({name, array.dtype, array.shape, [bytes = array.bytes] { return bytes; }});
  }
  return result;
}

inline Verdict survives_npy(const std::optional<LoadedArray>& array) {
  if (!array) return Verdict::refused;
  StringSink sink;
  write_npy(sink, to_save({{"", *array}})[0]);
  return read_if(same_array(*array, read_npy(bytes_of(sink.bytes))));
}

inline Verdict json(const Bytes& input) {
  const auto value = unless_refused([&] { return Json::parse(input.view(), "input"); });
  if (!value) return Verdict::refused;
  const Json again = Json::parse(value->dump(2), "output");
  return read_if(again == *value && again.dump() == value->dump());
}

inline Verdict safetensors(const Bytes& input) {
  const auto file = unless_refused([&] { return read_safetensors(input); });
  if (!file) return Verdict::refused;
  StringSink sink;
  write_safetensors(sink, to_save(file->arrays), file->metadata);
  const ArrayFile again = read_safetensors(bytes_of(sink.bytes));
  return read_if(same_arrays(file->arrays, again.arrays) && file->metadata == again.metadata);
}

inline Verdict npy(const Bytes& input) {
  return survives_npy(unless_refused([&] { return read_npy(input); }));
}

inline Verdict idx(const Bytes& input) {
  return survives_npy(unless_refused([&] { return read_idx(input); }));
}

inline Verdict npz(const Bytes& input) {
  StringSink sink;
  const auto arrays = unless_refused([&] {
    LoadedArrays loaded = read_npz(input);
    write_npz(sink, to_save(loaded));  // refuses a name that is not UTF-8
    return loaded;
  });
  return arrays ? read_if(same_arrays(*arrays, read_npz(bytes_of(sink.bytes)))) : Verdict::refused;
}

inline Verdict inflate(const Bytes& input) {
  const auto unpack = is_gzip(input) ? gunzip_at_most : inflate_at_most;
  const auto whole = unless_refused([&] { return unpack(input, UINT64_MAX); });
  if (!whole) return Verdict::refused;
  const std::size_t half = whole->size / 2;
  return read_if(whole->size <= input.size * kMaxExpansion &&
                 unpack(input, half).view() == whole->view().substr(0, half));
}

}  // namespace torshq::detail::properties
