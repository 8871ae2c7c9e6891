// exported_cnn FASHION_MNIST CACHE FOLDER: writes the int8 CNN as ONNX, and its logits on the test images.
#include <cstdio>

#include "trained_cnn.hpp"

int main(int argc, char** argv) {
  using namespace torshq;
  if (argc != 4) {
    std::fputs("usage: exported_cnn FASHION_MNIST CACHE FOLDER\n", stderr);
    return 2;
  }
  const trained_cnn::Data data(argv[1]);
  const std::string folder = argv[3];
  QuantizedModel quantized(trained_cnn::float_model(data, argv[2], 1));
  quantized.calibrate(data.train.rebatched(100).take(10));
  quantized.convert();
  const Batch test = data.test.rebatched(10'000)[0];
  Tensors logits;
  for (const Batch& batch : data.test) logits.push_back(quantized(batch.inputs));
  save_onnx(folder + "/cnn-int8.onnx", quantized, data.test[0].inputs,
            {{"images"}, {"logits"}, {{"images", {{0, "batch"}}}}});
  save_tensors(folder + "/cnn-test.npz",
               {{"images", test.inputs[0]}, {"target", test.target}, {"logits", concat(logits, 0)}});
}
