// Inputs of 9 to 16 bits.
#include <cmath>

#include "codegen/streaming_models.hpp"
#include "graph/saved.hpp"

namespace torshq::testing {
namespace {

Recipe with_inputs(const Scheme& inputs, bool dynamic = false) {
  return {{Scheme::per_channel_symmetric(), inputs, dynamic, false}};
}

TEST_CASE("a wide input's product is two exact sums, one for each byte of its codes") {
  manual_seed(1);
  const auto layer = std::make_shared<nn::Linear>(70, 9);
  layer->to(test_device());
  const Tensor x = (randn({5, 70}) + 0.3).to(test_device());
  for (const Scheme& scheme :
       {Scheme::per_tensor_affine(16), Scheme::per_tensor_affine(9), Scheme::per_tensor_symmetric(16)}) {
    CAPTURE(scheme.name());
    const auto quantized = export_models::calibrated(layer, with_inputs(scheme), x);
    const QuantizedLayerInfo info = quantized->layers()[0];
    const QParams &input = info.activations.value(), &weights = info.weights.value();
    CHECK((input.qmin == scheme.qmin() && input.qmax == scheme.qmax()));
    const int shift = input.qmin < 0 ? 32768 : 0, zero = input.zero_point[0] + shift;
    const std::vector<float> values = (x * 1.5).to_vector(), bias = layer->get_parameter("bias").to_vector();
    const std::vector<int> codes = quantize(layer->get_parameter("weight"), weights).to_vector<int>();
    std::vector<float> expected;
    for (std::size_t row = 0; row < 5; ++row) {
      for (std::size_t channel = 0; channel < 9; ++channel) {
        int lower = 0, upper = 0;
        for (std::size_t k = 0; k < 70; ++k) {
          const int steps = static_cast<int>(std::nearbyint(values[row * 70 + k] / input.scale[0]));
          const int code = std::clamp(steps + zero, input.qmin + shift, input.qmax + shift);
          lower += (code % 256 - zero % 256) * codes[channel * 70 + k];
          upper += (code / 256 - zero / 256) * codes[channel * 70 + k];
        }
        const float scale = input.scale[0] * weights.scale[channel];
        const volatile float low = static_cast<float>(lower) * scale, high = static_cast<float>(upper) * (256 * scale);
        expected.push_back((low + bias[channel]) + high);
      }
    }
    CHECK((*quantized)(x * 1.5).to_vector() == expected);
  }
}

TEST_CASE("wide inputs serve every kind of layer, in files, in ONNX and in training") {
  const TemporaryFolder folder;
  Recipe repaired = with_inputs(Scheme::per_tensor_affine(16));
  repaired.repairs = {true, true, true};
  repaired.activation_range = Range::mse;
  for (const export_models::Subject& subject : export_models::subjects()) {
    subject.model->eval();
    subject.model->to(test_device());
    const Tensor x = subject.other.to(test_device());
    const Tensor unrounded = (*export_models::calibrated(subject.model, with_inputs(Scheme::float32()), x))(x);
    for (const Recipe& recipe :
         {with_inputs(Scheme::per_tensor_affine(16)), with_inputs(Scheme::per_tensor_symmetric(16), true), repaired}) {
      INFO(subject.name, ' ', recipe.json());
      const auto quantized = export_models::calibrated(subject.model, recipe, x);
      const Tensor y = (*quantized)(x);
      CHECK(snr_db(unrounded, y) > (recipe.repairs.any() ? 30 : 60));  // a static range may clip a little
      const SaveModelOptions options{{}, {}, {{"input", {}}}};
      CHECK(same_outputs(*quantized, *reloaded(*quantized, {x}, options), {x}));
      save_onnx(folder / "wide.onnx", *quantized, {x});
      CHECK(snr_db(y.to(Device::cpu()), (*load_onnx(folder / "wide.onnx"))(subject.other)) > 70);
    }
  }

  const auto layer = std::make_shared<nn::Linear>(12, 4);
  const Tensor x = randn({16, 12});
  Recipe elsewhere = with_inputs(Scheme::per_tensor_affine(16));
  elsewhere.target = Target::onnxruntime;
  CHECK(export_models::calibrated(layer, elsewhere, x)->layers()[0].precision.activations.is_float());
  const auto trained = export_models::calibrated(layer, with_inputs(Scheme::per_tensor_affine(16)), x);
  const Tensor before = (*trained)(x), target = before + 0.5;
  trained->learn_steps();
  trained->train();
  CHECK(snr_db(before, (*trained)(x)) > 80);
  Adam optimizer(trained->parameters(), 0.02F);
  for (int step = 0; step < 30; ++step) {
    Tape tape;
    optimizer.zero_grad();
    tape.backward(mse_loss((*trained)(x), target));
    optimizer.step();
  }
  trained->eval();
  CHECK(mean_squared_error(target, (*trained)(x)) < 0.05);
  trained->save(folder / "trained.safetensors");
  QuantizedModel again(layer);
  again.load(folder / "trained.safetensors");
  CHECK(same_bits((*trained)(x), again(x)));
}

TEST_CASE("the search takes wide inputs where 8 bits break its budget") {
  manual_seed(4);
  const auto layer = std::make_shared<nn::Linear>(32, 32, false);
  const Tensor loudness = concat({ones({1, 1}), full({31, 1}, 0.002)}, 0);
  std::vector<Batch> batches;
  for (int batch = 0; batch < 12; ++batch) batches.push_back({{randn({32, 32}) * loudness}, {}});
  QuantizeOptions options;
  options.candidates = {{}, with_inputs(Scheme::per_tensor_affine(16)).others, {Scheme::per_tensor_affine(16)}};
  options.recipe = {};
  options.calibration = batches;
  const QuantizeResult result =
      quantize_model(layer, batches, Metric::cosine_similarity(), Budget().max_drop(0.01), options);
  CHECK(result.model->layers()[0].precision == options.candidates[1]);
  CHECK(result.report.sensitivity.layers[0].trials[2].failure.find("only inputs") != std::string::npos);
}

// The biases are 0, or the output would be mostly a constant that any format keeps.
TEST_CASE("16-bit inputs keep a signal at -40 dB, where 8 bits lose it") {
  manual_seed(1);
  const Tensor loud = rand({200}) * 2 - 1, quiet = (rand({200}) * 2 - 1) * 0.01;
  const auto stack = std::make_shared<streaming_models::Convolutions>(1);
  const auto lstm = std::make_shared<streaming_models::Lstm>();
  for (const std::shared_ptr<Module>& model : {std::shared_ptr<Module>(lstm), std::shared_ptr<Module>(stack)}) {
    for (Tensor& parameter : model->parameters()) {
      if (parameter.rank() == 1) parameter.assign(zeros_like(parameter));
    }
    const auto inputs = [&](const Tensor& signal) {
      return model == lstm ? lstm->inputs(signal) : stack->inputs(signal);
    };
    const auto decibels = [&](int bits) {
      QuantizedModel quantized(model, with_inputs(Scheme::per_tensor_affine(bits)));
      quantized.calibrate(std::vector<Batch>{{inputs(loud), {}}});
      return snr_db((*model)(inputs(quiet)), quantized(inputs(quiet)));
    };
    CHECK(decibels(8) < 10);
    CHECK(decibels(16) > 40);
  }
}

}  // namespace
}  // namespace torshq::testing
