#include "nn/tft.hpp"

#include <doctest/doctest.h>

#include <algorithm>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "ops/losses/losses.hpp"
#include "quant/quantized_model.hpp"
#include "runtime/runner.hpp"
#include "support/graph_checks.hpp"
#include "train/fit.hpp"

namespace torshq {
namespace {

using testing::test_device;

Dataset small_windows() { return {{randn({24, 2}), randn({24, 9, 5}), randn({24, 4, 3})}, randn({24, 4}), 8}; }

std::shared_ptr<Module> small_tft(Device device) {
  auto model = std::make_shared<nn::TemporalFusionTransformer>(nn::TftConfig{2, 5, 3, 16, 2});
  model->to(device);
  return model;
}

TEST_CASE("an uncalibrated TFT trains: its forecast is on the inputs' device, and backward reaches every parameter") {
  const Device device = test_device();
  const auto model = std::make_shared<nn::TemporalFusionTransformer>();
  QuantizedModel quantized(model);
  quantized.to(device);
  Tape tape;
  const Tensor forecast = quantized({randn({4, 5}, device), randn({4, 50, 210}, device), randn({4, 10, 10}, device)});
  CHECK(forecast.shape() == Shape{4, 10, 3});
  CHECK(forecast.device() == device);
  tape.backward(quantile_loss(forecast, randn({4, 10}, device), model->config().quantiles));
  CHECK(tape.backward_path() == "graph");
  CHECK(quantized.parameters().size() == model->parameters().size());
  for (const auto& entry : quantized.named_parameters()) {
    INFO(entry.first);
    REQUIRE(entry.second.grad().has_value());
    CHECK(norm(*entry.second.grad()).item() > 0);
  }
}

TEST_CASE("the TFT's stacked and recurrent weights are layers") {
  const std::vector<std::string> names = layer_names(*small_tft(Device::cpu()), small_windows()[0].inputs);
  for (const char* name : {"past_selection.variables.fc1", "encoder:weight_ih_l0", "decoder:weight_hh_l0", "head"}) {
    CHECK_MESSAGE(std::count(names.begin(), names.end(), name) == 1, name);
  }
}

TEST_CASE("a TFT calibrated on one device fine-tunes on another, and its integer form stays near the float one") {
  manual_seed(4);
  const Dataset data = small_windows();
  for (const bool calibrates_on_cpu : {true, false}) {
    const auto model = small_tft(calibrates_on_cpu ? Device::cpu() : test_device());
    QuantizedModel quantized(model);
    quantized.calibrate(data);
    quantized.to(calibrates_on_cpu ? test_device() : Device::cpu());
    Adam optimizer(quantized.parameters(), 1e-5F);
    fit(quantized, data, Loss::quantile({0.1F, 0.5F, 0.9F}), optimizer);
    quantized.convert();
    model->eval();
    const Tensor expected = (*model)(data[0].to(model->device()).inputs).to(Device::cpu());
    const Tensor actual = quantized(data[0].to(quantized.device()).inputs).to(Device::cpu());
    CHECK(norm(actual - expected).item() < 0.03 * norm(expected).item());
    CHECK_FALSE(equal(actual, expected));
  }
}

TEST_CASE("a runner gives an integer TFT's bits") {
  const Dataset data = small_windows();
  QuantizedModel quantized(small_tft(Device::cpu()));
  quantized.calibrate(data);
  Runner runner(quantized, data[0].inputs);
  const Tensors inputs = data[1].inputs;
  const testing::Floats fixed = inputs[0].to_vector(), past = inputs[1].to_vector(), future = inputs[2].to_vector();
  testing::Floats forecast(8 * 4 * 3);
  const void* sources[] = {fixed.data(), past.data(), future.data()};
  void* targets[] = {forecast.data()};
  CHECK(runner.run(sources, targets));
  quantized.convert();
  CHECK(quantized(inputs).to_vector() == forecast);
}

TEST_CASE("estimating a quantization-aware step's memory moves no range") {
  const Dataset data = small_windows();
  QuantizedModel quantized(small_tft(test_device()));
  Adam optimizer(quantized.parameters());
  const Loss loss = Loss::quantile({0.1F, 0.5F, 0.9F});
  const Batch wide = {{data[0].inputs[0] * 9, data[0].inputs[1] * 9, data[0].inputs[2] * 9}, data[0].target};
  CHECK_ERROR_SAYS(estimate_step_memory(quantized, wide, loss, optimizer), "call calibrate() first");
  CHECK_FALSE(quantized.is_calibrated());

  fit(quantized, data, loss, optimizer);
  const TensorMap before = quantized.state();
  CHECK(estimate_step_memory(quantized, wide, loss, optimizer).bytes_temporaries > 0);
  const TensorMap after = quantized.state();
  CHECK(after.size() == before.size());
  for (const auto& entry : before)
    CHECK_MESSAGE(after.at(entry.first).to_vector() == entry.second.to_vector(), entry.first);
}

}  // namespace
}  // namespace torshq
