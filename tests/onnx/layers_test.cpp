// Which of an imported model's constants are layers.
#include <cmath>

#include "graph/saved.hpp"
#include "onnx/builder.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "quant/quantized_model.hpp"
#include "search/metric.hpp"
#include "train/checkpoint.hpp"
#include "train/optimizers.hpp"

namespace torshq::detail::onnx::importing {
namespace {

Dataset batches_of(const std::vector<Tensors>& inputs) {
  std::vector<Batch> batches;
  for (const Tensors& each : inputs) batches.push_back(Batch{each, {}}.to(testing::test_device()));
  return batches;
}

// Calibrates, and checks that both files give what was evaluated. Gives the last output's SNR on the last batch.
double quantized_snr(const Builder& graph, const Dataset& data, const Recipe& recipe = {}) {
  const auto model = graph.load();
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(data);
  const Tensors inputs = data[data.size() - 1].inputs;
  const Tensor evaluated = quantized.call(inputs).back();
  quantized.convert();
  CHECK(equal(quantized.call(inputs).back(), evaluated));
  const testing::TemporaryFolder folder;
  quantized.save(folder / "model.safetensors");
  save_onnx(folder / "model.onnx", quantized, {});
  const Tensors on_host = Batch{inputs, {}}.to(Device::cpu()).inputs;
  CHECK(equal(load_model(folder / "model.safetensors")->call(on_host).back(), evaluated.to(Device::cpu())));
  CHECK(snr_db(evaluated.to(Device::cpu()), load_onnx(folder / "model.onnx")->call(on_host).back()) > 50);
  return snr_db(model->call(inputs).back(), evaluated);
}

TEST_CASE("each node that uses a shared weight has its own input range") {
  manual_seed(1);
  Builder g;
  const std::string weight = g.stored("W", randn({8, 4, 3, 3}));
  g.output(g.op("Conv", {g.input("a", {-1, 4, 8, 8}), weight}))
      .output(g.op("Conv", {g.input("b", {-1, 4, 4, 4}), weight}));
  const Dataset data = batches_of({{randn({8, 4, 8, 8}) + 3, (randn({8, 4, 4, 4}) + 3) * 0.01F}});
  for (const bool dynamic : {false, true}) {
    Recipe recipe;
    recipe.others.dynamic = dynamic;
    const double plain = quantized_snr(g, data, recipe);
    recipe.repairs = {true, true};
    CHECK(plain > 33);
    CHECK(quantized_snr(g, data, recipe) > plain - 1);
  }
}

Builder with_branches() {
  Builder g;
  const std::string h = g.op("MatMul", {g.input("x", {-1, 16}), g.stored("W", randn({16, 16}))});
  const auto branch = [&](const char* name) {
    return g.body(name, {}, [&] {
      return Names{g.op("MatMul", {h, g.op("Transpose", {g.stored("U", randn({32, 16}))})})};
    });
  };
  const AttributeProto yes = branch("then_branch"), no = branch("else_branch");
  g.output(g.op("If", {g.input("which", {}, Element::boolean)}, {yes, no}));
  return g;
}

TEST_CASE("weights in branches are layers, with dynamic ranges where no data takes the branch") {
  manual_seed(1);
  const Builder g = with_branches();
  const Tensor x = randn({16, 16}), yes = full({}, 1, DType::boolean), no = full({}, 0, DType::boolean);
  CHECK(quantized_snr(g, batches_of({{x, yes}, {x, no}})) > 30);

  const auto model = g.load();
  QuantizedModel quantized(model);
  const testing::Warnings warnings;
  quantized.calibrate(batches_of({{x, yes}}));
  CHECK(warnings.text.find("no data took the branch") != std::string::npos);
  REQUIRE(quantized.layers().size() == 3);
  CHECK((!quantized.layers()[1].precision.dynamic && quantized.layers()[2].precision.dynamic));
  CHECK(quantized.weight_bytes() < 32 * 16 * sizeof(float));
  const Tensor untaken = quantized.call({placed(x), no})[0];
  CHECK(snr_db(model->call({placed(x), no})[0], untaken) > 30);
  const testing::TemporaryFolder folder;
  quantized.save(folder / "model.safetensors");
  QuantizedModel loaded(model);
  loaded.load(folder / "model.safetensors");
  CHECK(equal(loaded.call({placed(x), no})[0], untaken));
  CHECK(equal(load_model(folder / "model.safetensors")->call({x, no})[0], untaken.to(Device::cpu())));
  loaded.calibrate(batches_of({{x, yes}, {x, no}}));
  CHECK(loaded.layers()[2].activations.has_value());
}

TEST_CASE("a state that was saved when branches had no parameters still loads") {
  const auto model = with_branches().load();
  REQUIRE(model->named_parameters().size() == 3);
  REQUIRE(model->named_parameters()[0].first == "W");
  const Tensor earlier = placed(randn({16, 16})), kept = snapshot(model->parameters()[1]);
  model->load_state({{"W", earlier}});
  CHECK((equal(model->parameters()[0], earlier) && equal(model->parameters()[1], kept)));
  CHECK_THROWS_AS(model->load_state({}), Error);
  Adam optimizer(model->parameters(), 0.1F);
  optimizer.load_state(Adam({model->parameters()[0]}, 0.1F).state());
  CHECK(optimizer.state().size() == 3);
}

TEST_CASE("a weight in a loop is a layer") {
  manual_seed(1);
  Builder g;
  const AttributeProto body = g.body("body", {"turn", "going", "state"}, [&] {
    const std::string product = g.op("MatMul", {"state", g.stored("U", randn({16, 16}) / 4)});
    return Names{"going", g.op("Tanh", {g.op("Einsum", {product, g.stored("V", randn({16, 16}) / 4)},
                                             {AttributeProto::of_string("equation", "bi,oi->bo")})})};
  });
  g.output(g.op("Loop", {g.number(3, DType::i64), "", g.input("x", {-1, 16})}, {body}));
  const double snr = quantized_snr(g, batches_of({{randn({16, 16})}}));
  CHECK((snr > 25 && snr < 50));
}

TEST_CASE("a transposed convolution is a layer in one or two dimensions, with groups of either kind") {
  manual_seed(1);
  for (const std::int64_t groups : {1, 2}) {
    for (const Shape& kernel : {Shape{4}, Shape{3, 2}}) {
      Builder g;
      const Shape shape = joined({2, 4}, kernel);
      g.output(g.op("ConvTranspose",
                    {g.input("x", {shape.begin(), shape.end()}), g.stored("W", randn(joined({4, 3}, kernel)))},
                    {wholes("strides", Integers(kernel.size(), 2)), whole("group", groups)}));
      Recipe repaired{{Scheme::per_group(8, 4), Scheme::per_tensor_affine(), true}};
      repaired.repairs = {true, true, true};
      for (const Recipe& recipe : {Recipe(), repaired}) {
        const double snr = quantized_snr(g, batches_of({{randn(shape)}}), recipe);
        CHECK((snr > 33 && snr < 60));
      }
    }
  }
}

TEST_CASE("a weight in an Einsum is a layer, however its axes lie") {
  struct Case {
    const char* equation;
    Shape x, weight;
    bool on_right;
  };
  manual_seed(1);
  for (const Case& each :
       {Case{"btc,chd->bthd", {3, 5, 16}, {16, 2, 4}, true}, Case{"...d,ndh->...nh", {3, 5, 16}, {2, 16, 4}, true},
        Case{"bthd,hcd->btc", {3, 5, 2, 8}, {2, 6, 8}, true}, Case{"bec,ecf->bef", {12, 2, 8}, {2, 8, 6}, true},
        Case{"oc,bct->bot", {3, 16, 5}, {6, 16}, false}}) {
    for (const char* name : {"query.weight", "onnx::Einsum_7"}) {
      CAPTURE(std::string(each.equation) + " " + name);
      Builder g;
      Names operands = {g.input("x", {each.x.begin(), each.x.end()}), g.stored(name, randn(each.weight))};
      if (!each.on_right) std::swap(operands[0], operands[1]);
      g.output(g.op("Einsum", operands, {AttributeProto::of_string("equation", each.equation)}));
      Recipe repaired{{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), true}};
      repaired.repairs = {true, true, true};
      for (const Recipe& recipe : {Recipe(), repaired}) {
        const double snr = quantized_snr(g, batches_of({{randn(each.x)}}), recipe);
        CHECK((snr > 33 && snr < 60));
      }
    }
  }
}

TEST_CASE("constants that were never learned stay float, and are named and counted") {
  constexpr double kTurn = 3.14159265358979 / 32;
  const Tensor steps = arange(64).to(DType::f32), angles = unsqueeze(slice(steps, 0, 0, 33), 1) * steps * kTurn;
  const Tensor window = 0.5 - 0.5 * torshq::cos(steps * kTurn);
  const Tensor fourier = concat({torshq::cos(angles), torshq::sin(angles)}, 0) * window;
  const Tensor interleaved = flatten(stack({torshq::cos(angles), torshq::sin(angles)}, 1), 0, 1);
  const Tensor centres = unsqueeze(torshq::exp(slice(steps, 0, 0, 16) * 0.2F) * 3, 1);
  const Tensor mel = clamp_min(1 - torshq::abs(steps - centres) / (centres * 0.2F + 1), 0);
  const Tensor frequencies = unsqueeze(torshq::exp(steps * -0.14F), 0);
  const std::pair<Tensor, const char*> cases[] = {{fourier, "Fourier"},
                                                  {fourier.to(DType::f16).to(DType::f32), "Fourier"},
                                                  {interleaved, "Fourier"},
                                                  {torshq::cos(centres * steps / 25) * window, "Fourier"},
                                                  {mel, "filters"},
                                                  {frequencies, "frequencies"},
                                                  {randn({66, 64}), nullptr},
                                                  {torshq::sin(reshape(arange(64 * 64) * 0.37, {64, 64})), nullptr},
                                                  {clamp_min(randn({16, 64}), 0), nullptr}};
  for (const auto& [basis, kind] : cases) {
    for (const bool convolves : {true, false}) {
      Builder g;
      const std::string x = g.input("x", {-1, 1, 64});
      g.output(convolves ? g.op("Conv", {x, g.stored("basis", unsqueeze(basis, 1))})
                         : g.op("MatMul", {x, g.stored("basis", transpose(basis, 0, 1))}));
      const auto model = g.load();
      const Tensor input = placed(randn({4, 1, 64}));
      const std::vector<FloatWeight> floats = float_weights(*model, {input});
      REQUIRE(floats.size() == (kind != nullptr ? 1 : 0));
      if (kind == nullptr) continue;
      CHECK(floats[0].reason.find(kind) != std::string::npos);
      QuantizedModel untouched(model, {{}, {{"*", Precision()}}}), asked(model, {{}, {{":basis", Precision()}}});
      for (QuantizedModel* quantized : {&untouched, &asked}) quantized->calibrate(batches_of({{input}}));
      CHECK(untouched.weight_bytes() == stored_bytes(basis));
      CHECK(equal(untouched(input), (*model)(input)));
      CHECK(asked.layers().size() == 1);
    }
  }
}

TEST_CASE("a constant that is no weight counts in the bytes") {
  Builder g;
  g.output(g.op("Add", {g.op("MatMul", {g.input("x", {40, 8}), g.stored("W", randn({8, 32}))}),
                        g.stored("table", randn({40, 32}))}));
  QuantizedModel quantized(g.load());
  quantized.calibrate(batches_of({{randn({40, 8})}}));
  CHECK(quantized.weight_bytes() == quantized.layers()[0].bytes + 40 * 32 * sizeof(float));
  CHECK(quantized.summary().find("a constant of the Add node") != std::string::npos);
  CHECK(quantized.batch_norm_frozen());
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
