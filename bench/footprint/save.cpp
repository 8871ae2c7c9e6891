// Turns the release's file of the portability tests' network into one that stands alone.
#include "../../tests/portability/cnn.hpp"

int main(int argc, char** argv) try {
  if (argc != 3) throw torshq::Error("usage: save OLD NEW");
  torshq::QuantizedModel model(std::make_shared<Cnn>());
  model.load(argv[1]);
  torshq::save_model(argv[2], model, {images(1)});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "save: %s\n", error.what());
  return 1;
}
