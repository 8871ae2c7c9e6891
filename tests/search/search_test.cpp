#include <algorithm>
#include <cmath>
#include <set>

#include "search/models.hpp"

namespace torshq::testing {
namespace {

class TiedLanguageModel : public Module {
 public:
  Tensor forward(const Tensor& tokens) override { return linear(tanh(mix_(embedding(tokens, table_))), table_); }

 private:
  Tensor table_ = add_parameter("table", randn({90, 16}));
  Module& mix_ = add<nn::Linear>("mix", 16, 16);
};

// Only batches of 3 reach its weight's second use, and only training reads the weight as a float.
class SeldomModel : public Module {
 public:
  Tensor forward(const Tensor& x) override {
    const Tensor y = linear(x, weight_);
    if (x.size(0) == 3) return linear(matmul(y, weight_), weight_);
    return is_training() ? y + 0 * mean(weight_) : y;
  }

 private:
  Tensor weight_ = add_parameter("weight", randn({40, 12}));
};

struct SearchFixture {
  std::shared_ptr<SmallClassifier> model = seeded_model<SmallClassifier>();
  Dataset data = classifier_data(*model, 900, 300);
  Metric kl = Metric::kl_divergence();
};

TEST_CASE_FIXTURE(SearchFixture, "calibrating with the recipe gives the model that the search measured") {
  QuantizeOptions options;
  SUBCASE("on the same data") {}
  SUBCASE("on the calibration data") { options.calibration = classifier_data(*model, 200); }
  SUBCASE("with every repair") { options.recipe.repairs = Repairs::all(); }
  const Budget budget = Budget().max_drop(0.01);
  const QuantizeResult result = quantize_model(model, data, kl, budget, options);
  CHECK(result.model->is_converted());
  CHECK(search_recipe(*model, data, kl, budget, options) == result.report.recipe);
  const auto again = calibrated(model, result.report.recipe, options.calibration.value_or(data));
  const Tensor x = data[0].inputs[0].to(test_device());
  CHECK(equal((*again)(x), (*result.model)(x)));
  CHECK(result.report.chosen.drop == evaluate(*again, data, kl));
  CHECK(result.report.chosen.bytes == again->weight_bytes());
  CHECK(result.report.original.bytes == 4 * static_cast<std::size_t>(model->parameter_count()));
  CHECK(result.report.chosen.drop <= 0.01);
  CHECK(result.report.chosen.drop > 0.003);
  CHECK(model->is_training());
}

TEST_CASE_FIXTURE(SearchFixture, "under a limit on bytes the search matches the best of all recipes") {
  const std::vector<Precision> candidates = {{}, {Scheme::per_channel_symmetric(4)}, {Scheme::ternary()}};
  const SearchOptions options{candidates, {}};
  std::vector<std::pair<std::size_t, double>> all;
  for (std::size_t code = 0; code < 27; ++code) {
    const Recipe recipe{
        {}, {{"wide", candidates[code % 3]}, {"middle", candidates[code / 3 % 3]}, {"head", candidates[code / 9]}}};
    const auto quantized = calibrated(model, recipe, data);
    all.emplace_back(quantized->weight_bytes(), evaluate(*quantized, data, kl));
  }
  for (const std::size_t max_bytes : {1600U, 2000U, 2600U}) {
    double best = 1e9;
    for (const auto& [bytes, drop] : all) best = bytes <= max_bytes ? std::min(best, drop) : best;
    const auto found = calibrated(model, search_recipe(*model, data, kl, Budget().max_bytes(max_bytes), options), data);
    CHECK(found->weight_bytes() <= max_bytes);
    CHECK(evaluate(*found, data, kl) <= 1.05 * best);
  }
}

TEST_CASE_FIXTURE(SearchFixture, "a limit on the drop holds on data that the search never saw") {
  const Dataset unseen = classifier_data(*model, 30000, 5000);
  int broken = 0;
  for (int trial = 0; trial < 8; ++trial) {
    const QuantizeResult result =
        quantize_model(model, classifier_data(*model, 600, 300), Metric::accuracy(), Budget().max_drop(0.01));
    broken += compare(*model, *result.model, unseen, Metric::accuracy()).drop > 0.01 ? 1 : 0;
    CHECK(result.report.chosen.bytes * 3 < result.report.original.bytes);
  }
  CHECK(broken <= 1);
}

TEST_CASE_FIXTURE(SearchFixture, "float is a candidate, and named layers keep their precision") {
  for (const Budget& budget : {Budget().max_drop(0), Budget()}) {
    const Recipe recipe = search_recipe(*model, data, kl, budget);
    CHECK(recipe.layers.size() == 3);
    for (const auto& entry : recipe.layers) CHECK(entry.second.is_float());
  }
  SearchOptions options;
  options.recipe.layers = {{"head", Precision::float32()}, {"wide", {Scheme::per_group(5, 4)}}};
  const Recipe recipe = search_recipe(*model, data, kl, Budget().max_drop(10), options);
  CHECK(recipe.precision_of("head").is_float());
  CHECK(recipe.precision_of("wide").weights == Scheme::per_group(5, 4));
  CHECK(recipe.precision_of("middle").weights == Scheme::binary());
  options.recipe.layers = {{"tail", {}}};
  CHECK_FAILS_WITH(search_recipe(*model, data, kl, Budget(), options), "\"middle\"");
}

TEST_CASE_FIXTURE(SearchFixture, "an impossible budget is an error that gives the nearest point") {
  Recipe smallest = SearchOptions().recipe;
  smallest.others.weights = Scheme::binary();
  const std::size_t bytes = calibrated(model, smallest, data)->weight_bytes();
  const std::string nearest = "the nearest reached has " + std::to_string(bytes) + " bytes";
  CHECK_FAILS_WITH(search_recipe(*model, data, kl, Budget().max_bytes(bytes - 1)), nearest.c_str());
  CHECK_FAILS_WITH(search_recipe(*model, data, kl, Budget().max_bytes(bytes).max_drop(1e-4)), nearest.c_str());
  CHECK_NOTHROW(search_recipe(*model, data, kl, Budget().max_bytes(bytes)));
  CHECK_FAILS_WITH(search_recipe(*model, data, kl, Budget().max_milliseconds(0)), " ms and a drop");
}

TEST_CASE_FIXTURE(SearchFixture, "a limit on latency times the layers and the result") {
  const SearchReport report = quantize_model(model, data, kl, Budget().max_milliseconds(1e6).max_drop(0.01)).report;
  CHECK(report.recipe == search_recipe(*model, data, kl, Budget().max_drop(0.01)));
  CHECK(report.chosen.milliseconds.value() > 0);
  CHECK(report.sensitivity.layers[1].trials[0].milliseconds.value() > 0);
}

TEST_CASE("tied weights count towards the bytes as they are stored") {
  const auto model = seeded_model<TiedLanguageModel>();
  const Dataset data(randint(0, 90, {60, 7}), {}, 20);
  const QuantizeResult result = quantize_model(model, data, Metric::kl_divergence(), Budget().max_bytes(4000));
  CHECK(result.model->weight_bytes() <= 4000);
  CHECK(result.model->weight_bytes() > 3000);
}

TEST_CASE_FIXTURE(SearchFixture, "fine-tuning is kept when it helps, and undone when it harms") {
  QuantizeOptions options;
  options.recipe.repairs = {};
  options.fine_tuning = FineTuning{Dataset(randn({2000, 12}), {}, 50), 1, 2e-3F};
  std::set<std::string> stages;
  options.on_progress = [&](const Progress& progress) {
    if (progress.done == progress.total) stages.insert(progress.stage);
  };
  const QuantizeResult tuned = quantize_model(model, data, kl, Budget().max_bytes(1600), options);
  CHECK(stages == std::set<std::string>{"calibrating", "quantizing", "measuring", "searching", "fine-tuning"});
  CHECK(tuned.report.chosen.drop < 0.8 * tuned.report.calibrated.value().drop);
  CHECK(tuned.report.chosen.drop == evaluate(*tuned.model, data, kl));

  options.fine_tuning->loss = Loss([](const Tensor& output, const Batch&) { return mean(select(output, 1, 0)); });
  const QuantizeResult harmed = quantize_model(model, data, kl, Budget().max_bytes(1600), options);
  CHECK(harmed.report.fine_tuned.value().drop > harmed.report.calibrated.value().drop);
  CHECK(evaluate(*harmed.model, data, kl) == harmed.report.calibrated.value().drop);
}

TEST_CASE("a layer that the calibration data never reaches is left float") {
  const auto model = seeded_model<SeldomModel>();
  const Dataset data(randn({23, 12}), {}, 10);
  QuantizeOptions options;
  options.calibration = data.take(2);
  const QuantizeResult result = quantize_model(model, data, Metric::divergence(), Budget().max_drop(0.1), options);
  REQUIRE(result.model->layers().size() == 2);
  CHECK(result.model->layers()[1].precision.is_float());
  CHECK(evaluate(*result.model, data, Metric::divergence()) <= 0.1);
}

TEST_CASE("fine-tuning that would break the limit on bytes is undone") {
  const Dataset data(randn({400, 12}), zeros({400, 40}), 20);
  QuantizeOptions options;
  options.recipe.repairs = {};
  options.candidates = {{Scheme::per_tensor_symmetric(2)}};
  options.fine_tuning = FineTuning{data, 1, 5e-2F, Loss::mse()};
  const QuantizeResult result =
      quantize_model(seeded_model<SeldomModel>(), data, Metric::mse(), Budget().max_bytes(500), options);
  REQUIRE(result.report.fine_tuned.value().drop < result.report.calibrated.value().drop);
  CHECK(result.model->weight_bytes() <= 500);
  CHECK(contains(result.report.str(), "calibrated (chosen)"));
}

TEST_CASE_FIXTURE(SearchFixture, "bad arguments to a search are refused before any work") {
  CHECK_FAILS_WITH(Budget().max_drop(-1), "max_drop");
  CHECK_FAILS_WITH(Budget().max_milliseconds(NAN), "max_milliseconds");
  CHECK_FAILS_WITH(quantize_model(nullptr, data, kl, {}), "null");
  CHECK_FAILS_WITH(search_recipe(*model, data.take(0), kl, {}), "no batches");
  model->forwards = 0;
  QuantizeOptions options;
  options.confidence = 1;
  CHECK_FAILS_WITH(quantize_model(model, data, kl, {}, options), "confidence");
  options.fine_tuning = FineTuning{data, 0};
  CHECK_FAILS_WITH(quantize_model(model, data, kl, {}, options), "one epoch");
  CHECK(model->forwards == 0);
}

}  // namespace
}  // namespace torshq::testing
