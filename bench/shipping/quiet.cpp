// What two audio models keep of a signal at -40 dB, once they are calibrated at full scale. Five seeds.
#include <algorithm>
#include <cstdio>
#include <tuple>

#include "../../tests/codegen/streaming_models.hpp"

using namespace torshq;
using streaming_models::Convolutions;
using streaming_models::Lstm;

namespace {

constexpr std::int64_t kSettling = 128, kSamples = 512;

// As a listener hears it: after the start, and without the constant that biases give.
Tensor audible(const Tensor& output) {
  const Tensor settled = narrow(flatten(output), 0, kSettling, kSamples - kSettling);
  return settled - mean(settled);
}

// The SNR of the whole output, and of its audible part.
std::pair<double, double> decibels(bool is_lstm, bool has_biases, const Recipe& recipe) {
  const Tensor loud = rand({kSamples}) * 2 - 1, quiet = (rand({kSamples}) * 2 - 1) * 0.01;
  const auto stack = std::make_shared<Convolutions>(1);
  const auto model = is_lstm ? std::shared_ptr<Module>(std::make_shared<Lstm>()) : stack;
  for (Tensor& parameter : model->parameters()) {
    if (!has_biases && parameter.rank() == 1) parameter.assign(zeros_like(parameter));
  }
  const auto inputs = [&](const Tensor& signal) { return is_lstm ? Lstm::inputs(signal) : stack->inputs(signal); };
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(std::vector<Batch>{{inputs(loud), {}}});
  const Tensor expected = (*model)(inputs(quiet)), found = quantized(inputs(quiet));
  return {snr_db(expected, found), snr_db(audible(expected), audible(found))};
}

void print_row(const char* name, bool has_biases, const Recipe& recipe) {
  std::printf("%-28s", name);
  for (const bool is_lstm : {true, false}) {
    std::vector<double> whole, heard;
    for (std::uint64_t seed = 1; seed <= 5; ++seed) {
      manual_seed(seed);
      std::tie(whole.emplace_back(), heard.emplace_back()) = decibels(is_lstm, has_biases, recipe);
    }
    for (const std::vector<double>* values : {&whole, &heard}) {
      const auto [least, most] = std::minmax_element(values->begin(), values->end());
      std::printf(" | %5.1f to %5.1f", *least, *most);
    }
  }
  std::printf("\n");
}

}  // namespace

int main() try {
  const Scheme bytes = Scheme::per_channel_symmetric(), wide = Scheme::per_tensor_affine(16);
  const Recipe plain = {{bytes, wide, false, false}};
  Recipe repaired = plain;
  repaired.repairs.following = repaired.repairs.smoothing = true;
  for (const bool has_biases : {false, true}) {
    std::printf("%s biases, in dB: the LSTM, whole and audible; then the convolutions\n", has_biases ? "With" : "No");
    print_row("8-bit inputs", has_biases, {{bytes, Scheme::per_tensor_affine(), false, false}});
    print_row("16-bit inputs", has_biases, plain);
    print_row("  with following, smoothing", has_biases, repaired);
    print_row("only the weights rounded", has_biases, {{bytes, Scheme::float32(), false, false}});
    print_row("only the inputs rounded", has_biases, {{Scheme::float32(), wide}});
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "quiet: %s\n", error.what());
  return 1;
}
