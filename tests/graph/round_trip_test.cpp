// What is saved gives, from its file alone, the bits that were evaluated.
#include "autograd/op_cases.hpp"
#include "graph/saved.hpp"

namespace torshq::testing {
namespace {

TEST_CASE("every op survives a file, at other sizes than its example's") {
  op_cases::Table table;
  add_pointwise_cases(table);
  add_arrangement_cases(table);
  add_layer_cases(table);
  for (const op_cases::Case& item : table.cases) {
    INFO(item.name);
    Function model([&](const Tensors& inputs, const Tensors&) { return Tensors{item.call(inputs)}; });
    const SaveModelOptions options = op_cases::with_dynamic_batch(item);
    const auto names = [&](const char* word) { return item.name.find(word) != std::string::npos; };
    if (names("loss") || names("kl_div") || (names("entropy") && !names("against probabilities"))) {
      CHECK_ERROR_SAYS(saved_bytes(model, random_inputs(item, 3), options), "cannot hold");
      continue;
    }
    std::shared_ptr<GraphModel> loaded;
    CHECK_NOTHROW(loaded = reloaded(model, random_inputs(item, 3), options));
    if (loaded == nullptr) continue;
    for (const std::int64_t batch : {2, 3, 4}) CHECK(same_outputs(model, *loaded, random_inputs(item, batch)));
  }
}

TEST_CASE("every kind of layer, in every format, runs from its file at other sizes") {
  for (const export_models::Subject& subject : export_models::subjects()) {
    INFO(subject.name);
    const SaveModelOptions options = options_for(subject);
    subject.model->eval();
    CHECK(same_outputs(*subject.model, *reloaded(*subject.model, {subject.example}, options), {subject.other}));
    for (const auto& entry : export_models::recipes()) {
      INFO(entry.first);
      const auto quantized = export_models::calibrated(subject.model, entry.second, subject.other.to(test_device()));
      const auto loaded = reloaded(*quantized, {subject.example}, options);
      CHECK(same_outputs(*quantized, *loaded, {subject.other}));
      CHECK(same_outputs(*quantized, *loaded, {subject.example}));
      CHECK(same_outputs(*quantized, *reloaded(*loaded, {}), {subject.other}));
    }
  }
}

TEST_CASE("a quantized TFT runs from its file at any batch size and length, with no range to ask for") {
  const auto inputs = [](std::int64_t batch, std::int64_t past, std::int64_t future) {
    return Tensors{randn({batch, 2}), randn({batch, past, 5}), randn({batch, future, 3})};
  };
  QuantizedModel quantized(std::make_shared<nn::TemporalFusionTransformer>(nn::TftConfig{2, 5, 3, 16, 2}));
  quantized.calibrate(std::vector<Batch>{{inputs(6, 9, 4), {}}});
  quantized.convert();
  Warnings warnings;
  const auto loaded = reloaded(quantized, inputs(2, 9, 4));
  CHECK(warnings.text == "");
  CHECK(same_outputs(quantized, *loaded, inputs(1, 1, 1)));
  CHECK(same_outputs(quantized, *loaded, inputs(5, 30, 7)));
}

TEST_CASE("a quantized ONNX model runs when its float file is gone") {
  for (const std::string name : {"images", "tokens", "branches"}) {
    INFO(name);
    const TemporaryFolder folder;
    const std::string path = folder / "float.onnx";
    std::filesystem::copy_file(TORSHQ_TESTS_DIR "/onnx/files/" + name + ".onnx", path);
    auto quantized = std::make_unique<QuantizedModel>(load_onnx(path));
    const std::vector<ModelPort> ports = load_onnx(path)->inputs();
    const auto inputs = [&](std::int64_t size) {
      Tensors tensors;
      for (const ModelPort& port : ports) {
        Shape shape;
        for (const std::int64_t extent : port.shape) shape.push_back(extent < 0 ? size : extent);
        tensors.push_back(port.dtype == DType::f32 ? randn(shape) : randint(1, 2, shape));
      }
      return tensors;
    };
    quantized->calibrate(std::vector<Batch>{{inputs(6), {}}});
    quantized->eval();
    const Tensors x = inputs(8), evaluated = quantized->call(x);
    quantized->convert();
    quantized->save(folder / "model.safetensors");
    const std::size_t layers = quantized->layers().size(), bytes = quantized->weight_bytes();
    quantized.reset();
    std::filesystem::remove(path);

    const auto loaded = load_model(folder / "model.safetensors");
    CHECK(same_bits(loaded->call(x)[0], evaluated[0]));
    CHECK(loaded->inputs()[0].name == ports[0].name);
    CHECK(loaded->inputs()[0].axis_names == ports[0].axis_names);
    CHECK(QuantizedModel(loaded).layers().size() == layers);
    CHECK(QuantizedModel(loaded).weight_bytes() == bytes);
  }
}

TEST_CASE("an exported model's integer layers are seen, counted and saved when it is imported again") {
  const export_models::Subject subject = export_models::subjects()[0];
  const auto quantized = export_models::calibrated(subject.model, {}, subject.other);
  quantized->convert();
  const TemporaryFolder folder;
  save_onnx(folder / "int8.onnx", *quantized, {subject.example}, options_for(subject));
  const auto imported = load_onnx(folder / "int8.onnx");
  QuantizedModel wrapped(imported);
  REQUIRE(wrapped.layers().size() == quantized->layers().size());
  for (std::size_t layer = 0; layer < wrapped.layers().size(); ++layer) {
    CHECK(wrapped.layers()[layer].bytes == quantized->layers()[layer].bytes);
  }
  CHECK(wrapped.weight_bytes() >= quantized->weight_bytes() * 9 / 10);
  wrapped.save(folder / "again.safetensors");
  CHECK(same_bits((*load_model(folder / "again.safetensors"))(subject.other), (*imported)(subject.other)));
}

TEST_CASE("a loaded model can be frozen, moved to another device and back, and quantized") {
  const export_models::Subject subject = export_models::subjects()[0];
  subject.model->eval();
  const auto quantized = export_models::calibrated(subject.model, {}, subject.other);
  const Tensor expected = (*quantized)(subject.other);
  const std::string bytes = saved_bytes(*quantized, {subject.example});
  const auto loaded = load_model(bytes.data(), bytes.size());

  loaded->to(mock_device());
  CHECK(same_bits((*loaded)(subject.other.to(mock_device())), expected));
  loaded->to(Device::cpu());
  Runner runner(*loaded, {subject.other});
  const Floats input = subject.other.to_vector();
  Floats output(expected.to_vector().size());
  const void* inputs[] = {input.data()};
  void* outputs[] = {output.data()};
  REQUIRE(runner.run(inputs, outputs));
  CHECK(output == expected.to_vector());

  const std::string floats = saved_bytes(*subject.model, {subject.example});
  const auto again = export_models::calibrated(load_model(floats.data(), floats.size()), {}, subject.other);
  CHECK(same_bits((*again)(subject.other), expected));
}

TEST_CASE("the float and the integer layers of a loaded model never share a name") {
  const auto twice = [](const Tensors& x, const Tensors& p) { return Tensors{matmul(linear(x[0], p[0]), p[0])}; };
  const auto model = std::make_shared<Function>(twice, std::vector<Shape>{{4, 4}});
  const Tensor x = randn({3, 4});
  const std::vector<std::string> names = layer_names(*model, {x});
  Recipe recipe;
  recipe.layers[names.at(1)] = {Scheme::float32(), Scheme::float32()};
  const std::string bytes = saved_bytes(*export_models::calibrated(model, recipe, x), {x});
  CHECK(layer_names(*load_model(bytes.data(), bytes.size()), {x}) == std::vector<std::string>{names[1]});
}

TEST_CASE("weights take their real bits in the file") {
  const auto size_at = [](int bits) {
    const auto model = std::make_shared<nn::Sequential>();
    model->add<nn::Linear>("fc", 512, 64);
    const auto quantized = export_models::calibrated(model, {{Scheme::per_channel_symmetric(bits)}}, randn({4, 512}));
    return static_cast<double>(saved_bytes(*quantized, {randn({2, 512})}).size());
  };
  for (int bits = 1; bits <= 8; ++bits) CHECK(std::abs(size_at(bits) - 512 * 64 * bits / 8 - 2048) < 1024);
}

}  // namespace
}  // namespace torshq::testing
