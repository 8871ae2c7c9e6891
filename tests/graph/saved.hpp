// What the tests of the model file share.
#pragma once
#include <cstring>

#include "io/file.hpp"
#include "io/tensor_file.hpp"
#include "onnx/export_models.hpp"
#include "support/graph_checks.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {

using export_models::Function;

// Unlike equal(), it tells 0 from -0, and takes a NaN for itself.
inline bool same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && detail::bytes_of(a).view() == detail::bytes_of(b).view();
}

inline Tensors on_test_device(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.to(test_device());
  return tensors;
}

inline bool same_outputs(Module& a, Module& b, const Tensors& inputs) {
  const Tensors ours = a.call(on_test_device(inputs)), theirs = b.call(on_test_device(inputs));
  return std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(), same_bits);
}

inline std::string saved_bytes(Module& model, const Tensors& examples, const SaveModelOptions& options = {}) {
  const TemporaryFolder folder;
  save_model(folder / "model.safetensors", model, examples, options);
  return detail::read_file(folder / "model.safetensors");
}

// Both end on the test device.
inline std::shared_ptr<GraphModel> reloaded(Module& model, const Tensors& examples,
                                            const SaveModelOptions& options = {}) {
  model.to(test_device());
  const std::string bytes = saved_bytes(model, on_test_device(examples), options);
  auto loaded = load_model(bytes.data(), bytes.size());
  loaded->to(test_device());
  return loaded;
}

inline SaveModelOptions with_axes(const std::map<int, std::string>& axes, std::int64_t up_to = 0) {
  SaveModelOptions options{{}, {}, {{"input", axes}}};
  for (const auto& entry : axes) {
    if (up_to > 0) options.size_ranges[entry.second] = {1, up_to};
  }
  return options;
}

class Warnings : detail::Pinned {
 public:
  Warnings() {
    set_log_sink([this](const std::string& message) { text += message; });
  }
  ~Warnings() { set_log_sink(nullptr); }

  std::string text;
};

}  // namespace torshq::testing
