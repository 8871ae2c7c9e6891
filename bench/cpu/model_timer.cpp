// Runs a model for suite.py, as a program would: it loads the file and calls it.
//
//   model_timer MODEL INPUTS.npz
//
// It writes the first output to INPUTS.npz.out.npz and prints the instruction set. Then, for each number N that it
// reads, it prints the least milliseconds of N calls; for -N, a profile of N calls, which ends with an empty line.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

#include "torshq.hpp"

using namespace torshq;

int main(int count, char** arguments) try {
  if (count != 3) throw Error("usage: model_timer MODEL INPUTS.npz");
  const std::string path = arguments[1], data = arguments[2];
  const bool is_onnx = path.size() > 5 && path.substr(path.size() - 5) == ".onnx";
  const std::shared_ptr<GraphModel> model = is_onnx ? load_onnx(path) : load_model(path);
  const TensorMap inputs = load_tensors(data);
  for (int call = 0; call < 2; ++call) model->run(inputs);  // the first two calls at a shape make its plan
  save_tensors(data + ".out.npz", {{"result", model->run(inputs).at(model->output_names()[0])}});
  std::cout << cpu_isa() << std::endl;

  for (int calls = 0; std::cin >> calls;) {
    if (calls < 0) {
      const Profiler profiler;
      for (int call = 0; call < -calls; ++call) model->run(inputs);
      for (const Profiler::Row& row : profiler.rows())
        std::cout << row.milliseconds / -calls << '\t' << row.calls / -calls << '\t' << row.kernel << '\t' << row.ops
                  << '\n';
      std::cout << std::endl;
      continue;
    }
    double least = 1e300;
    for (int call = 0; call < calls; ++call) {
      const auto start = std::chrono::steady_clock::now();
      model->run(inputs);
      least =
          std::min(least, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    std::cout << least << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
