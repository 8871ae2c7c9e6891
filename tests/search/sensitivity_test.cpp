#include <cmath>
#include <map>

#include "search/models.hpp"

namespace torshq::testing {
namespace {

using Trial = LayerSensitivity::Trial;
using Names = std::vector<std::string>;

const Precision kInt8, kInt4{Scheme::per_channel_symmetric(4)}, kBinary{Scheme::binary()};

// An embedding, a convolution, a layer that is called at every step, and a head that is tied to the embedding.
class SequenceModel : public Module {
 public:
  Tensor forward(const Tensor& tokens) override {
    const Tensor mixed = conv_(unsqueeze(embedding(tokens, table_), 1));
    Tensor state = zeros({tokens.size(0), 6}, tokens.device());
    Tensors steps;
    for (const Tensor& step : unbind(sum(mixed, 1), 1)) steps.push_back(state = tanh(step + cell_(state)));
    return matmul(stack(steps, 1), transpose(table_, 0, 1));
  }

 private:
  Tensor table_ = add_parameter("table", randn({11, 6}));
  Module& conv_ = add<nn::Conv2d>("conv", 1, 3, 3, 1, 1);
  Module& cell_ = add<nn::Linear>("cell", 6, 6);
};

// It takes a result to the host and back, and reaches "rare" only with batches of 3.
class ReadingModel : public Module {
 public:
  Tensor forward(const Tensor& x) override {
    const Tensor hidden = first_(x);
    const Tensor copied = tensor(hidden.to_vector(), hidden.shape(), x.device());
    return x.size(0) == 3 ? rare_(copied) : common_(copied);
  }

 private:
  Module& first_ = add<nn::Linear>("first", 12, 7);
  Module& common_ = add<nn::Linear>("common", 7, 5);
  Module& rare_ = add<nn::Linear>("rare", 7, 5);
};

// Its activations travel through assign(), which no tape follows, and it counts its calls in a buffer.
class AssigningModel : public Module {
 public:
  Tensor forward(const Tensor& x) override {
    calls_.assign(calls_ + 1);
    Tensor hidden = zeros({x.size(0), 7}, x.device());
    hidden.assign(reshape(relu(first_(x)), {-1, 7}));
    centre_.assign(mean(second_(hidden), 0));
    return last_(x) - centre_ * 9;
  }

 private:
  Module& first_ = add<nn::Linear>("first", 12, 7);
  Module& second_ = add<nn::Linear>("second", 7, 5);
  Module& last_ = add<nn::Linear>("last", 12, 5);
  Tensor calls_ = add_buffer("calls", zeros({1})), centre_ = add_buffer("centre", zeros({5}));
};

void check_against_quantized_models(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                                    const SensitivityOptions& options, std::size_t layers) {
  const SensitivityResults results = SensitivityAnalyzer(data, metric, options).analyze(*model);
  REQUIRE(results.layers.size() == layers);
  CHECK(results.baseline == evaluate(*model, data, metric));
  for (const LayerSensitivity& layer : results.layers) {
    for (const Trial& trial : layer.trials) {
      INFO(layer.layer, " at ", trial.precision.name(), ": ", trial.failure);
      Recipe recipe = options.recipe;
      recipe.others = Precision::float32();
      recipe.layers[layer.layer] = trial.precision;
      CHECK(trial.score == evaluate(*calibrated(model, recipe, data), data, metric));
    }
  }
}

TEST_CASE("by default every layer is tried at eight precisions, and every trial is kept") {
  const auto model = seeded_model<SmallClassifier>();
  const SensitivityResults results = SensitivityAnalyzer(classifier_data(*model, 250)).analyze(*model);
  const std::vector<Scheme> expected = {Scheme::per_tensor_affine(),
                                        Scheme::per_tensor_symmetric(),
                                        Scheme::per_channel_affine(),
                                        Scheme::per_channel_symmetric(),
                                        Scheme::per_tensor_symmetric(4),
                                        Scheme::per_channel_symmetric(4),
                                        Scheme::ternary(),
                                        Scheme::binary()};
  CHECK(results.method == SensitivityResults::Method::measured);
  CHECK(results.samples == 250);
  REQUIRE(results.layers.size() == 3);
  CHECK(results.layers[1].layer == "middle");
  CHECK(results.layers[1].float_bytes == 48 * 40 * 4);
  CHECK(results.layers[1].trials[5].bytes == 48 * 40 / 2 + 40 * 4 + 5);
  for (const LayerSensitivity& layer : results.layers) {
    REQUIRE(layer.trials.size() == expected.size());
    for (std::size_t number = 0; number < expected.size(); ++number) {
      const Trial& trial = layer.trials[number];
      CHECK(trial.precision.weights == expected[number]);
      CHECK(trial.drop == doctest::Approx(*results.baseline - trial.score.value()));
      CHECK(trial.interval.value().lo <= trial.drop);
      CHECK(trial.interval.value().hi >= trial.drop);
    }
    CHECK(layer.trials[3].snr_db.value() > layer.trials[5].snr_db.value() + 10);
    CHECK(layer.trials[7].divergence.value() > 5 * layer.trials[5].divergence.value());
  }
}

TEST_CASE("a trial scores exactly as the converted model with that one layer quantized") {
  SensitivityOptions options{{kInt8, kBinary, Precision::weight_only(Scheme::per_group(4, 4))}};
  SUBCASE("through a residual branch, with repairs and a clipped range") {
    const auto model = seeded_model<SmallClassifier>();
    options.recipe.repairs = {true, true};
    options.recipe.activation_range = Range::mse;
    check_against_quantized_models(model, classifier_data(*model, 130), Metric::cross_entropy(), options, 3);
  }
  SUBCASE("with repeated calls, tied weights and changing lengths") {
    const auto model = seeded_model<SequenceModel>();
    const Dataset data(
        {{{randint(0, 11, {4, 5})}, randint(0, 11, {4, 5})}, {{randint(0, 11, {3, 2})}, randint(0, 11, {3, 2})}});
    check_against_quantized_models(model, data, Metric::perplexity(), options, 4);
  }
  SUBCASE("when the forward reads its own results, and branches") {
    const auto model = seeded_model<ReadingModel>();
    check_against_quantized_models(model, classifier_data(*model, 23, 10), Metric::cross_entropy(), options, 3);
  }
}

TEST_CASE("trials replay the float pass instead of running the model again") {
  const auto model = seeded_model<SmallClassifier>();
  const Dataset data = classifier_data(*model, 30, 10);
  model->forwards = 0;
  SensitivityAnalyzer(data).analyze(*model);
  CHECK(model->forwards == 2 * 3);  // to calibrate, and to score
}

TEST_CASE("analysis leaves the model exactly as it was") {
  const auto model = seeded_model<SmallClassifier>();
  const SensitivityAnalyzer analyzer(classifier_data(*model, 40));
  const TensorMap before = model->state();
  const RandomState random = random_state();
  analyzer.analyze(*model);
  analyzer.estimate(*model);
  for (const auto& entry : model->state()) CHECK(equal(entry.second, before.at(entry.first)));
  for (const Tensor& parameter : model->parameters()) CHECK_FALSE(parameter.grad());
  CHECK(model->is_training());
  CHECK(random_state().seed == random.seed);
  CHECK(random_state().draws == random.draws);
}

TEST_CASE("a layer's error is followed through assign(), and assigned buffers are put back") {
  const auto model = seeded_model<AssigningModel>();
  const Dataset data(randn({30, 12}), {}, 20);
  const SensitivityOptions options{{kBinary}};
  const SensitivityAnalyzer analyzer(data, Metric::divergence(), options);
  const SensitivityResults measured = analyzer.analyze(*model);
  const SensitivityResults estimated = analyzer.estimate(*model);
  for (const Tensor& buffer : model->buffers()) CHECK(equal(buffer, zeros_like(buffer)));
  for (const std::size_t layer : {0U, 1U}) {
    CHECK(measured.layers[layer].trials[0].drop > 0.01);
    CHECK(estimated.layers[layer].trials[0].divergence.value() ==
          doctest::Approx(measured.layers[layer].trials[0].drop));
  }
  check_against_quantized_models(model, data, Metric::divergence(), options, 3);
}

TEST_CASE("a trial that fails is recorded, and the rest go on") {
  const auto model = seeded_model<SmallClassifier>();
  const Precision impossible{Scheme::ternary(), Scheme::per_group(4, 8)};
  const SensitivityAnalyzer analyzer(classifier_data(*model, 40), Metric::cross_entropy(), {{impossible, kInt8}, 0.1});
  for (const SensitivityResults& results : {analyzer.analyze(*model), analyzer.estimate(*model)}) {
    for (const LayerSensitivity& layer : results.layers) {
      CHECK(contains(layer.trials[0].failure, "per_group(4, 8)"));
      CHECK_FALSE(layer.trials[0].score);
      CHECK(layer.recommended == kInt8);
    }
  }
}

TEST_CASE("a layer that calibration or scoring never reaches stays float") {
  const auto model = seeded_model<ReadingModel>();
  SensitivityOptions options{{kInt8}, 1};
  options.calibration = classifier_data(*model, 10);
  const SensitivityResults results =
      SensitivityAnalyzer(classifier_data(*model, 3), Metric::accuracy(), options).analyze(*model);
  REQUIRE(results.layers.size() == 3);
  CHECK(results.layers[0].recommended == kInt8);
  CHECK(contains(results.layers[1].trials[0].failure, "scored never reaches"));
  CHECK(contains(results.layers[2].trials[0].failure, "calibration data never reaches"));
  CHECK(results.layers[2].recommended.is_float());
}

TEST_CASE("tried apart, weights and inputs show which of them hurts") {
  const auto model = seeded_model<SmallClassifier>();
  const Precision coarse_input{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(2)};
  SensitivityOptions options{{coarse_input}, 1e-3, true};
  options.recipe.activation_range = Range::percentile;
  options.recipe.percentile = 99;
  const Dataset unlabelled(randn({400, 12}), {}, 100);
  const LayerSensitivity layer =
      SensitivityAnalyzer(unlabelled, Metric::divergence(), options).analyze(*model).layers[0];
  REQUIRE(layer.trials.size() == 3);
  CHECK(layer.trials[1].precision == Precision::weight_only(Scheme::per_channel_symmetric()));
  CHECK(layer.trials[2].precision.weights.is_float());
  CHECK(layer.trials[1].drop < 1e-3);
  CHECK(layer.trials[2].drop == doctest::Approx(layer.trials[0].drop).epsilon(0.1).scale(0));
  CHECK(layer.recommended.is_float());
  CHECK_FALSE(layer.trials[1].clipping);
  CHECK(layer.trials[0].clipping.value().share > 0);
  CHECK(layer.trials[0].clipping.value().share < 0.05);
}

TEST_CASE("the estimate is close to the measurement, without labels for the gradients") {
  const auto model = seeded_model<SmallClassifier>();
  model->set_requires_grad(false);
  const Dataset data = classifier_data(*model, 1500, 500);
  for (const Metric& metric : {Metric::kl_divergence(), Metric::divergence()}) {
    const SensitivityAnalyzer analyzer(data, metric, {{kInt8, kInt4, {Scheme::ternary()}}});
    const SensitivityResults measured = analyzer.analyze(*model), estimated = analyzer.estimate(*model);
    CHECK(estimated.method == SensitivityResults::Method::estimated);
    CHECK(estimated.most_sensitive(3).back() == measured.most_sensitive(3).back());
    for (std::size_t layer = 0; layer < 3; ++layer) {
      for (std::size_t number = 0; number < 3; ++number) {
        const Trial& trial = estimated.layers[layer].trials[number];
        CHECK_FALSE(trial.score);
        CHECK(trial.drop == doctest::Approx(measured.layers[layer].trials[number].drop).epsilon(0.25).scale(0));
      }
    }
  }
}

TEST_CASE("the estimate is in the metric's unit") {
  const auto model = seeded_model<SmallClassifier>();
  Metric metric = Metric::accuracy();
  SUBCASE("by the margin") {}
  SUBCASE("by noise on the outputs") { metric = Metric::accuracy(2); }
  const SensitivityAnalyzer analyzer(classifier_data(*model, 4000, 1000), metric, {{kBinary}});
  const double measured = analyzer.analyze(*model).layers[2].trials[0].drop;
  CHECK(measured > 0.03);
  CHECK(analyzer.estimate(*model).layers[2].trials[0].drop == doctest::Approx(measured).epsilon(0.6).scale(0));
}

TEST_CASE("the estimate of accuracy tells which samples change class") {
  const auto model = seeded_model<SmallClassifier>();
  const Precision int6{Scheme::per_channel_symmetric(6)};
  const SensitivityAnalyzer analyzer(classifier_data(*model, 6000, 2500), Metric::agreement(), {{int6}});
  const SensitivityResults measured = analyzer.analyze(*model), estimated = analyzer.estimate(*model);
  for (std::size_t layer = 0; layer < 3; ++layer) {
    const double changed = 6000 * measured.layers[layer].trials[0].drop;
    CHECK(changed > 10);
    CHECK(std::abs(6000 * estimated.layers[layer].trials[0].drop - changed) < 2.5);
  }
}

TEST_CASE("no layers give an empty result, and a quantized model is refused") {
  nn::ReLU bare;
  const SensitivityAnalyzer analyzer(Dataset(ones({4, 12}), {}, 2), Metric::divergence());
  for (const SensitivityResults& results :
       {analyzer.analyze(bare), analyzer.estimate(bare), guess_sensitivity({}),
        analyze_layers({}, 1, [](const std::string&, const Precision&) { return 0.0; })}) {
    CHECK(results.layers.empty());
    CHECK(results.most_sensitive(3).empty());
    CHECK(contains(results.str(), "No layers"));
  }
  QuantizedModel quantized(seeded_model<SmallClassifier>());
  CHECK_FAILS_WITH(analyzer.analyze(quantized), "quantized already");
}

TEST_CASE("the recommendation is the smallest precision that was itself good enough") {
  const std::map<std::string, std::map<int, double>> scores_by_bits = {{"hardy", {{8, -2}, {4, -2}, {1, -2.004}}},
                                                                       {"odd", {{8, -3}, {4, -1.9}, {1, -9}}},
                                                                       {"frail", {{8, -2.5}, {4, -4}, {1, -30}}},
                                                                       {"broken", {{8, NAN}, {4, INFINITY}}}};
  const auto score = [&](const std::string& layer, const Precision& precision) {
    const auto found = scores_by_bits.at(layer).find(precision.weights.bits());
    if (found == scores_by_bits.at(layer).end()) throw std::runtime_error("boom");
    return found->second;
  };
  const SensitivityResults results =
      analyze_layers({"hardy", "odd", "frail", "broken"}, -2, score, {{kInt8, kBinary, kInt4}});
  CHECK(results.layers[0].recommended == kBinary);
  CHECK(results.layers[1].recommended == kInt4);
  CHECK(results.layers[2].recommended == Precision::float32());
  CHECK(results.layers[3].recommended == Precision::float32());
  CHECK(results.layers[2].trials[0].drop == 0.5);
  CHECK(contains(results.layers[3].trials[0].failure, "NaN"));
  CHECK(results.layers[3].trials[1].failure == "boom");
  CHECK(results.layers[3].trials[2].failed());
  CHECK(results.most_sensitive(9) == Names{"broken", "frail", "odd", "hardy"});
  CHECK(results.most_sensitive(1) == Names{"broken"});
}

TEST_CASE("a guess goes by the first word that matches, and reports no score") {
  struct Case {
    const char* layer;
    double drop;
    Scheme weights;
  };
  const Scheme per_tensor = Scheme::per_tensor_symmetric(), per_channel = kInt8.weights, int4 = kInt4.weights;
  for (const Case& expected : std::vector<Case>{{"Attention.EMBEDDING", 0.08, per_tensor},
                                                {"attention.output", 0.06, per_channel},
                                                {"0.self_attn.q", 0.06, per_channel},
                                                {"output_conv", 0.05, per_tensor},
                                                {"Classifier", 0.05, per_tensor},
                                                {"conv.batch_norm", 0.02, int4},
                                                {"layer_norm", 0.02, int4},
                                                {"Conv_1X1", 0.01, int4},
                                                {"linear_conv", 0.03, per_channel},
                                                {"dense_1x1", 0.025, per_tensor},
                                                {"linear", 0.025, per_tensor},
                                                {"fc", 0.03, per_tensor}}) {
    const SensitivityResults results = guess_sensitivity({expected.layer});
    INFO(expected.layer);
    CHECK(results.method == SensitivityResults::Method::guessed);
    CHECK_FALSE(results.baseline);
    CHECK_FALSE(results.layers[0].trials[0].score);
    CHECK(results.layers[0].trials[0].drop == expected.drop);
    CHECK(results.layers[0].recommended.weights == expected.weights);
    CHECK(contains(results.str(), "guessed"));
  }
}

}  // namespace
}  // namespace torshq::testing
