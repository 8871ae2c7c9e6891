// Times torshq on a GPU for beside_pytorch.py. Each line read is a workload's name and a number of calls; each line
// written is the milliseconds that one of those calls took, from the host's clock, with the GPU's work finished, and
// the most bytes that tensors held meanwhile. With 0 calls, it also prints a profile of one to standard error.
// Its argument is the folder of the ONNX models.
#include <chrono>
#include <functional>
#include <iostream>
#include <memory>
#include <string>

#include "../networks.hpp"

namespace {

using namespace networks;
using Work = std::function<void()>;

std::shared_ptr<Module> on_gpu(const std::shared_ptr<Module>& model, bool quantized) {
  model->to(Device::cuda());
  if (!quantized) return model;
  Recipe recipe;
  recipe.activation_range = Range::moving_average;
  return std::make_shared<QuantizedModel>(model, recipe);
}

// Forward, cross-entropy, backward and Adam, on batches that lie at different addresses.
template <class Network>
Work training_step(const Shape& inputs, bool quantized) {
  const std::shared_ptr<Module> model = on_gpu(std::make_shared<Network>(), quantized);
  std::vector<Batch> batches(4);
  for (Batch& batch : batches) batch = {{randn(inputs, Device::cuda())}, randint(0, 10, {inputs[0]}, Device::cuda())};
  const auto optimizer = std::make_shared<Adam>(model->parameters(), 1e-3F);
  return [=, step = std::size_t{0}, loss = Tensor()]() mutable {
    const Batch& batch = batches[step++ % batches.size()];
    const ModeScope deferred(Mode::deferred);
    loss = train_on(batch, *model, *optimizer);
  };
}

constexpr std::int64_t kSide = 8192;

QParams codes_of(std::size_t scales) {
  QParams qparams{std::vector<float>(scales, 0.02F), std::vector<std::int32_t>(scales, 128)};
  if (scales > 1) qparams.block = {1, 0};
  return qparams;
}

Work fake_quantization(std::size_t scales) {
  return [fake = FakeQuantize(codes_of(scales)), x = randn({kSide, kSide}, Device::cuda())] { fake(x); };
}

// The result is written out before backward starts, and both gradients after it.
Work learned_scale() {
  const LearnedFakeQuantize fake(codes_of(1), Device::cuda());
  const Tensor x = parameter(randn({kSide, kSide}, Device::cuda())), upstream = randn({kSide, kSide}, Device::cuda());
  return [=] {
    const ModeScope deferred(Mode::deferred);
    Tape tape;
    const Tensor y = fake(x);
    drain();
    const Tensors gradients = tape.gradients(sum(y * upstream), {x, fake.step()});
    drain();
  };
}

// From floats to floats, so it includes quantizing the input and scaling the sums.
Work integer_layer() {
  const Tensor x = randn({4096, 4096}, Device::cuda());
  const auto layer = std::make_shared<nn::Sequential>();
  layer->append<nn::Linear>(4096, 4096);
  layer->to(Device::cuda());
  const auto model = std::make_shared<QuantizedModel>(layer);
  model->calibrate(Dataset({Batch{{x}, {}}}));
  model->convert();
  return [=] { (*model)(x); };
}

// A name such as "w4a8_g128_16" is 4-bit weights, dynamic 8-bit inputs, groups of 128 and 16 rows. The eight layers'
// codes do not fit in the card's cache.
Work low_bit_layers(const std::string& name) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  const auto layers = std::make_shared<nn::Sequential>();
  for (int layer = 0; layer < 8; ++layer) {
    layers->append<nn::Linear>(parameter(randn({kSide, kSide}, Device::cuda()) * 0.011F));
  }
  Recipe recipe;
  recipe.others.weights = has("g128") ? Scheme::per_group(4, 128) : Scheme::per_channel_symmetric(4);
  recipe.others.dynamic = true;
  if (!has("a8")) recipe.others = Precision::weight_only(recipe.others.weights);
  const Tensor x = randn({std::stoi(name.substr(name.rfind('_') + 1)), kSide}, Device::cuda());
  const auto model = std::make_shared<QuantizedModel>(layers, recipe);
  (*model)(x);
  model->convert();
  return [=] { (*model)(x); };
}

// A name such as "resnet50_64" ends in the batch. Before that, "attention" puts attention's products on integers too.
Work integer_model(const std::string& name, const std::shared_ptr<Module>& network, const Shape& inputs) {
  network->to(Device::cuda());
  const Tensor x = randn(inputs, Device::cuda());
  Recipe recipe;
  if (name.find("attention") != std::string::npos) recipe.attention["*"] = {};
  const auto model = std::make_shared<QuantizedModel>(network, recipe);
  model->calibrate(Dataset({Batch{{x}, {}}}));
  model->convert();
  return [=] { (*model)(x); };
}

std::shared_ptr<Module> gpt2_blocks() {
  nn::TransformerLayerOptions options{3072, 0, [](const Tensor& x) { return gelu(x, GeluForm::tanh); }};
  options.batch_first = options.norm_first = options.causal = true;
  const auto blocks = std::make_shared<nn::Sequential>();
  for (int block = 0; block < 12; ++block) blocks->append<nn::TransformerEncoderLayer>(768, 12, options);
  return blocks;
}

const Shape kGpt2Inputs = {8, 1024, 768};

// Forward, squared error, backward and Adam.
Work gpt2_step(bool quantized) {
  const std::shared_ptr<Module> model = on_gpu(gpt2_blocks(), quantized);
  const Tensor x = randn(kGpt2Inputs, Device::cuda()), target = randn(kGpt2Inputs, Device::cuda());
  const auto optimizer = std::make_shared<Adam>(model->parameters(), 1e-4F);
  return [=, loss = Tensor()]() mutable {
    const ModeScope deferred(Mode::deferred);
    {
      Tape tape;
      loss = mse_loss((*model)(x), target);
      tape.backward(loss);
    }
    optimizer->step();
    optimizer->zero_grad();
    drain();
  };
}

MatmulPrecision precision_of(const std::string& name) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (has("_bf16") || has("_step")) return MatmulPrecision::bf16;
  return has("_int8") ? MatmulPrecision::f32 : MatmulPrecision::tf32;
}

Work prepare(const std::string& name, const std::string& models) {
  const bool quantized = name.find("qat") != std::string::npos;
  const auto is = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  if (is("mlp")) return training_step<Mlp>({64, 784}, quantized);
  if (is("cnn")) return training_step<Cnn>({128, 1, 28, 28}, quantized);
  if (is("resnet18")) return training_step<ResNet18>({64, 3, 224, 224}, quantized);
  if (is("fake_quantize_tensor")) return fake_quantization(1);
  if (is("fake_quantize_channel")) return fake_quantization(kSide);
  if (is("learned_scale")) return learned_scale();
  if (is("int8_matmul")) return integer_layer();
  if (is("w4")) return low_bit_layers(name);
  if (is("gpt2_step")) return gpt2_step(quantized);
  if (is("gpt2_int8")) return integer_model(name, gpt2_blocks(), kGpt2Inputs);
  if (const std::size_t end = name.find("_int8"); end != std::string::npos) {
    const std::string batch = name.substr(name.rfind('_') + 1);
    return integer_model(name, load_onnx(models + '/' + name.substr(0, end) + '_' + batch + ".onnx"),
                         {std::stoi(batch), 3, 224, 224});
  }
  throw Error("there is no workload " + name);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string name, prepared;
  Work work;
  for (int calls = 0; std::cin >> name >> calls;) {
    if (std::exchange(prepared, name) != name) {
      work = nullptr;
      release_cached_memory(Device::cuda());
      set_matmul_precision(precision_of(name));
      work = prepare(name, argc > 1 ? argv[1] : ".");
    }
    if (calls == 0) {
      const Profiler profiler;
      work();
      std::cerr << profiler.str() << '\n';
    }
    synchronize(Device::cuda());
    reset_peak_memory(Device::cuda());
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    synchronize(Device::cuda());
    const std::chrono::duration<double, std::milli> spent = std::chrono::steady_clock::now() - start;
    std::cout << spent.count() / std::max(calls, 1) << ' ' << memory_stats(Device::cuda()).bytes_peak << std::endl;
  }
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
