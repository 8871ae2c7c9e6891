// A file holds at most 2 GB, so a larger model's weights go into one beside it.
#include <optional>

#include "io/file.hpp"
#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx::exporting {

#ifdef _WIN32
constexpr const char* kSeparators = "/\\:";
#else
constexpr const char* kSeparators = "/";
#endif

// The data is committed last but one, so a failure while writing leaves an earlier model whole.
void write_model_file(ModelProto model, const std::string& path, AtomicFile& file, std::uint64_t most_bytes) {
  constexpr std::size_t kLeastOutside = 1024;    // shape inference reads the small ones
  constexpr std::uint64_t kAlignment = 1 << 16;  // at which every system can map a file
  std::uint64_t total = 0;
  for (const TensorProto& tensor : model.graph.initializers) total += tensor.data.size;
  std::optional<AtomicFile> data;
  if (total > most_bytes) {
    data.emplace(path + ".data");
    const std::string location = path.substr(path.find_last_of(kSeparators) + 1) + ".data";
    std::uint64_t end = 0;
    for (TensorProto& tensor : model.graph.initializers) {
      if (tensor.data.size < kLeastOutside) continue;
      const std::uint64_t step = tensor.data.size >= 16 * kAlignment ? kAlignment : 64;
      const std::string gap(static_cast<std::size_t>((step - end % step) % step), '\0');
      data->write(gap.data(), gap.size());
      data->write(tensor.data.data, tensor.data.size);
      tensor.external = {
          {"location", location}, {"offset", text(end + gap.size())}, {"length", text(tensor.data.size)}};
      end += gap.size() + std::exchange(tensor.data, {}).size;
    }
  }
  serialize(model, file);
  if (data) data->commit();
  file.commit();
}

}  // namespace torshq::detail::onnx::exporting
