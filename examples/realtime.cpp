// An integer model in an audio callback. The first half trains a small denoiser and saves it. The second is what a
// plug-in ships: it loads the model from bytes in memory, and runs it on the host's buffers with no allocation, lock or
// system call.
//
//     c++ -std=c++17 -O2 -pthread examples/realtime.cpp -o realtime && ./realtime
#define TORSHQ_IMPLEMENTATION
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>

#include "../torshq.hpp"

using namespace torshq;

namespace {

constexpr std::int64_t kBlock = 64;  // samples in one callback

std::shared_ptr<Module> denoiser() {
  auto model = std::make_shared<nn::Sequential>();
  model->append<nn::Linear>(kBlock, 128);
  model->append<nn::ReLU>();
  model->append<nn::Linear>(128, kBlock);
  return model;
}

// Blocks of low tones, with and without hiss.
Batch tones(std::int64_t blocks) {
  const Tensor clean = sin((rand({blocks, 1}) * 0.3 + 0.05) * arange(kBlock) + rand({blocks, 1}) * 6.2832);
  return {{clean + randn({blocks, kBlock}) * 0.3}, clean};
}

// A real program would embed these bytes, or take them from its own resources.
std::vector<char> trained_model_bytes() {
  const Dataset data(400, [](std::size_t) { return tones(64); });
  const std::shared_ptr<Module> model = denoiser();
  Adam optimizer(model->parameters(), 0.01F);
  FitOptions options;
  options.schedule = Schedule::one_cycle();
  fit(*model, data, Loss::mse(), optimizer, options);

  QuantizedModel quantized(model);
  quantized.calibrate(data.take(16));
  quantized.convert();
  const std::string path = "denoiser.safetensors";
  quantized.save(path);
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class Plugin {
 public:
  // May allocate and throw, so it runs before the audio starts.
  explicit Plugin(const std::vector<char>& bytes) {
    QuantizedModel model([] {
      const ShapesOnlyScope no_float_weights;
      return denoiser();
    }());
    model.load(bytes.data(), bytes.size());
    runner_.emplace(model, Tensors{zeros({1, kBlock})});  // keeps the weights that it needs
  }

  void process(const float* in, float* out) noexcept {
    const void* inputs[] = {in};
    void* outputs[] = {out};
    if (!runner_->run(inputs, outputs)) std::fill_n(out, kBlock, 0.0F);
  }

 private:
  std::optional<Runner> runner_;
};

}  // namespace

int main() try {
  manual_seed(1);
  const std::vector<char> bytes = trained_model_bytes();
  Plugin plugin(bytes);

  constexpr std::int64_t kBlocks = 2000;
  const Batch audio = tones(kBlocks);
  const std::vector<float> noisy = audio.inputs[0].to_vector();
  std::vector<float> cleaned(noisy.size());
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t at = 0; at < noisy.size(); at += kBlock) plugin.process(&noisy[at], &cleaned[at]);
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;

  std::printf("denoiser.safetensors: %zu bytes, %.1f microseconds a block\n", bytes.size(), taken.count() / kBlocks);
  std::printf("signal to noise: %.1f dB in, %.1f dB out\n", snr_db(audio.target, audio.inputs[0]),
              snr_db(audio.target, tensor(cleaned, {kBlocks, kBlock})));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "realtime: %s\n", error.what());
  return 1;
}
