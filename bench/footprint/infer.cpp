// A whole inference program: it loads the network of the portability tests, and prints one image's scores.
#include "../../tests/portability/cnn.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: infer MODEL");
  torshq::QuantizedModel model([] {
    const torshq::ShapesOnlyScope no_float_weights;
    return std::make_shared<Cnn>();
  }());
  model.load(argv[1]);
  print_bits(model(images(1)).to_vector());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "infer: %s\n", error.what());
  return 1;
}
