// Times torshq on a GPU for beside_pytorch.py. Each line read is a workload's name and a number of calls; each line
// written is the milliseconds that one of those calls took, from the host's clock, with the GPU's work finished.
#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <string>

#include "../networks.hpp"

namespace {

using namespace networks;
using Work = std::function<void()>;

// Forward, cross-entropy, backward and Adam, on batches that lie at different addresses.
template <class Network>
Work training_step(const Shape& inputs, bool quantized) {
  std::shared_ptr<Module> model = std::make_shared<Network>();
  model->to(Device::cuda());
  if (quantized) {
    Recipe recipe;
    recipe.activation_range = Range::moving_average;
    model = std::make_shared<QuantizedModel>(model, recipe);
  }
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

Work prepare(const std::string& name) {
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
  throw Error("there is no workload " + name);
}

}  // namespace

int main() try {
  set_matmul_precision(MatmulPrecision::tf32);
  std::map<std::string, Work> prepared;
  std::string name;
  for (int calls = 0; std::cin >> name >> calls;) {
    Work& work = prepared[name];
    if (!work) work = prepare(name);
    synchronize(Device::cuda());
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    synchronize(Device::cuda());
    std::cout << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / calls
              << std::endl;
  }
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
