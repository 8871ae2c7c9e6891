// A search sees the whole model, and says when it cannot vouch for its result.
#include <cmath>

#include "plan/plan_cache.hpp"
#include "search/models.hpp"

namespace torshq::testing {
namespace {

const Precision kFourBitWeights{Scheme::per_channel_symmetric(4)};

// A head of logits, of which one is masked, and a quiet head with an offset.
class TwoHeads : public Module {
 public:
  Tensors forward_many(const Tensors& inputs) override {
    const Tensor hidden = tanh(trunk_(inputs[0])), logits = 10 * classes_(hidden);
    return {where(arange(8, hidden.device()) < 7, logits, -1e9), values_(hidden) / 100 + 5};
  }

 private:
  Module& trunk_ = add<nn::Linear>("trunk", 12, 24);
  Module& classes_ = add<nn::Linear>("classes", 24, 8);
  Module& values_ = add<nn::Linear>("values", 24, 16);
};

class LabelsOnly : public SmallClassifier {
 public:
  Tensor forward(const Tensor& x) override { return argmax(SmallClassifier::forward(x), 1); }
};

// Its input reaches its output only through the state.
class Delay : public Module {
 public:
  Tensors forward_many(const Tensors& inputs) override {
    return {out_(inputs[1]), tanh(in_(inputs[0]) + inputs[1] / 2)};
  }

 private:
  Module& in_ = add<nn::Linear>("in", 6, 8);
  Module& out_ = add<nn::Linear>("out", 8, 4);
};

// No two of its layers have the same shape.
class DeepChain : public Module {
 public:
  DeepChain() {
    const auto width = [](int layer) { return 2 + (layer % 2 == 0 ? layer / 2 % 11 : layer / 2 % 13); };
    for (int layer = 0; layer < 200; ++layer) add<nn::Linear>(std::to_string(layer), width(layer), width(layer + 1));
  }
  Tensor forward(const Tensor& x) override {
    Tensor y = x;
    for (Module* layer : children()) y = (*layer)(y);
    return y;
  }
};

double snr_of_values(Module& original, Module& changed) {
  const Tensor x = randn({400, 12}, test_device());
  return snr_db(original.call({x})[1] - 5, changed.call({x})[1] - 5);
}

TEST_CASE("a limit on the drop covers every output, and one that labels cannot judge is kept sound") {
  const auto model = seeded_model<TwoHeads>();
  const Dataset data = classifier_data(*model, 300, 150);
  const QuantizeResult by_divergence = quantize_model(model, data, Metric::divergence(), Budget().max_drop(0.001));
  CHECK(snr_of_values(*model, *by_divergence.model) > 29.5);
  CHECK(by_divergence.report.chosen.bytes * 2 < by_divergence.report.original.bytes);
  CHECK(contains(by_divergence.report.str(), "output_1"));

  const Budget loose = Budget().max_drop(0.2);
  const QuantizeResult by_labels = quantize_model(model, data, Metric::accuracy(), loose);
  CHECK(snr_of_values(*model, *by_labels.model) > 19.5);
  CHECK(by_labels.report.doubts.empty());
  const QuantizeResult first_alone = quantize_model(model, data, Metric::accuracy().with_output(0), loose);
  CHECK(first_alone.report.recipe.precision_of("values").weights == Scheme::binary());
  CHECK(contains(all_of(compare(*model, *first_alone.model, data, Metric::accuracy()).doubts), "\"output_1\""));
}

TEST_CASE("fine-tuning that harms an output which the metric does not judge is undone") {
  const auto model = seeded_model<TwoHeads>();
  const Dataset data(randn({200, 12}), full({200}, 1, DType::i64), 20);
  QuantizeOptions options;
  options.candidates = {Precision()};
  options.fine_tuning = FineTuning{data, 1, 3e-2F, Loss::cross_entropy()};
  const QuantizeResult result = quantize_model(model, data, Metric::cross_entropy(), Budget().max_drop(1), options);
  REQUIRE(result.report.fine_tuned.value().drop < result.report.calibrated.value().drop);
  CHECK(snr_of_values(*model, *result.model) > 20);
}

TEST_CASE("trials, estimates and comparisons agree on a model of several outputs") {
  const auto model = seeded_model<TwoHeads>();
  const Dataset data = classifier_data(*model, 600, 300);
  for (const Metric& metric :
       {Metric::divergence(), Metric::divergence().with_output(0, 9).with_output(1), Metric::cross_entropy()}) {
    const SensitivityAnalyzer analyzer(data, metric, {{kFourBitWeights}});
    const SensitivityResults measured = analyzer.analyze(*model), estimated = analyzer.estimate(*model);
    for (std::size_t layer = 0; layer < 3; ++layer) {
      const auto &trial = measured.layers[layer].trials[0], &estimate = estimated.layers[layer].trials[0];
      const Recipe recipe{Precision::float32(), {{measured.layers[layer].layer, kFourBitWeights}}};
      CHECK(trial.drop == compare(*model, *calibrated(model, recipe, data), data, metric).drop);
      CHECK(trial.divergence.value() + trial.other_outputs > 1e-4);
      CHECK(std::abs(estimate.divergence.value() - *trial.divergence) <= 0.25 * *trial.divergence);
      CHECK(std::abs(estimate.other_outputs - trial.other_outputs) <= 0.25 * trial.other_outputs);
    }
  }
}

TEST_CASE("each model goes on from its own state") {
  const auto model = seeded_model<Delay>();
  const Tensor steps = randn({40, 6});
  const Dataset data = Dataset({steps, zeros({40, 8})}, {}, 4).with_state(1, 1);
  const auto quantized =
      calibrated(model, {Precision::float32(), {{"in", Precision::weight_only(Scheme::ternary())}}}, data);
  const auto outputs_of = [&](Module& network) {
    Tensors outputs, last = {{}, zeros({4, 8}, test_device())};
    for (const Tensor& step : split(steps.to(test_device()), 4))
      outputs.push_back((last = network.call({step, last[1]}))[0]);
    return concat(outputs, 0);
  };
  const double score = evaluate(*quantized, data, Metric::divergence());
  CHECK(-10 * std::log10(score) == doctest::Approx(snr_db(outputs_of(*model), outputs_of(*quantized))));
  const SensitivityAnalyzer analyzer(data, Metric::divergence(), {{Precision::weight_only(Scheme::ternary())}});
  for (const SensitivityResults& results : {analyzer.analyze(*model), analyzer.estimate(*model)}) {
    CHECK(results.layers[results.layers[0].layer == "in" ? 0 : 1].trials[0].score == score);
  }
  const QuantizeResult result = quantize_model(model, data, Metric::divergence(), Budget().max_drop(0.003));
  CHECK(snr_db(outputs_of(*model), outputs_of(*result.model)) > 25);
}

TEST_CASE("an interval allows for flips that were not seen") {
  Mapping same;
  const Tensor logits = randn({100, 3});
  const auto hits = [](const Tensor& output, const Batch& batch) { return argmax(output, 1) == batch.target; };
  for (const Metric& metric :
       {Metric::accuracy(), Metric::agreement(), Metric::per_sample("hits", Metric::Better::higher, hits)}) {
    const Comparison change = compare(same, same, Dataset(logits, argmax(logits, 1), 30), metric);
    CHECK(change.drop == 0);
    CHECK(change.interval.value().hi == doctest::Approx(0.0384).epsilon(1e-3));  // Wilson's bound is 0.037
  }
}

TEST_CASE("too few samples for the confidence are a doubt, in the report and as a warning") {
  const auto model = seeded_model<SmallClassifier>();
  const Dataset data = labelled_by(*model, 3 * randn({300, 12}), 100);
  const auto doubts_with = [&](std::int64_t samples, const Metric& metric) {
    const WarningLog warnings;
    const SearchReport report =
        quantize_model(model, data.rebatched(samples).take(1), metric, Budget().max_drop(0.01)).report;
    CHECK(warnings.lines == report.doubts);
    for (const std::string& form : {report.str(), report.json(), report.html()}) {
      CHECK(contains(form, "too few") == !report.doubts.empty());
    }
    return all_of(report.doubts);
  };
  CHECK(contains(doubts_with(8, Metric::accuracy()), "8 samples are too few"));
  CHECK(contains(doubts_with(32, Metric::accuracy()), "takes 252 or more"));
  CHECK(doubts_with(300, Metric::accuracy()).empty());
  CHECK(contains(doubts_with(16, Metric::divergence()), "takes 30 or more"));
  CHECK(doubts_with(32, Metric::divergence()).empty());
}

TEST_CASE("samples of many scales get a dynamic range, with no budget and under one") {
  manual_seed(3);
  const auto model = std::make_shared<nn::Linear>(16, 8, false);
  model->to(test_device());
  const Dataset data(randn({128, 16}) * exp(9 * rand({128, 1})), {}, 64);
  const Tensor quiet = randn({32, 16}, test_device());
  const auto quiet_snr = [&](const QuantizeResult& result) { return snr_db((*model)(quiet), (*result.model)(quiet)); };
  CHECK(quiet_snr(quantize_model(model, data)) > 30);

  const Budget budget = Budget().max_drop(0.001);
  const QuantizeResult searched = quantize_model(model, data, Metric::divergence(), budget);
  CHECK(quiet_snr(searched) > 28);
  CHECK(searched.report.chosen.bytes * 2 < searched.report.original.bytes);
  CHECK(searched.report.doubts.empty());
  for (const auto& trial : searched.report.sensitivity.layers[0].trials) CHECK_FALSE(trial.precision.dynamic);

  QuantizeOptions own;
  own.candidates = {Precision()};
  CHECK(contains(all_of(quantize_model(model, data, Metric::divergence(), budget, own).report.doubts),
                 "every layer stays float"));
  own.dynamic_fallback = true;
  CHECK(quantize_model(model, data, Metric::divergence(), budget, own).report.doubts.empty());

  const SensitivityAnalyzer analyzer(data, Metric::divergence(), {{Precision()}});
  const double measured = analyzer.analyze(*model).layers[0].trials[0].drop;
  CHECK(measured > 0.1);
  CHECK(std::abs(std::log2(analyzer.estimate(*model).layers[0].trials[0].drop / measured)) < 1);
}

TEST_CASE("a few labels are counted, wherever they fall") {
  const auto model = seeded_model<SmallClassifier>();
  const Tensor x = randn({16, 12});
  AutoOptions options;
  options.metric = Metric::accuracy();
  for (std::int64_t labelled = 0; labelled < 3; ++labelled) {
    const Dataset data(x, where(arange(16) == labelled, 1, full({16}, -100, DType::i64)), 16);
    CHECK(contains(all_of(quantize_model(model, data, options).report.doubts), "labels for only 1 of"));
  }
}

TEST_CASE("a model that gives only labels is searched by its flips") {
  const auto model = seeded_model<LabelsOnly>();
  const QuantizeResult result =
      quantize_model(model, Dataset(randn({400, 12}), {}, 400), Metric::divergence(), Budget().max_drop(0.05));
  CHECK(result.report.chosen.bytes * 3 < result.report.original.bytes);
  CHECK(evaluate(*result.model, Dataset(randn({4000, 12}), {}, 4000), Metric::agreement()) > 0.95);
}

TEST_CASE("data that says nothing of the model is a doubt") {
  manual_seed(2);
  Mapping same, centred([](const Tensors&x) { return Tensors{8 * (x[0] - 0.5)}; });
  const Tensor pixels = rand({200, 4}), logits = 8 * (pixels - 0.5), labels = argmax(logits, 1);
  const auto doubts_with = [](Module& model, const Tensor& inputs, const Tensor& target, const Metric& metric) {
    const WarningLog warnings;
    const Comparison change = compare(model, model, Dataset(inputs, target, 64), metric);
    CHECK(warnings.lines == change.doubts);
    return all_of(change.doubts);
  };
  const Metric accuracy = Metric::accuracy();
  CHECK(doubts_with(centred, pixels, labels, accuracy).empty());
  CHECK(contains(doubts_with(centred, pixels * 255, labels, accuracy), "0 to about 255"));
  CHECK(contains(doubts_with(centred, pixels * 255, {}, Metric::agreement()), "0 to about 255"));
  CHECK(contains(doubts_with(same, logits * 99, where(arange(200) < 20, 0, labels), accuracy), "sure of wrong"));
  CHECK(contains(doubts_with(same, logits, roll(labels, 1, 0), accuracy), "chance"));
  CHECK(contains(doubts_with(same, logits + 20 * arange(4), {}, Metric::agreement()), "same class"));
  CHECK(contains(doubts_with(same, logits + where(arange(4) == 0, 6, 0), labels * 0, accuracy), "all of one class"));
  CHECK(contains(doubts_with(same, logits, where(arange(200) < 5, labels, -100), accuracy), "only 5 of its 200"));
  CHECK(contains(doubts_with(same, ones({200, 4}), {}, Metric::divergence()), "constant"));
  CHECK(contains(doubts_with(same, repeat(narrow(logits, 0, 0, 4), {50, 1}), {}, Metric::divergence()),
                 "repeats itself"));
  CHECK(doubts_with(same, logits, logits + pixels, Metric::mse()).empty());
  CHECK(contains(doubts_with(same, logits, roll(logits, 1, 0), Metric::mse()), "chance"));
  CHECK(contains(doubts_with(same, logits, one_hot(labels, 4, DType::f32), Metric::mse()), "look like labels"));
}

TEST_CASE("a search refuses an infinity in the data as it does a NaN") {
  const auto model = seeded_model<SmallClassifier>();
  const Tensor x = randn({40, 12}), labels = randint(0, 5, {40});
  SearchOptions options;
  options.calibration = Dataset(x, {}, 16);
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    const Dataset data(where(reshape(arange(480), {40, 12}) == 250, value, x), labels, 16);
    const char* words = std::isnan(value) ? "a NaN in sample 20" : "an infinity in sample 20";
    CHECK_FAILS_WITH(search_recipe(*model, data, Metric::accuracy(), Budget().max_drop(0.1), options), words);
    CHECK_FAILS_WITH(search_recipe(*model, data, Metric::accuracy(), Budget().max_drop(0.1)), words);
    CHECK_FAILS_WITH(SensitivityAnalyzer(data).analyze(*model), words);
    Mapping saturating([](const Tensors& inputs) { return Tensors{tanh(inputs[0])}; });
    CHECK_FAILS_WITH(SensitivityAnalyzer(data).analyze(saturating), words);
    Mapping mending([](const Tensors& inputs) { return Tensors{where(isfinite(inputs[0]), inputs[0], 0)}; });
    CHECK(contains(all_of(SensitivityAnalyzer(data).analyze(mending).doubts), words));
    CHECK(contains(all_of(compare(*model, *model, data, Metric::accuracy()).doubts), words));
  }
}

TEST_CASE("analysing 200 layers builds no plan twice") {
  const auto model = seeded_model<DeepChain>();
  const Dataset data(randn({16, 2}), {}, 8);
  SensitivityOptions options{{kFourBitWeights}};
  std::size_t kept = 0;
  std::int64_t built = 0;
  options.on_progress = [&](const Progress&) {
    kept = detail::cached_plan_count();
    built = launch_stats().plans_built;
  };
  detail::forget_cached_plans();
  reset_launch_stats();
  CHECK(SensitivityAnalyzer(data, Metric::divergence(), options).analyze(*model).layers.size() == 200);
  CHECK(kept > detail::kMostCachedPlans);
  CHECK(static_cast<std::size_t>(built) == kept);  // so none was dropped, and none built again
  CHECK(detail::cached_plan_count() == detail::kMostCachedPlans);
}

}  // namespace
}  // namespace torshq::testing
