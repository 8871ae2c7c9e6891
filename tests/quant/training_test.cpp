#include "nn/tft.hpp"
#include "quant/models.hpp"
#include "quant/qat/distillation.hpp"
#include "support/temporary_folder.hpp"
#include "train/fit.hpp"

namespace torshq::testing {
namespace {

float input_scale_of(const QuantizedModel& model) { return model.layers()[0].activations->scale[0]; }

void train_one_step(Module& model, Optimizer& optimizer, const Tensor& x) {
  const ModeScope deferred(Mode::deferred);
  optimizer.zero_grad();
  {
    Tape tape;
    tape.backward(mean(square(model(x) - 1)));
  }
  optimizer.step();
  drain();
}

TEST_CASE("training observes, and evaluation never moves a range") {
  for (const Range range : {Range::min_max, Range::moving_average, Range::percentile}) {
    QuantizedModel quantized(linear_layer(on_device({127}, {1, 1})), {{}, {}, Range::min_max, range});
    quantized(on_device({0, 255}, {2, 1}));
    quantized.eval();
    CHECK(quantized(on_device({1000}, {1, 1})).item() == 255 * 127);
    CHECK(input_scale_of(quantized) == 1);
  }
}

TEST_CASE("training moves each range by its method, until it is frozen") {
  const auto scale_after_training = [](Range range, bool frozen) {
    const auto quantized =
        calibrated(linear_layer(noise({2, 1})), on_device({255}, {1, 1}), {{}, {}, Range::min_max, range});
    quantized->freeze_ranges(frozen);
    quantized->train();
    (*quantized)(on_device({255 * 101}, {1, 1}));
    return input_scale_of(*quantized);
  };
  CHECK(scale_after_training(Range::min_max, false) == 101);
  CHECK(scale_after_training(Range::moving_average, false) == doctest::Approx(2));
  CHECK(scale_after_training(Range::percentile, false) == 1);
  CHECK(scale_after_training(Range::min_max, true) == 1);
}

TEST_CASE("weight scales follow the weights by their method, until they are frozen") {
  const auto scale_after_growth = [](const Scheme& scheme, Range range, bool frozen) {
    const Tensor x = noise({3, 2});
    const auto quantized = calibrated(linear_layer(on_device({7, -7}, {1, 2})), x, {{scheme}, {}, range});
    quantized->freeze_ranges(frozen);
    quantized->parameters()[0].assign(on_device({707, -707}, {1, 2}));
    quantized->train();
    (*quantized)(x);
    return quantized->layers()[0].weights->scale[0];
  };
  const Scheme int4 = Scheme::per_channel_symmetric(4);
  CHECK(scale_after_growth(int4, Range::min_max, false) == 101);
  CHECK(scale_after_growth(int4, Range::moving_average, false) == doctest::Approx(2));
  CHECK(scale_after_growth(int4, Range::mse, false) == 1);
  CHECK(scale_after_growth(int4, Range::min_max, true) == 1);
  CHECK(scale_after_growth(Scheme::ternary(), Range::min_max, false) == 707);
  CHECK(scale_after_growth(Scheme::binary(), Range::min_max, true) == 7);
}

TEST_CASE("training without frozen ranges simulates the model that evaluation runs") {
  manual_seed(3);
  const Tensor x = noise({9, 21});
  const auto model = linear_layer(noise({5, 21}));
  for (const Scheme& scheme : every_weight_scheme()) {
    INFO(scheme.name());
    QuantizedModel quantized(model, {{scheme}});
    const Tensor simulated = quantized(x);
    quantized.eval();
    CHECK(decibels(quantized(x), simulated) > 90);
  }
}

TEST_CASE("frozen batch norm keeps its statistics") {
  QuantizedModel quantized(small_cnn());
  const Tensor before = quantized.state().at("norm.running_mean");
  quantized.freeze_batch_norm();
  quantized(images(4));
  CHECK(equal(quantized.state().at("norm.running_mean"), before));
  quantized.freeze_batch_norm(false);
  quantized(images(4));
  CHECK_FALSE(equal(quantized.state().at("norm.running_mean"), before));
}

TEST_CASE("a quantization-aware step is one cached launch, with no transfer") {
  const Tensor x = images(4);
  for (const Scheme& scheme :
       {Scheme::per_channel_symmetric(), Scheme::per_channel_affine(4), Scheme::ternary(), Scheme::per_group(1, 8)}) {
    for (const bool learned : {false, true}) {
      INFO(scheme.name(), learned ? ", learned" : "");
      const auto quantized = calibrated(small_cnn(), x, {{scheme}});
      if (learned) quantized->learn_steps();
      quantized->train();
      Adam optimizer(quantized->parameters());
      for (int step = 0; step < 3; ++step) train_one_step(*quantized, optimizer, x);
      reset_launch_stats();
      train_one_step(*quantized, optimizer, x);
      const LaunchStats stats = launch_stats();
      CHECK(stats.by_site.at("op") + stats.by_site.at("deferred graph") + stats.by_site.at("graph backward") == 1);
      CHECK(stats.plans_built == 0);
      CHECK(stats.uploads + stats.downloads == 0);
      for (const Tensor& parameter : quantized->parameters()) CHECK(parameter.grad().has_value());
    }
  }
}

TEST_CASE("learned steps start from the calibrated model, move, and stop when frozen") {
  const Tensor x = images(8);
  const auto quantized = calibrated(small_cnn(), x, {{Scheme::per_channel_symmetric(3), Scheme::per_tensor_affine(4)}});
  const Tensor before = (*quantized)(x);
  const QuantizedLayerInfo first = quantized->layers()[2];
  quantized->learn_steps();
  CHECK(equal((*quantized)(x), before));
  quantized->train();
  Adam optimizer(quantized->parameters());
  train_one_step(*quantized, optimizer, x);
  const QuantizedLayerInfo moved = quantized->layers()[2];
  CHECK(moved.activations != first.activations);
  CHECK(moved.weights != first.weights);
  quantized->freeze_ranges();
  train_one_step(*quantized, optimizer, x);
  CHECK(quantized->layers()[2].activations == moved.activations);
  CHECK(quantized->layers()[2].weights == moved.weights);
  CHECK_FAILS_WITH(QuantizedModel(small_cnn()).learn_steps(), "never saw data");
}

TEST_CASE("distillation brings a low-bit model nearer its float one, without labels") {
  for (const auto match : {DistillationOptions::Match::logits, DistillationOptions::Match::values}) {
    const auto teacher = small_cnn();
    const Tensor x = images(64);
    const Tensor taught = (*teacher)(x);
    const auto student = calibrated(teacher, x, {{Scheme::binary()}});
    student->freeze_batch_norm();
    student->learn_steps();
    const Loss loss = distillation_loss(teacher, {match});
    const Batch batch{{x}, {}};
    const float before = loss((*student)(x), batch).item();
    CHECK(std::abs(loss(taught, batch).item()) < 1e-5);
    Adam optimizer(student->parameters(), 1e-3F);
    fit(*student, Dataset(x, {}, 16), loss, optimizer, {12});
    CHECK(loss((*student)(x), batch).item() < before / 2);
    CHECK(equal((*teacher)(x), taught));
  }
}

TEST_CASE("distillation mixes with a task loss") {
  const auto teacher = linear_layer(on_device({1}, {1, 1}));
  const Loss loss = distillation_loss(teacher, {DistillationOptions::Match::values, 1, Loss::mse(), 0.25F});
  CHECK(loss(on_device({4}, {1, 1}), {{on_device({2}, {1, 1})}, on_device({8}, {1, 1})}).item() ==
        0.75F * 16 + 0.25F * 4);
  CHECK_FAILS_WITH(distillation_loss(teacher, {DistillationOptions::Match::logits, 0}), "temperature");
}

TEST_CASE("a resumed quantization-aware run ends with the same bits") {
  const TemporaryFolder folder;
  manual_seed(4);
  const Tensor x = images(12);
  const Dataset data(x, noise({12, 5}), 4);
  const auto run = [&](const FitOptions& options) {
    const auto quantized = calibrated(small_cnn(), narrow(x, 0, 0, 2), {{Scheme::ternary()}, {{"fc1", {}}}});
    quantized->learn_steps(true, false);
    Adam optimizer(quantized->parameters());
    fit(*quantized, data, Loss::mse(), optimizer, options);
    return (*quantized)(x);
  };
  FitOptions first_half{1};
  first_half.checkpoint_path = folder / "checkpoint";
  run(first_half);
  FitOptions second_half{2};
  second_half.resume_from = first_half.checkpoint_path;
  CHECK(equal(run(second_half), run({2})));
}

TEST_CASE("recomputation gives the same gradients, and feeds a range once") {
  const Tensor x = noise({6, 4});
  const NamedTensors weights = {{"a", noise({5, 4})}, {"b", noise({3, 5})}};
  const auto after_two_steps = [&](bool recomputes) {
    const auto model = formula(weights, [=](const Tensor& input, const Tensors& p) {
      const auto block = [&](const Tensor& in) { return linear(relu(linear(in, p[0])), p[1]); };
      return recomputes ? checkpoint(block, input) : block(input);
    });
    QuantizedModel quantized(model, {{}, {}, Range::min_max, Range::moving_average});
    Adam optimizer(quantized.parameters());
    train_one_step(quantized, optimizer, x);
    train_one_step(quantized, optimizer, x * 50);
    return std::pair(quantized.parameters()[0].grad()->to_vector(), *quantized.layers()[1].activations);
  };
  CHECK(after_two_steps(true) == after_two_steps(false));
}

TEST_CASE("calibrating again resets the learned steps, which stay the optimizer's") {
  const Tensor ids = index_tensor({3, 10, 1}, {3}, test_device());
  const auto quantized = calibrated(std::make_shared<TiedModel>(), ids, {{Scheme::per_channel_symmetric(4)}});
  const Tensor before = (*quantized)(ids);
  quantized->learn_steps();
  Tensor step = quantized->get_parameter("table/weight_step");
  for (int round = 0; round < 2; ++round) {
    step.assign(step + 0.02F);
    CHECK(quantized->layers()[0].weights == quantized->layers()[1].weights);
    CHECK_FALSE(equal((*quantized)(ids), before));
    quantized->calibrate(one_batch(ids));
    CHECK(equal((*quantized)(ids), before));
  }
}

TEST_CASE("a model calibrated on one device trains on another") {
  const Tensor x = images(6);
  const auto quantized = calibrated(small_cnn(), x, recipe_for({Scheme::per_channel_symmetric(4)}, Repairs::all()));
  quantized->learn_steps(true, false);
  const Floats before = (*quantized)(x).to_vector();
  const Device other = test_device() == mock_device() ? Device::cpu() : mock_device();
  quantized->to(other);
  CHECK((*quantized)(x.to(other)).to_vector() == before);
  quantized->train();
  Adam optimizer(quantized->parameters());
  train_one_step(*quantized, optimizer, x.to(other));
  quantized->convert();
  CHECK((*quantized)(x.to(other)).device() == other);
}

TEST_CASE("recurrent, attention and stacked projections are all quantized") {
  manual_seed(5);
  const auto model = std::make_shared<nn::TemporalFusionTransformer>(nn::TftConfig{2, 3, 2, 8, 2});
  model->to(test_device());
  model->eval();
  const Tensors inputs = {noise({4, 2}), noise({4, 6, 3}), noise({4, 2, 2})};
  QuantizedModel quantized(model);
  {
    Tape tape;
    tape.backward(sum(quantized(inputs)));
  }
  for (const Tensor& parameter : quantized.parameters()) CHECK(parameter.grad().has_value());
  quantized.calibrate(Dataset({Batch{inputs, {}}}));
  quantized.convert();
  CHECK(decibels((*model)(inputs), quantized(inputs)) > 25);
  CHECK(quantized.summary().find("weight_hh") != std::string::npos);
}

}  // namespace
}  // namespace torshq::testing
