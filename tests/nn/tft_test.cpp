#include "nn/tft.hpp"

#include "nn/helpers.hpp"
#include "nn/tft_blocks.hpp"
#include "ops/shape/indexing.hpp"

namespace torshq {
namespace {

Tensors inputs_for(const nn::TftConfig& config, std::int64_t batch = 2) {
  return {noise({batch, config.static_features}), noise({batch, 7, config.past_features}),
          noise({batch, 5, config.future_features})};
}

TEST_CASE("the TFT's weights add up to one, and no step attends to a later one") {
  nn::TftConfig config{2, 4, 3, 8, 2};
  config.return_weights = true;
  const auto model = on_device<nn::TemporalFusionTransformer>(config);
  model->eval();
  const Tensors inputs = inputs_for(config);
  const nn::TftExplanation all = model->explain(inputs);
  CHECK(all.forecast.shape() == Shape{2, 5, 3});
  CHECK(all.past_weights.shape() == Shape{2, 7, 4});
  CHECK(all.attention.shape() == Shape{2, 5, 12});
  const Tensors outputs = model->call(inputs);
  std::size_t position = 1;
  for (const Tensor& weights : {all.static_weights, all.past_weights, all.future_weights, all.attention}) {
    check_near(sum(weights, -1), ones_like(sum(weights, -1)));
    CHECK(equal(weights, outputs.at(position++)));
  }
  CHECK(amax(triu(all.attention, 8)).item() == 0);
  CHECK(select(select(select(all.attention, 0, 0), 0, 0), 0, 7).item() > 0);
}

TEST_CASE("a forecast depends on its own sample's static, past and earlier future inputs alone") {
  const nn::TftConfig config{2, 4, 3, 8, 2};
  const auto model = on_device<nn::TemporalFusionTransformer>(config);
  model->eval();
  const Tensors inputs = inputs_for(config);
  const Tensor before = (*model)(inputs);
  for (std::size_t which = 0; which < 3; ++which) {
    Tensors changed = inputs;
    changed[which] = slice_update(inputs[which], inputs_for(config, 1)[which], 0, 1);
    const Tensor after = (*model)(changed);
    check_near(select(after, 0, 0), select(before, 0, 0));
    CHECK_FALSE(allclose(select(after, 0, 1), select(before, 0, 1)));
  }
  const Tensor after = (*model)({inputs[0], inputs[1], slice_update(inputs[2], noise({2, 2, 3}), 1, 3)});
  check_near(slice(after, 1, 0, 3), slice(before, 1, 0, 3));
}

TEST_CASE("the batched per-variable network is each variable's own gated residual network") {
  const auto batched = on_device<detail::GatedResidual>(detail::TftBlockSizes{4, 4, 4, 0, 3});
  for (Tensor& weight : batched->parameters()) weight.assign(noise(weight.shape()));
  const Tensor x = noise({3, 5, 4});
  const auto own = [&](const std::string& name) { return select(batched->get_parameter(name), 0, 2); };
  const auto dense = [&](const std::string& name, const Tensor& input) {
    return matmul(input, own(name + ".weight")) + own(name + ".bias");
  };
  const Tensor last = select(x, 0, 2);
  const Tensor gates = dense("out.gate", dense("fc2", elu(dense("fc1", last))));
  const Tensor gated = narrow(gates, 1, 0, 4) * sigmoid(narrow(gates, 1, 4, 4));
  check_near(select((*batched)(x), 0, 2), layer_norm(last + gated, {4}) * own("out.norm.weight") + own("out.norm.bias"),
             1e-4);
}

TEST_CASE("more variables do not mean more ops") {
  const auto ops_with = [](std::int64_t variables) {
    const nn::TftConfig config{2, variables, 3, 8, 2};
    const auto model = on_device<nn::TemporalFusionTransformer>(config);
    const Tensors inputs = inputs_for(config);
    const ModeScope deferred(Mode::deferred);
    CHECK((*model)(inputs).to_vector().size() == 30);
    return launch_stats().last_nodes;
  };
  CHECK(ops_with(3) == ops_with(210));
}

TEST_CASE("backward reaches every parameter of a TFT with categorical features") {
  nn::TftConfig config{2, 3, 2, 8, 2};
  config.static_classes = {3, 4};
  config.future_classes = {7};
  const auto model = on_device<nn::TemporalFusionTransformer>(config);
  Tensors inputs = inputs_for(config);
  inputs[0] = values({0, 3, 2, 1}, {2, 2});
  inputs[2] = slice_update(inputs[2], randint(0, 7, {2, 5, 1}, test_device()).to(DType::f32), 2, 0);
  Tape tape;
  tape.backward(quantile_loss((*model)(inputs), noise({2, 5}), config.quantiles));
  for (const auto& entry : model->named_parameters())
    CHECK_MESSAGE(norm(entry.second.grad().value()).item() > 0, entry.first);
  inputs[0] = values({3, 3, 2, 1}, {2, 2});
  check_error([&] { (*model)(inputs); }, {"embedding", "3"});
}

TEST_CASE("a TFT with past inputs alone learns the quantiles of a noisy series") {
  manual_seed(2);
  const nn::TftConfig config{0, 2, 0, 8, 2};
  const auto model = on_device<nn::TemporalFusionTransformer>(config);
  const Tensors inputs = inputs_for(config, 512);
  const Tensor target = narrow(select(inputs[1], 2, 0), 1, 6, 1) + noise({512, 5}) * 0.3;
  Adam optimizer(model->parameters(), 0.02F);
  const FitResult result =
      fit(*model, Dataset(inputs, target, 32), Loss::quantile(config.quantiles), optimizer, {8, 0, Schedule::cosine()});
  CHECK(result.epochs.back().loss < 0.13);  // 0.075 at best, and 0.26 without the inputs
  model->eval();
  check_near(mean((unsqueeze(target, -1) < (*model)(inputs)).to(DType::f32), {0, 1}), {0.1, 0.5, 0.9}, 0.07);
}

TEST_CASE("the TFT names the sizes that it refuses") {
  check_error([] { nn::TemporalFusionTransformer({1, 0}); }, {"past_features", "0"});
  check_error([] { nn::TemporalFusionTransformer({1, 2, 3, 10, 4}); }, {"10", "4 heads"});
  check_error([] { nn::TemporalFusionTransformer({1, 2, 3, 8, 4, {0.5F, 1}}); }, {"quantile 1"});
  check_error(
      [] {
        nn::TemporalFusionTransformer({1, 2, 3, 8, 4, {0.5F}, 0, {2, 2}});
      },
      {"1 static features", "2 are categorical"});
  nn::TemporalFusionTransformer model({1, 2, 3, 8, 4});
  check_error([&] { model(ones({4, 1})); }, {"given 1"});
  check_error(
      [&] {
        model({ones({4, 1}), ones({4, 6, 2}), ones({3, 5, 3})});
      },
      {"future [batch, horizon, 3]", "[3, 5, 3]"});
}

}  // namespace
}  // namespace torshq
