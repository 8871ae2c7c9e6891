// Writes a keyword-spotting CNN in int8 as C, and prints the bits of the library's scores: keywords NET.c
#include "portability/images.hpp"

int main(int argc, char** argv) {
  using namespace torshq;
  if (argc != 2) return 2;
  manual_seed(1);
  const auto model = std::make_shared<nn::Sequential>();
  const auto add_layer = [&](auto... settings) {
    model->append<nn::Conv2d>(settings...);
    model->append<nn::BatchNorm2d>(64);
    model->append<nn::ReLU>();
  };
  add_layer(1, 64, Size2d(10, 4), 2, Size2d(5, 1));
  for (int block = 0; block < 4; ++block) {
    add_layer(64, 64, 3, 1, 1, 1, 64);
    add_layer(64, 64, 1);
  }
  model->append<nn::AvgPool2d>(Size2d(25, 5));
  model->append<nn::Flatten>();
  model->append<nn::Linear>(64, 12);
  model->append<nn::Softmax>(1);

  // 49 frames of 10 cepstral coefficients. board.c makes the same ones.
  const Tensor clips = reshape(narrow(flatten(images(3)), 0, 0, 4 * 490), {4, 1, 49, 10});
  for (int step = 0; step < 20; ++step) (*model)(clips);  // for batch norm's statistics, so that the scores vary
  model->eval();
  QuantizedModel quantized(model);
  quantized.calibrate(Dataset(clips, Tensor(), 4));
  quantized.convert();
  save_c(argv[1], quantized, {narrow(clips, 0, 0, 1)});
  print_bits(quantized(clips).to_vector());
  return 0;
}
