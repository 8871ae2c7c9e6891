#include "io/tensor_files.hpp"

#include "io/file.hpp"
#include "io/idx.hpp"
#include "io/inflate.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"
#include "io/tensor_file.hpp"
#include "io/zip.hpp"
#include "ops/shape/creation.hpp"

namespace torshq {
namespace detail {
namespace {

bool is_json_object(const Bytes& bytes) {
  // Past white space, a byte-order mark, and the zeros of UTF-16, which the parser refuses by name.
  constexpr std::string_view kPassedOver(" \t\r\n\xEF\xBB\xBF\xFE\xFF\0", 10);
  const std::size_t first = bytes.view().substr(0, 4096).find_first_not_of(kPassedOver);
  return first != std::string_view::npos && bytes.data[first] == '{';
}

[[noreturn]] void fail_on_unknown_format(const Bytes& bytes) {
  std::string found = "it begins " + excerpt(bytes.view().substr(0, 16));
  if (bytes.size <= 8) found = text("it has only ", bytes.size, " bytes, so it may be truncated");
  if (is_gzip(bytes)) found = "it is gzipped; unpack it, or read it with load_idx if it is an IDX file";
  if (bytes.starts_with("GGUF")) found = "it is GGUF";
  if (bytes.starts_with("\x89HDF")) found = "it is HDF5";
  fail_on_input("it is not safetensors, a sharded index, .npy or .npz: ", found);
}

// `path` is empty for bytes in memory.
ArrayFile read_any_arrays(const Bytes& bytes, const std::string& path) {
  if (is_safetensors(bytes)) return read_safetensors(bytes);
  refuse_lookalikes(bytes);
  if (is_npy(bytes)) return {{{"", read_npy(bytes)}}, {}};
  if (is_zip(bytes)) return {read_npz(bytes), {}};
  const bool length_then_json = bytes.size > 8 && bytes.view().substr(8, 2) == "{\"";
  if (length_then_json && bytes.data[0] != '{') return read_safetensors(bytes);  // to say what is wrong with its length
  if (is_json_object(bytes)) return read_sharded_safetensors(bytes, path);
  fail_on_unknown_format(bytes);
}

}  // namespace

TensorFile load_tensor_file(const std::string& path) {
  const Bytes bytes = map_file(path);
  const ErrorSubject subject(path);
  return tensor_file_on(read_any_arrays(bytes, path));
}

TensorFile load_tensor_file(const void* bytes, std::size_t size, const std::string& name) {
  const ErrorSubject subject(name);
  if (bytes == nullptr && size > 0) fail_on_input("the pointer is null, but the size is ", size);
  return tensor_file_on(read_any_arrays(Bytes::borrowed(bytes, size), {}));
}

void save_safetensors(const std::string& path, const TensorFile& file) {
  const ErrorSubject subject(path);
  AtomicFile sink(path);
  write_safetensors(sink, arrays_to_save(file.tensors), file.metadata);
  sink.commit();
}

std::string safetensors_bytes(const TensorFile& file) {
  StringSink sink;
  write_safetensors(sink, arrays_to_save(file.tensors), file.metadata);
  return std::move(sink.bytes);
}

}  // namespace detail

TensorMap load_tensors(const std::string& path) { return detail::load_tensor_file(path).tensors; }

TensorMap load_tensors(const void* bytes, std::size_t size) { return detail::load_tensor_file(bytes, size).tensors; }

void save_tensors(const std::string& path, const TensorMap& tensors) {
  const detail::ErrorSubject subject(path);
  const std::vector<detail::ArrayToSave> arrays = detail::arrays_to_save(tensors);
  const std::string extension = detail::file_extension(path);
  if (extension == ".npy" && arrays.size() != 1) {
    detail::fail_on_input("an .npy file holds one tensor, not ", arrays.size(), "; use .npz or .safetensors");
  }
  detail::AtomicFile sink(path);
  if (extension == ".npy") {
    detail::write_npy(sink, arrays[0]);
  } else if (extension == ".npz") {
    detail::write_npz(sink, arrays);
  } else {
    detail::write_safetensors(sink, arrays, {});
  }
  sink.commit();
}

Tensor load_idx(const std::string& path) {
  const detail::Bytes bytes = detail::map_file(path);
  const detail::ErrorSubject subject(path);
  return detail::tensor_on_array(detail::read_idx(bytes));
}

}  // namespace torshq
