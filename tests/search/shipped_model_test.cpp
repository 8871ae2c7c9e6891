// What the search measures is what calibrate() ships, and a score against the float model needs that model.
#include <algorithm>

#include "search/models.hpp"
#include "search/trials.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

// Two of the head's inputs are 41 times as loud as the rest, and meet columns that are nearly constant.
class LoudTiedModel : public Module {
 public:
  LoudTiedModel() { table_.weight().assign(randn({200, 32}) * where(loud_, 0.003F, 0.1F) + where(loud_, 0.3F, 0.0F)); }
  Tensor forward(const Tensor& tokens) override {
    return head_(mix_(table_(tokens) * 10) * where(loud_.to(tokens.device()), 41.0F, 1.0F));
  }

 private:
  Tensor loud_ = arange(32) < 2;
  nn::Embedding& table_ = add<nn::Embedding>("table", 200, 32);
  Module& mix_ = add<nn::Linear>("mix", 32, 32);
  Module& head_ = add<nn::Linear>("head", table_.weight());
};

// Three layers with one matrix, the last as a matmul.
class TwinsModel : public Module {
 public:
  Tensor forward(const Tensor& x) override {
    return matmul(tanh(second_(tanh(first_(x)))), transpose(first_.weight(), 0, 1));
  }

 private:
  nn::Linear& first_ = add<nn::Linear>("first", 12, 12);
  Module& second_ = add<nn::Linear>("second", first_.weight());
};

// Its hidden channels differ a hundredfold, which equalization mends.
class UnevenModel : public Module {
 public:
  Tensor forward(const Tensor& x) override { return linear(relu(linear(x, in_)), out_); }

 private:
  Tensor sizes_ = exp(randn({24}) * 1.5);
  Tensor in_ = add_parameter("in", randn({24, 12}) * unsqueeze(sizes_, 1) / 4);
  Tensor out_ = add_parameter("out", randn({5, 24}) / sizes_ / 4);
};

const Precision kFourBits{Scheme::per_channel_symmetric(4)};
constexpr Repairs kSmoothing{false, false, true};

Dataset token_data() { return {randint(0, 200, {120, 8}), {}, 40}; }

// Every way of giving each layer float, 4 or 8 bits.
void check_every_recipe(const std::shared_ptr<Module>& model, const Dataset& data, const Repairs& repairs) {
  CAPTURE(repairs.name());
  const std::vector<Precision> precisions = {Precision::float32(), kFourBits, {}};
  const Metric kl = Metric::kl_divergence();
  Recipe recipe{Precision::float32()};
  recipe.repairs = repairs;
  const detail::InferenceScope inference;
  detail::ProgressReporter progress(false, {});
  detail::TrialSet trials(*model, data, recipe, precisions, progress);
  const std::vector<std::string> names = trials.index().names();
  REQUIRE(names.size() == 3);
  for (std::size_t code = 0; code < 27; ++code) {
    CAPTURE(code);
    recipe.layers = {
        {names[0], precisions[code % 3]}, {names[1], precisions[code / 3 % 3]}, {names[2], precisions[code / 9]}};
    const auto shipped = calibrated(model, recipe, data);
    CHECK(trials.measure_under(recipe, data, kl).comparison.score == evaluate(*shipped, data, kl));
    std::size_t bytes = 0;
    for (const Tensor& parameter : model->parameters()) {
      if (parameter.rank() == 1) bytes += 4 * static_cast<std::size_t>(parameter.numel());
    }
    for (const QuantizedLayerInfo& layer : shipped->layers()) bytes += layer.bytes;
    CHECK(bytes == shipped->weight_bytes());
  }
}

TEST_CASE("tied layers score in the search as they do when calibrated, and their bytes add up") {
  for (const Repairs& repairs : {Repairs(), kSmoothing, Repairs{true, true, true}}) {
    check_every_recipe(seeded_model<LoudTiedModel>(), token_data().take(1), repairs);
    check_every_recipe(seeded_model<TwinsModel>(), Dataset(randn({40, 12}), {}, 40), repairs);
  }
}

// The small recipe is measured twice, by a probe and as the calibrated model, and must score the same.
void check_small_model_is_found(const std::shared_ptr<Module>& model, const Dataset& data, const Precision& precision,
                                const Repairs& repairs, double limit) {
  QuantizeOptions options;
  options.candidates = {precision};
  options.recipe = {precision};
  options.recipe.repairs = repairs;
  options.calibration = data;
  const Metric kl = Metric::kl_divergence();
  const auto small = calibrated(model, options.recipe, data);
  const double score = evaluate(*small, data, kl);
  const SearchReport report = quantize_model(model, data, kl, Budget().max_drop(limit), options).report;
  CHECK(report.chosen.bytes == small->weight_bytes());
  CHECK(std::count_if(report.measured.begin(), report.measured.end(), [&](const OperatingPoint& point) {
          return point.bytes == small->weight_bytes() && point.drop == score;
        }) == 2);
}

TEST_CASE("the search finds the small model of a smoothed head that is tied to its embedding") {
  const auto model = seeded_model<LoudTiedModel>();
  check_small_model_is_found(model, token_data(), kFourBits, kSmoothing, 0.005);
}

TEST_CASE("the search finds the small model that only equalization makes good enough") {
  const auto model = seeded_model<UnevenModel>();
  check_small_model_is_found(model, Dataset(randn({300, 12}), {}, 100), {Scheme::per_tensor_symmetric(6)},
                             {false, false, false, true}, 0.005);
}

struct LoadFixture {
  template <class Model>
  void check_file_of(const Recipe& recipe, const Dataset& samples) {
    CAPTURE(recipe.json());
    const auto trained = seeded_model<Model>();
    QuantizedModel quantized(trained, recipe);
    quantized.calibrate(samples);
    const double expected = evaluate(quantized, samples, agreement);
    for (const bool converted : {false, true}) {
      if (converted) quantized.convert();
      quantized.save(path);
      const auto untrained = seeded_model<Model>(2);
      QuantizedModel shell(untrained), real(trained);
      shell.load(path);
      CHECK_FAILS_WITH(evaluate(shell, samples, agreement), "there is no float model");
      CHECK(compare(*trained, shell, samples, agreement).score == expected);
      real.load(path);
      CHECK(evaluate(real, samples, agreement) == expected);
      untrained->load_state(trained->state());
      CHECK(evaluate(shell, samples, agreement) == expected);
    }
  }

  TemporaryFolder folder;
  std::string path = folder / "model.safetensors";
  Metric agreement = Metric::agreement();
  std::shared_ptr<SmallClassifier> model = seeded_model<SmallClassifier>();
  Dataset data = classifier_data(*model, 100);
};

TEST_CASE_FIXTURE(LoadFixture, "a loaded file is scored only against the float model that it was made from") {
  const Dataset tokens = token_data().take(1);
  for (const Scheme& weights :
       {Scheme::per_channel_symmetric(), Scheme::per_group(4, 5), Scheme::per_tensor_affine(3), Scheme::binary()}) {
    for (const Repairs& repairs : {Repairs(), Repairs{true, true, true}}) {
      Recipe recipe{{weights}};
      recipe.repairs = repairs;
      check_file_of<SmallClassifier>(recipe, data);
      check_file_of<UnevenModel>(recipe, data);  // nothing but codes to go by
      check_file_of<LoudTiedModel>(recipe, tokens);
    }
  }
}

TEST_CASE_FIXTURE(LoadFixture, "a state or a checkpoint does not make a shell its float model") {
  QuantizedModel quantized(model), shell(seeded_model<SmallClassifier>(2));
  quantized.calibrate(data);
  SUBCASE("a quantized state") { shell.load_state(quantized.state()); }
  SUBCASE("a float state") {
    shell.load_state(model->state());
    shell.calibrate(data);
  }
  SUBCASE("a checkpoint") {
    Adam saved(quantized.parameters(), 1e-3F), loaded(shell.parameters(), 1e-3F);
    save_checkpoint(path, quantized, saved);
    load_checkpoint(path, shell, loaded);
  }
  CHECK_FAILS_WITH(evaluate(shell, data, agreement), "'wide.weight' of the wrapped model does not match");
  CHECK(evaluate(shell, data, Metric::accuracy()) == evaluate(quantized, data, Metric::accuracy()));
}

TEST_CASE_FIXTURE(LoadFixture, "training after a load keeps the float model") {
  QuantizedModel quantized(model), loaded(model);
  quantized.calibrate(data);
  loaded.load_state(quantized.state());
  Adam optimizer(loaded.parameters(), 1e-3F);
  fit(loaded, data, distillation_loss(model), optimizer);
  CHECK(evaluate(loaded, data, agreement) == compare(*model, loaded, data, agreement).score);
}

TEST_CASE_FIXTURE(LoadFixture, "a quantized model is never its own float model") {
  nn::Sequential outer;
  outer.add<QuantizedModel>("inner", model).calibrate(data);
  CHECK_FAILS_WITH(evaluate(outer, data, agreement), "compared with itself");
  QuantizedModel alone(seeded_model<SmallClassifier>());
  alone.calibrate(data);
  alone.convert();
  CHECK_FAILS_WITH(evaluate(alone, data, agreement), "was freed");
}

}  // namespace
}  // namespace torshq::testing
