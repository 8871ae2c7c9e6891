// What each recipe makes of a model, on data that it was not calibrated on. See docs/figures.md.
//
//     low_bits FOLDER RECIPE...      FOLDER holds float.onnx, calibration.npz and test.npz
#include <cmath>
#include <cstdio>
#include <string>
#include <torshq.hpp>

namespace {

using namespace torshq;

void measure(const std::string& folder, const std::vector<std::string>& recipes) {
  const std::shared_ptr<GraphModel> model = load_onnx(folder + "/float.onnx");
  const auto data = [&](const std::string& name) {
    return dataset_for(*model, {{name, load_tensors(folder + "/" + name)}}, {8});
  };
  const Dataset calibration = data("calibration.npz"), test = data("test.npz");
  for (const std::string& recipe : recipes) {
    QuantizedModel quantized(model, Recipe::load(recipe));
    quantized.calibrate(calibration);
    quantized.convert();
    double bits = 0, weights = 0;
    for (const QuantizedLayerInfo& layer : quantized.layers()) {
      bits += 8 * static_cast<double>(layer.bytes);
      weights += static_cast<double>(layer.weight_shape.numel());
    }
    const double error = compare(*model, quantized, test, Metric::divergence()).score;
    std::printf("%s: %.1f dB at %.2f bits\n", recipe.c_str(), -10 * std::log10(error), bits / weights);
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3) {
    std::fputs("usage: low_bits FOLDER RECIPE...\n", stderr);
    return 2;
  }
  try {
    measure(arguments[1], {arguments + 2, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "low_bits: %s\n", error.what());
    return 1;
  }
}
