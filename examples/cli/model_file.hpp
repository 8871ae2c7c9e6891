// The two kinds of file that hold a model.
#pragma once
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <torshq.hpp>
#include <vector>

namespace cli {

enum class Format { onnx, safetensors };
using NamedState = decltype(torshq::DataOptions::state);

std::optional<Format> format_named_by(const std::string& path);
// By its first bytes, so that a model may have any name.
Format format_of_file(const std::string& path);

std::shared_ptr<torshq::GraphModel> read_model(const std::string& path, torshq::Device device);
void write_model(const std::string& path, Format format, torshq::Module& model, const NamedState& state);
// The size of the file that the model gives, from a copy beside `path`.
std::size_t size_on_disk(const std::string& path, Format format, torshq::QuantizedModel& model,
                         const NamedState& state);
// Of the file at `path`, with its external data.
std::uintmax_t written_bytes(const std::string& path, const torshq::QuantizedModel& model);

// `base` with each kind of weights that such a file holds at their size.
std::vector<torshq::Precision> precisions_for(Format format, const torshq::Precision& base);

}  // namespace cli
