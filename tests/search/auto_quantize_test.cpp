#include <cmath>

#include "search/models.hpp"

using namespace torshq;
using namespace torshq::testing;

namespace {

// "odd" sees its input times `gains`, and its weights undo that, so the float model is the same whatever they are.
class ThreeLayers : public Module {
 public:
  void make_channels_loud(float gain) {
    gains_ = where(arange(24, device()) < 2, gain, ones({24}, device()));
    Tensor weight = odd_.parameters()[0];
    weight.assign(weight / gains_);
  }

  std::int64_t samples_seen = 0;
  bool odd_is_second_output = false;

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    samples_seen += inputs[0].size(0);
    const Tensor hidden = tanh(first_(inputs[0]));
    Tensor odd = gains_.defined() ? hidden * gains_ : hidden;
    // A second input makes whole rows loud.
    odd = inputs.size() > 1 ? odd_(odd * inputs[1]) / inputs[1] : odd_(odd);
    if (odd_is_second_output) return {last_(hidden) * 1000, odd};
    return {last_(odd)};
  }

 private:
  Module& first_ = add<nn::Linear>("first", 16, 24, false);
  Module& odd_ = add<nn::Linear>("odd", 24, 24, false);
  Module& last_ = add<nn::Linear>("last", 24, 16, false);
  Tensor gains_;
};

double fresh_decibels(Module& model, Module& quantized, const Tensors& inputs, std::size_t output = 0) {
  const Tensors placed = Batch{inputs, {}}.to(model.device()).inputs;
  return snr_db(model.call(placed)[output], quantized.call(placed)[output]);
}

bool doubts_have(const SearchReport& report, const std::string& words) {
  return std::any_of(report.doubts.begin(), report.doubts.end(),
                     [&](const std::string& doubt) { return contains(doubt, words); });
}

}  // namespace

TEST_CASE("with no recipe, a model that int8 does not harm is plain int8, scored on samples held out") {
  const auto model = seeded_model<ThreeLayers>();
  const Tensor x = randn({128, 16});
  const Dataset in_batches(x, {}, 32), one_whole_batch(std::vector<Batch>{{{x}, {}}});
  for (const Dataset& data : {in_batches, one_whole_batch}) {
    const SearchReport report = quantize_model(model, data).report;
    CHECK(report.recipe == Recipe());
    CHECK(report.changes.empty());
    CHECK(report.held_out_samples == 32);
    CHECK(report.snr_db.value_or(0) > 32);
    CHECK(report.doubts.empty());
  }
}

TEST_CASE("with no recipe, loud channels get a remedy in their layer alone, and the recipe gives the same model") {
  const auto model = seeded_model<ThreeLayers>();
  model->make_channels_loud(200);
  const Dataset data(randn({512, 16}), {}, 128);
  const Tensor fresh = randn({64, 16}).to(test_device());
  for (const bool second : {false, true}) {
    CAPTURE(second);
    model->odd_is_second_output = second;
    const QuantizeResult result = quantize_model(model, data);
    CHECK(fresh_decibels(*model, *calibrated(model, {}, data), {fresh}, second ? 1 : 0) < 12);
    CHECK(fresh_decibels(*model, *result.model, {fresh}, second ? 1 : 0) > 26);
    INFO(result.report.str());
    REQUIRE(result.report.changes.size() == 1);
    const LayerChange& change = result.report.changes[0];
    CHECK(change.layer == "odd");
    CHECK(change.remedy == "smoothing");
    CHECK(std::abs(change.snr_db_before - result.report.plain_snr_db.value_or(0)) < 4);
    CHECK(contains(result.report.str(), change.cause));
    CHECK(contains(result.report.json(), change.cause));
    const auto again = calibrated(model, Recipe::from_json(result.report.recipe.json()), data);
    CHECK(again->call({fresh}).back().to_vector() == result.model->call({fresh}).back().to_vector());
  }
}

TEST_CASE("with no recipe, loud rows get a dynamic range, and the score is the returned model's") {
  const auto model = seeded_model<ThreeLayers>();
  const auto with_loud_row = [](std::int64_t row) {
    return Tensors{randn({96, 16}), where(unsqueeze(arange(96) == row, 1), 300.0F, ones({96, 1}))};
  };
  // In calibration, where it widens the range; or only in one scored sample that is not probed, where it is clipped.
  for (const std::int64_t calibrated_row : {5, -1}) {
    CAPTURE(calibrated_row);
    AutoOptions options;
    options.calibration = Dataset(with_loud_row(calibrated_row), {}, 32);
    const Dataset scored(with_loud_row(95), {}, 32);
    model->samples_seen = 0;
    const QuantizeResult result = quantize_model(model, scored, options);
    CHECK(model->samples_seen <= 3 * (96 + 2 * 96));
    CHECK(result.report.recipe.precision_of("odd").dynamic);
    CHECK(result.report.changes.size() == 1);
    CHECK(result.report.held_out_samples == 96);
    CHECK(result.report.chosen.drop == doctest::Approx(evaluate(*result.model, scored, Metric::divergence())).scale(0));
    CHECK(fresh_decibels(*model, *result.model, with_loud_row(40)) > 30);
  }
}

TEST_CASE("with no recipe, a layer that harms only the carried state gets a remedy") {
  class Recurrent : public Module {
   public:
    Recurrent() {
      Tensor weight = update_.parameters()[0];
      weight.assign(weight / gains_);
    }

   protected:
    Tensors forward_many(const Tensors& inputs) override {
      return {read_(inputs[1]), tanh(update_((inputs[0] + inputs[1]) * gains_.to(device())))};
    }

   private:
    Module& update_ = add<nn::Linear>("update", 16, 16, false);
    Module& read_ = add<nn::Linear>("read", 16, 16, false);
    Tensor gains_ = where(arange(16) == 0, 200.0F, ones({16}));
  };
  const auto model = seeded_model<Recurrent>();
  const auto stream = [] { return Dataset(Tensors{randn({128, 16}), zeros({128, 16})}, {}, 4).with_state(1, 1); };
  const QuantizeResult result = quantize_model(model, stream());
  CHECK(result.report.plain_snr_db.value_or(99) < 15);
  INFO(result.report.str());
  REQUIRE(result.report.changes.size() == 1);
  CHECK(result.report.changes[0].layer == "update");
  CHECK(evaluate(*result.model, stream(), Metric::divergence()) < 0.003);
}

TEST_CASE("with no recipe, every stream is scored, and layers that no scored sample runs are named") {
  class ByWidth : public Module {
   protected:
    Tensors forward_many(const Tensors& inputs) override {
      return {inputs[0].size(1) == 8 ? narrow_(inputs[0]) : wide_(inputs[0]), inputs[1]};
    }

   private:
    Module& narrow_ = add<nn::Linear>("narrow", 8, 8);
    Module& wide_ = add<nn::Linear>("wide", 16, 8);
  };
  const auto model = seeded_model<ByWidth>();
  const auto stream = [](std::int64_t width) {
    return Dataset(Tensors{randn({32, width}), zeros({32, 1})}, {}, 4).with_state(1, 1);
  };
  AutoOptions options;
  options.calibration = Dataset::concatenated({stream(8), stream(16), stream(16), stream(16)});
  std::string warnings;
  set_log_sink([&](const std::string& message) { warnings += message; });
  const SearchReport split = quantize_model(model, *options.calibration).report;
  set_log_sink({});
  CHECK_FALSE(contains(warnings, "stay float"));
  CHECK(split.held_out_samples == 32);
  CHECK_FALSE(doubts_have(split, "no scored sample"));
  CHECK(doubts_have(quantize_model(model, stream(16), options).report, "may harm them: \"narrow\""));
}

TEST_CASE("with no recipe, it says when nothing was held out, and when the model is still poor") {
  const auto model = seeded_model<ThreeLayers>();
  const SearchReport few = quantize_model(model, Dataset(randn({3, 16}), {}, 3)).report;
  CHECK(few.held_out_samples == 0);
  CHECK(doubts_have(few, "too few samples to hold any out"));

  // Only float would do for its one layer, and that would be no quantized model.
  class Chaotic : public Module {
   public:
    Tensor forward(const Tensor& x) override { return sin(only_(x) * 3000); }

   private:
    Module& only_ = add<nn::Linear>("only", 16, 16);
  };
  const QuantizeResult poor = quantize_model(seeded_model<Chaotic>(), Dataset(randn({64, 16}), {}, 32));
  CHECK(doubts_have(poor.report, "the quantized model is poor"));
  CHECK(poor.report.chosen.bytes < poor.report.original.bytes);
}

TEST_CASE("with no budget, a recipe is used as it is, and a model without layers is refused") {
  const auto model = seeded_model<ThreeLayers>();
  model->make_channels_loud(200);
  const Dataset data(randn({64, 16}), {}, 32);
  AutoOptions options;
  options.recipe = Recipe();
  const QuantizeResult result = quantize_model(model, data, options);
  CHECK(result.model->recipe() == Recipe());
  CHECK(result.report.held_out_samples == 0);
  CHECK(result.report.snr_db.value_or(99) < 12);
  CHECK(doubts_have(result.report, "the quantized model is poor"));
  const Tensor x = randn({64, 16});
  options.metric = Metric::accuracy();
  const Dataset labelled(x, argmax(model->call({x.to(test_device())})[0], 1), 32);
  CHECK(doubts_have(quantize_model(model, labelled, options).report, "where the float model's is 1"));
  CHECK_FAILS_WITH(quantize_model(std::make_shared<nn::ReLU>(), data), "nothing to quantize");
  CHECK_FAILS_WITH(quantize_model(result.model, data), "quantized already");
}
