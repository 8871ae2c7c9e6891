// Trains the network a little, saves it as an integer model, and prints the bits that it gave before it was converted.
// The models of exact_models.hpp are saved beside it.
#include "cnn.hpp"
#include "exact_models.hpp"

using namespace torshq;

int main(int argc, char** argv) try {
  if (argc != 2) throw Error("usage: record MODEL");
  manual_seed(1);
  const Dataset data(images(64), randn({64, 10}), 8);
  const auto model = std::make_shared<Cnn>();
  Adam optimizer(model->parameters(), 0.01F);
  fit(*model, data, Loss::mse(), optimizer);

  Recipe recipe;
  recipe.layers = {{"hidden", {Scheme::per_group(4, 32)}}, {"head", {Scheme::per_channel_affine(8)}}};
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(data);
  quantized.eval();
  print_bits(quantized(images(kImages)).to_vector());
  quantized.convert();
  quantized.save(argv[1]);

  for (const exact_models::Case& each : exact_models::cases()) {
    const auto exact = each.calibrated();
    exact->convert();
    exact->save(exact_models::path_beside(argv[1], each));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "record: %s\n", error.what());
  return 1;
}
