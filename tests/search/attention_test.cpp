// Attention's products in recipes, files, the sensitivity table and the search.
#include "onnx/builder.hpp"
#include "search/models.hpp"

namespace torshq::testing {
namespace {

using Names = std::vector<std::string>;
const Precision kBytes{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), true};

// Three channels of its keys are so loud that the others round to nothing. Float attention does not notice them.
class LoudKeys : public Module {
  Tensor forward(const Tensor& x) override {
    return scaled_dot_product_attention(x * 2, x + (arange(16, x.device()) < 3).to(DType::f32) * 900, x);
  }
};

// Takes [batch, time, 16].
class Attending : public Module {
  Tensor forward(const Tensor& x) override { return head_(mean(loud_(plain_(x) + x), 1)) * 10; }

  Module& plain_ = add<nn::MultiheadAttention>("plain", 16, 2, nn::MultiheadAttentionOptions{0, true, true});
  Module& loud_ = add<LoudKeys>("loud");
  Module& head_ = add<nn::Linear>("head", 16, 4);
};

Recipe with_attention(std::map<std::string, Precision> attention, Recipe recipe = {}) {
  recipe.attention = std::move(attention);
  return recipe;
}

// All that a quantized model can become must have its bits, at another size too.
void check_same_bits_when_stored(const std::shared_ptr<Module>& model, const Recipe& recipe, const Tensor& example) {
  const TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
  const Tensor x = randn({3, 9, example.size(2)}, test_device());
  QuantizedModel quantized(model, recipe), restored(model);
  quantized.calibrate(Dataset(example, Tensor(), 4));
  const Tensor wanted = quantized(x);
  CHECK(!equal(wanted, (*calibrated(model, with_attention({}, recipe), Dataset(example, Tensor(), 4)))(x)));
  for (int converted = 0; converted < 2; ++converted, quantized.convert()) {
    CHECK(equal(quantized(x), wanted));
    quantized.save(path);
    restored.load(path);
    CHECK(equal(restored(x), wanted));
    CHECK(restored.summary() == quantized.summary());
    const auto loaded = load_model(path);
    loaded->to(test_device());
    CHECK(equal((*loaded)(x), wanted));
    const std::vector<QuantizedLayerInfo> given = QuantizedModel(loaded).attention();
    CHECK(!given.empty());
    for (const QuantizedLayerInfo& product : given)
      CHECK(product.precision.weights == recipe.attention_of(product.name).weights);
    CHECK_FAILS_WITH(save_onnx(folder / "model.onnx", *loaded, {x}), ":scores\"");
  }
}

TEST_CASE("a recipe reaches attention only through its own member") {
  const auto model = seeded_model<Attending>();
  const Tensor x = randn({4, 6, 16}, test_device());
  const Dataset data(x, Tensor(), 4);
  CHECK(attention_names(*model, {x}) == Names{"plain:scores", "plain:values", "loud:scores", "loud:values"});
  const Tensor plain = (*calibrated(model, {}, data))(x);
  CHECK(equal((*calibrated(model, {{}, {{"*", {}}}}, data))(x), plain));
  CHECK(equal((*calibrated(model, with_attention({{"*", Precision::float32()}}), data))(x), plain));
  CHECK(!contains(Recipe().json(), "attention"));
  CHECK_FAILS_WITH(calibrated(model, {{}, {{"plain:scores", {}}}}, data), "no layer \"plain:scores\"");

  const Recipe recipe = Recipe::from_json(R"({"attention": {"*": {}, "loud:scores": "float32"}})");
  CHECK(Recipe::from_json(recipe.json()) == recipe);
  CHECK(recipe != Recipe());
  const auto quantized = calibrated(model, recipe, data);
  CHECK(!equal((*quantized)(x), plain));
  CHECK(snr_db(plain, (*quantized)(x)) > 30);
  CHECK(contains(quantized->summary(), "plain:values"));

  CHECK_FAILS_WITH(calibrated(model, with_attention({{"plain", {}}}), data), "its products are \"plain:scores\"");
  CHECK_FAILS_WITH(QuantizedModel(model, with_attention({{"*", {Scheme::ternary()}}})),
                   "cannot have the weights ternary");
}

TEST_CASE("a module's integer attention is saved and loaded, and refused by name in ONNX") {
  const auto model = seeded_model<Attending>();
  const Tensor example = randn({4, 6, 16}, test_device());
  const Recipe recipe = with_attention({{"plain:*", {}}, {"loud:values", {Scheme::per_channel_symmetric(5)}}});
  check_same_bits_when_stored(model, recipe, example);
  const TemporaryFolder folder;
  save_model(folder / "float.safetensors", *model, {example});
  const auto loaded = load_model(folder / "float.safetensors");
  loaded->to(test_device());
  check_same_bits_when_stored(loaded, with_attention(recipe.attention, {Precision::float32()}), example);
}

TEST_CASE("attention that gives its weights, or whose operands are parameters, is quantized too") {
  class Memory : public Module {
    Tensor forward(const Tensor& x) override {
      const Tensor read = scaled_dot_product_attention(x, slots_, slots_);
      return matmul(attention_weights(read, x), x);
    }
    Tensor slots_ = add_parameter("slots", randn({5, 16}));
  };
  const auto model = seeded_model<Memory>();
  const Tensor example = randn({4, 6, 16}, test_device());
  CHECK(attention_names(*model, {example}) == Names{":scores"});
  CHECK(layer_names(*model, {example}) == Names{":slots"});
  check_same_bits_when_stored(model, with_attention({{"*", {}}}), example);
}

TEST_CASE("an imported model's attention, spelled out or not, goes by the path of the layers around it") {
  namespace onnx = detail::onnx::importing;
  onnx::Builder graph(23);
  const auto layer = [&](const std::string& x, const std::string& path) {
    return graph.op("MatMul", {x, graph.stored(path + ".weight", randn({16, 16}) / 4)});
  };
  const std::string x = graph.input("x", {-1, -1, 16}), query = layer(x, "first.query");
  const std::string scores = graph.op("MatMul", {query, graph.op("Transpose", {x}, {onnx::wholes("perm", {0, 2, 1})})});
  const std::string weights = graph.op("Softmax", {graph.op("Div", {scores, graph.number(4)})});
  std::string y = layer(layer(graph.op("MatMul", {weights, x}), "first.out"), "second.query");
  for (int repeat = 0; repeat < 2; ++repeat)
    y = graph.op("Attention", {y, x, x}, {onnx::whole("q_num_heads", 2), onnx::whole("kv_num_heads", 2)});
  const auto model = graph.output(layer(y, "second.out")).load();
  const Tensor example = randn({4, 6, 16}, test_device());
  CHECK(attention_names(*model, {example}) ==
        Names{"first:scores", "first:values", "second:scores", "second:values", "second#2:scores", "second#2:values"});
  check_same_bits_when_stored(model, with_attention({{"first:*", {}}}), example);
  check_same_bits_when_stored(model, with_attention({{"second:scores", {}}, {"second#2:values", {}}}), example);
}

TEST_CASE("a model with integer attention trains") {
  QuantizedModel model(seeded_model<Attending>(), with_attention({{"plain:*", {}}, {"*:values", {}}}));
  const Tensor x = randn({8, 6, 16}, test_device()), target = randn({8, 4}, test_device());
  model.calibrate(Dataset(x, Tensor(), 8));
  model.train();
  Tape tape;
  const Tensor projections = model.named_parameters()[0].second;
  const Tensor gradient = tape.gradients(mse_loss(model(x), target), {projections})[0];
  for (const Tensor& part : chunk(gradient, 3, 0)) CHECK(amax(abs(part)).item<float>() > 0);
}

TEST_CASE("the table and the search tell a harmless product from a harmful one") {
  const auto model = seeded_model<Attending>();
  const Dataset data(randn({96, 6, 16}), Tensor(), 32);
  SensitivityOptions tried{{Precision()}, 1e-3};
  CHECK(SensitivityAnalyzer(data, Metric::divergence(), tried).analyze(*model).layers.size() == 3);
  tried.attention = true;
  const SensitivityAnalyzer analyzer(data, Metric::divergence(), tried);
  for (const SensitivityResults& results : {analyzer.analyze(*model), analyzer.estimate(*model)}) {
    REQUIRE(results.layers.size() == 7);
    CHECK(results.most_sensitive(1) == Names{"loud:scores"});
    for (std::size_t row = 3; row < 7; ++row) {
      const LayerSensitivity& product = results.layers[row];
      CHECK(product.is_attention);
      CHECK(product.recommended == (product.layer == "loud:scores" ? Precision::float32() : kBytes));
      const auto alone = calibrated(model, with_attention({{product.layer, {}}}, {Precision::float32()}), data);
      CHECK(product.trials[0].drop ==
            doctest::Approx(compare(*model, *alone, data, Metric::divergence()).drop).scale(0));
    }
    CHECK(contains(results.str(), "loud:values"));
  }

  QuantizeOptions options;
  options.candidates = {Precision()};
  options.recipe = {};
  const auto search = [&](const Budget& budget) {
    return quantize_model(model, data, Metric::divergence(), budget, options);
  };
  CHECK(search(Budget().max_drop(5e-3)).report.recipe.attention.empty());
  options.attention = true;
  const QuantizeResult found = search(Budget().max_drop(5e-3));
  CHECK(found.model->recipe().attention ==
        std::map<std::string, Precision>{{"plain:scores", kBytes}, {"plain:values", kBytes}, {"loud:values", kBytes}});
  CHECK(found.report.chosen.drop <= 5e-3);
  CHECK(contains(found.report.html(), "loud:values"));
  const SearchReport timed = search(Budget().max_drop(5e-3).max_milliseconds(1e6)).report;
  CHECK(timed.sensitivity.layers.back().trials[0].milliseconds.has_value());
  CHECK(timed.recipe.attention_of("loud:scores").is_float());
  options.recipe.attention["loud:scores"] = {};
  CHECK_FAILS_WITH(search(Budget().max_drop(5e-3)), "no recipe meets the budget");
  options.recipe = {};
  options.recipe.target = Target::openvino;
  CHECK_FAILS_WITH(search(Budget().max_drop(5e-3)), "only for torshq");
}

}  // namespace
}  // namespace torshq::testing
