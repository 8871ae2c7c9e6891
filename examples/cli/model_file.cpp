#include "model_file.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "interrupts.hpp"
#include "output.hpp"

namespace cli {

using namespace torshq;
namespace fs = std::filesystem;

std::optional<Format> format_named_by(const std::string& path) {
  const std::string extension = extension_of(path);
  if (extension == ".onnx") return Format::onnx;
  if (extension == ".safetensors") return Format::safetensors;
  return std::nullopt;
}

Format format_of_file(const std::string& path) {
  std::string head(9, '\0');
  std::error_code ignored;
  if (fs::is_regular_file(path_from(path), ignored))
    std::ifstream(path_from(path), std::ios::binary).read(head.data(), 9);  // not a pipe
  // Safetensors begins with a 64-bit length and a brace, and ONNX with the tag of its version.
  if (head.substr(4) == std::string("\0\0\0\0{", 5)) return Format::safetensors;
  if (head[0] == 8 && head[2] != 0) return Format::onnx;
  return format_named_by(path).value_or(Format::onnx);
}

std::shared_ptr<GraphModel> read_model(const std::string& path, Device device) {
  std::shared_ptr<GraphModel> model = format_of_file(path) == Format::onnx ? load_onnx(path) : load_model(path);
  if (!device.is_cpu()) model->to(device);
  return model;
}

void write_model(const std::string& path, Format format, Module& model, const NamedState& state) {
  SaveModelOptions options;
  options.state = state;
  write_uninterrupted(
      [&] { format == Format::onnx ? save_onnx(path, model, {}, options) : save_model(path, model, {}, options); });
}

std::uintmax_t written_bytes(const std::string& path, const QuantizedModel& model) {
  const std::uintmax_t own = fs::file_size(path_from(path));
  const fs::path data = path_from(path + ".data");
  // One that is left from a larger model does not count.
  return own < model.weight_bytes() / 2 && fs::exists(data) ? own + fs::file_size(data) : own;
}

std::size_t size_on_disk(const std::string& path, Format format, QuantizedModel& model, const NamedState& state) {
  struct Trial {
    std::string path;
    ~Trial() {
      std::error_code ignored;
      for (const char* suffix : {"", ".data"}) fs::remove(path_from(path + suffix), ignored);
    }
  };
  std::size_t size = 0;
  write_uninterrupted([&] {
    Trial trial{path + ".size"};
    while (fs::exists(path_from(trial.path)) || fs::exists(path_from(trial.path + ".data"))) trial.path += '_';
    write_model(trial.path, format, model, state);
    size = static_cast<std::size_t>(written_bytes(trial.path, model));
  });
  return size;
}

std::vector<Precision> precisions_for(Format format, const Precision& base) {
  const auto channels = Scheme::per_channel_symmetric;
  std::vector<Scheme> schemes = {channels(8), Scheme::per_group(4, 32), channels(4)};
  if (format == Format::safetensors) {
    schemes.insert(schemes.begin() + 1, {channels(7), channels(6), channels(5)});
    schemes.insert(schemes.end(), {channels(3), channels(2), Scheme::ternary(), Scheme::binary()});
    schemes.insert(schemes.end(), {Scheme::nested_groups(4), Scheme::nested_groups(3), Scheme::offset_groups(2)});
  }
  std::vector<Precision> all;
  for (const Scheme& weights : schemes) {
    all.push_back(base);
    all.back().weights = weights;
  }
  if (std::find(all.begin(), all.end(), base) == all.end() && !base.is_float()) all.push_back(base);
  return all;
}

}  // namespace cli
