#include "io/tensor_file.hpp"

#include <algorithm>

#include "io/crc32.hpp"
#include "io/file.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::detail {
namespace {

constexpr std::string_view kBeforeChecksum = R"({"__metadata__":{"torshq.checksum":")";
constexpr std::size_t kChecksumStart = 8 + kBeforeChecksum.size(), kChecksumDigits = 8;

class ChecksumSink final : public ByteSink {
 public:
  void write(const void* data, std::size_t size) override {
    const Bytes bytes = Bytes::borrowed(data, size);
    const auto until = [&](std::uint64_t place) {
      return std::min<std::uint64_t>(place - std::min(place, seen_), size);
    };
    const std::uint64_t resumed = until(kChecksumStart + kChecksumDigits);
    sum_ =
        crc32_of(bytes.slice(resumed, size - resumed, {}), crc32_of(bytes.slice(0, until(kChecksumStart), {}), sum_));
    seen_ += size;
  }

  std::string digits() const {
    std::string all;
    for (const unsigned shift : {24U, 16U, 8U, 0U}) all += hex_digits(static_cast<std::uint8_t>(sum_ >> shift));
    return all;
  }

 private:
  std::uint32_t sum_ = 0;
  std::uint64_t seen_ = 0;
};

}  // namespace

Bytes bytes_of(const Tensor& tensor) {
  std::uint8_t* writable = nullptr;
  Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(tensor.numel()) * dtype_size(tensor.dtype()), writable);
  tensor.copy_to(writable);
  return bytes;
}

Tensor tensor_on_array(const LoadedArray& array) {
  return wrap_memory(array.bytes.data, array.shape, array.dtype, array.bytes.owner);
}

TensorFile tensor_file_on(ArrayFile file) {
  TensorFile result{{}, std::move(file.metadata)};
  for (const auto& [name, array] : file.arrays) result.tensors[name] = tensor_on_array(array);
  return result;
}

std::vector<ArrayToSave> arrays_to_save(const TensorMap& tensors) {
  std::vector<ArrayToSave> arrays;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail_on_input("tensor ", excerpt(name), " is undefined");
    arrays.push_back({name, tensor.dtype(), tensor.shape(), [source = &tensor] { return bytes_of(*source); }});
  }
  return arrays;
}

void save_sealed(const std::string& path, TensorFile file) {
  const ErrorSubject subject(path);
  AtomicFile sink(path);
  const std::vector<ArrayToSave> arrays = arrays_to_save(file.tensors);
  file.metadata[kChecksumKey].assign(kChecksumDigits, '0');
  ChecksumSink checksum;
  write_safetensors(checksum, arrays, file.metadata);
  file.metadata[kChecksumKey] = checksum.digits();
  write_safetensors(sink, arrays, file.metadata);
  sink.commit();
}

void require_intact(const Bytes& file) {
  constexpr std::size_t kPiece = std::size_t{1} << 24U;  // so that a mapped file is never in memory whole
  if (file.view().substr(8, kBeforeChecksum.size()) != kBeforeChecksum) {
    fail_on_input("it is damaged, or another program has rewritten it: it does not begin with its checksum");
  }
  ChecksumSink checksum;
  for (std::size_t first = 0; first < file.size; first += kPiece) {
    checksum.put(file.view().substr(first, kPiece));
    release_mapped_pages(file);
  }
  if (checksum.digits() != file.view().substr(kChecksumStart, kChecksumDigits)) {
    fail_on_input("it is damaged, or another program has rewritten it: its checksum does not match its contents");
  }
}

}  // namespace torshq::detail
