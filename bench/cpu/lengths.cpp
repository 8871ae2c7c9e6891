// What a new sequence length costs a loaded model, and the memory that many lengths leave behind.
//
//   lengths MODEL FIRST LAST
//
// Every dynamic axis but an input's first takes each length in turn. Floats and integers are all 1.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <string>

#include "torshq.hpp"

using namespace torshq;

namespace {

double resident_megabytes() {
  double pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * 4096 / 1e6;
}

Tensors inputs_at(const GraphModel& model, std::int64_t length) {
  Tensors inputs;
  for (const ModelPort& port : model.inputs()) {
    Shape shape;
    for (const std::int64_t extent : port.shape) shape.push_back(extent >= 0 ? extent : shape.empty() ? 1 : length);
    inputs.push_back(full(shape, 1, port.dtype));
  }
  return inputs;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4) throw Error("usage: lengths MODEL FIRST LAST");
  const std::string path = arguments[1];
  const bool is_onnx = path.size() > 5 && path.substr(path.size() - 5) == ".onnx";
  const std::shared_ptr<GraphModel> model = is_onnx ? load_onnx(path) : load_model(path);
  const double loaded = resident_megabytes();
  double totals[4] = {};
  for (std::int64_t length = std::stoll(arguments[2]); length <= std::stoll(arguments[3]); ++length) {
    const Tensors inputs = inputs_at(*model, length);
    for (double& total : totals) {
      const auto start = std::chrono::steady_clock::now();
      model->call(inputs);
      total += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }
  std::printf("over the fourth call at a length: the first takes %.2f times as long, and the second %.2f\n",
              totals[0] / totals[3], totals[1] / totals[3]);
  const double lengths = std::stod(arguments[3]) - std::stod(arguments[2]) + 1;
  std::printf("on average the first takes %.3f ms, and the fourth %.3f\n", 1e3 * totals[0] / lengths,
              1e3 * totals[3] / lengths);
  std::printf("resident memory grew by %.0f MB\n", resident_megabytes() - loaded);
  const std::size_t held = memory_stats().bytes_in_use + memory_stats().bytes_cached;
  release_cached_memory();
  std::printf("release_cached_memory() gave back %.1f MB of blocks, and left %.0f MB of that growth\n",
              static_cast<double>(held - memory_stats().bytes_in_use) / 1e6, resident_megabytes() - loaded);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
