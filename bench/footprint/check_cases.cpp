// A runtime-only program: it runs NAME.safetensors on NAME.cases, and fails unless every bit is as expected.
#include <cstdio>

#include "cases.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: check_cases NAME");
  const std::string name = argv[1];
  const auto model = torshq::load_model(name + ".safetensors");
  std::ifstream file(name + ".cases", std::ios::binary);
  bool all_same = true;
  do {
    const torshq::Tensors inputs = read_tensors(file, model->inputs().size());
    const torshq::Tensors expected = read_tensors(file, model->outputs().size());
    const torshq::Tensors outputs = model->call(inputs);
    bool same = true;
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      same = same && outputs[index].shape() == expected[index].shape() &&
             bytes_in(outputs[index]) == bytes_in(expected[index]);
    }
    std::string shapes;
    for (const torshq::Tensor& input : inputs) shapes += ' ' + input.shape().str();
    std::printf("%s on%s: %s\n", name.c_str(), shapes.c_str(), same ? "the same bits" : "OTHER BITS");
    all_same = all_same && same;
  } while (file.peek() != EOF);
  return all_same ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "check_cases: %s\n", error.what());
  return 1;
}
