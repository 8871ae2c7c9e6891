// Runs a model from its file alone: one from `torshq quantize -o model.safetensors`, or from save_model().
//
//   c++ -std=c++17 -O2 -pthread examples/run_model.cpp -o run_model
//   ./run_model model.safetensors
//
// With CMake, link torshq::runtime, which compiles the library on every core and makes the two macros needless.
#define TORSHQ_IMPLEMENTATION
#ifndef TORSHQ_RUNTIME_ONLY
#define TORSHQ_RUNTIME_ONLY  // no training, quantizing or ONNX, so it compiles sooner and is smaller
#endif
#include "../torshq.hpp"

#include <cstdio>

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: run_model MODEL.safetensors");
  const auto model = torshq::load_model(argv[1]);

  // Ones stand in for your data, which torshq::from_memory(data, shape, dtype) takes.
  torshq::TensorMap inputs;
  for (const torshq::ModelPort& port : model->inputs()) {
    torshq::Shape shape;
    for (const std::int64_t extent : port.shape) shape.push_back(extent < 0 ? 1 : extent);  // -1 is a dynamic axis
    inputs[port.name] = torshq::full(shape, 1, port.dtype);
  }

  // output.to_vector() gives the numbers.
  for (const auto& [name, output] : model->run(inputs)) std::printf("%s: %s\n", name.c_str(), output.str().c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "run_model: %s\n", error.what());
  return 1;
}
