// A whole inference program: it loads the network of the portability tests from its file alone, and prints one image's
// scores.
#include "../../tests/portability/images.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: infer MODEL");
  print_bits((*torshq::load_model(argv[1]))(images(1)).to_vector());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "infer: %s\n", error.what());
  return 1;
}
