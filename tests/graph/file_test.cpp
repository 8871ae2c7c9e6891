// The model file as something that is copied, damaged, misnamed and kept for years.
#include <fstream>

#include "graph/saved.hpp"

namespace torshq::testing {
namespace {

std::shared_ptr<QuantizedModel> converted_images(std::uint64_t seed = 1) {
  manual_seed(seed);
  const auto model = std::make_shared<export_models::Images>();
  auto quantized = export_models::calibrated(model, {{Scheme::per_channel_symmetric(3)}}, randn({4, 3, 10, 7}));
  quantized->convert();
  return quantized;
}

TEST_CASE("a change to any one byte is refused, by both loaders") {
  const auto quantized = converted_images();
  const std::string whole = saved_bytes(*quantized, {randn({2, 3, 10, 7})});
  std::size_t accepted = 0;
  for (std::size_t place = 0; place < whole.size(); place += place < 128 ? 1 : 17) {
    std::string bytes = whole;
    bytes[place] = static_cast<char>(bytes[place] ^ (1 << (place % 8)));
    accepted += message_of([&] { load_model(bytes.data(), bytes.size()); }) == "nothing was thrown";
    accepted += message_of([&] { quantized->load(bytes.data(), bytes.size()); }) == "nothing was thrown";
  }
  CHECK(accepted == 0);
  CHECK_NOTHROW(load_model(whole.data(), whole.size()));
}

TEST_CASE("a file that is no model is refused by its name and cause") {
  const TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
  std::string bytes = saved_bytes(*converted_images(), {randn({2, 3, 10, 7})});
  const auto load_written = [&](const std::string& content) {
    std::ofstream(path, std::ios::binary) << content;
    return load_model(path);
  };
  CHECK_ERROR_SAYS(load_written(bytes.substr(0, bytes.size() - 9)), "model.safetensors");
  CHECK_ERROR_SAYS(load_written(""), "model.safetensors");
  bytes.back() = static_cast<char>(~bytes.back());
  CHECK_ERROR_SAYS(load_written(bytes), "model.safetensors: it is damaged");
  save_tensors(path, {{"w", ones({2})}});
  CHECK_ERROR_SAYS(load_model(path), "tensors, but not a model");
  CHECK_ERROR_SAYS(load_model(TORSHQ_TESTS_DIR "/onnx/files/images.onnx"), "load_onnx()");
  CHECK_ERROR_SAYS(load_model(TORSHQ_TESTS_DIR "/quant/data/version1-converted.safetensors"), "QuantizedModel::load()");
}

TEST_CASE("a model that has no graph is still saved, and its file says why load_model() cannot take it") {
  const auto branching = [](const Tensors& x, const Tensors& p) {
    return Tensors{linear(sum(x[0]).item() > 0 ? x[0] : -x[0], p[0])};
  };
  const Tensor x = randn({4, 3});
  const auto quantized =
      export_models::calibrated(std::make_shared<Function>(branching, std::vector<Shape>{{2, 3}}), {}, x);
  const TemporaryFolder folder;
  quantized->save(folder / "model.safetensors");
  CHECK_ERROR_SAYS(load_model(folder / "model.safetensors"), "depends on");
  CHECK_NOTHROW(quantized->load(folder / "model.safetensors"));
}

TEST_CASE("a loaded model does not depend on its file") {
  const TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
  const Tensor x = randn({3, 3, 10, 7});
  converted_images()->save(path);
  const auto alone = load_model(path);
  const auto shell = converted_images(3);
  shell->load(path);
  const std::string other = saved_bytes(*converted_images(2), {x});
  std::fstream(path, std::ios::binary | std::ios::in | std::ios::out) << other;
  CHECK(same_bits((*alone)(x), (*converted_images())(x)));
  CHECK(same_bits((*shell)(x), (*converted_images())(x)));
}

TEST_CASE("an extension that names another format is refused, and nothing is written") {
  const TemporaryFolder folder;
  const auto quantized = converted_images();
  for (const char* name : {"x.gguf", "x.onnx", "x.NPZ", "x.pt"}) {
    CHECK_ERROR_SAYS(quantized->save(folder / name), name);
    CHECK_ERROR_SAYS(save_model(folder / name, *quantized, {randn({2, 3, 10, 7})}), name);
  }
  CHECK_ERROR_SAYS(save_onnx(folder / "x.safetensors", *quantized, {randn({2, 3, 10, 7})}), "x.safetensors");
  CHECK(folder.file_count() == 0);
  CHECK_NOTHROW(quantized->save(folder / "x.bin"));
}

TEST_CASE("a file of version 1 gains its graph by being loaded and saved") {
  QuantizedModel old(load_onnx(TORSHQ_TESTS_DIR "/release/files/float.onnx"));
  old.load(TORSHQ_TESTS_DIR "/release/files/onnx-converted.safetensors");
  const auto loaded = reloaded(old, {});
  Shape shape;
  for (const std::int64_t extent : loaded->inputs()[0].shape) shape.push_back(extent < 0 ? 3 : extent);
  CHECK(same_outputs(old, *loaded, {randn(shape)}));
}

}  // namespace
}  // namespace torshq::testing
