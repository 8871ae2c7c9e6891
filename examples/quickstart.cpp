// From a float CNN to a small integer one: train, analyse, choose precisions, fine-tune, save one file and run it.
//
//   cmake -B build && cmake --build build -j -t quickstart
//   build/quickstart           the bundled 8x8 digits
//   build/quickstart FOLDER    Fashion-MNIST, from the folder that holds its four .gz files
//
// Without CMake, and on one core: c++ -std=c++17 -O2 -pthread examples/quickstart.cpp -o quickstart
// Built with CUDA (docs/cuda.md), it also takes `--device cuda`.
#define TORSHQ_IMPLEMENTATION
#define TORSHQ_NO_ONNX  // not needed here, so it need not be compiled
#include "../torshq.hpp"

#include <cstdio>
#include <filesystem>

#include "quickstart_data.hpp"

using namespace torshq;

// An ordinary float model. Nothing in it knows about quantization.
class Cnn : public Module {
 public:
  explicit Cnn(std::int64_t side) : fc1(add<nn::Linear>("fc1", 64 * (side / 4) * (side / 4), 128)) {}

 private:
  Tensor forward(const Tensor& images) override {
    Tensor x = max_pool2d(relu(norm1(conv1(images))), 2);
    x = max_pool2d(relu(norm2(conv2(x))), 2);
    return fc2(relu(fc1(flatten(x, 1))));
  }

  Module& conv1 = add<nn::Conv2d>("conv1", 1, 32, 3, 1, 1);
  Module& norm1 = add<nn::BatchNorm2d>("norm1", 32);
  Module& conv2 = add<nn::Conv2d>("conv2", 32, 64, 3, 1, 1);
  Module& norm2 = add<nn::BatchNorm2d>("norm2", 64);
  Module& fc1;
  Module& fc2 = add<nn::Linear>("fc2", 128, 10);
};

void run(const Task& task, Device device) {
  // Train.
  manual_seed(0);
  const auto model = std::make_shared<Cnn>(task.side);
  model->to(device);
  Adam adam(model->parameters(), 1e-3F);
  FitOptions training;
  training.epochs = task.epochs;
  training.schedule = Schedule::cosine();
  training.progress = true;
  training.label = "training";
  fit(*model, task.train, Loss::cross_entropy(), adam, training);

  // The short way: 8 bits everywhere, from a few batches.
  QuantizedModel int8(model);
  int8.calibrate(task.train.take(8));
  int8.convert();

  // The thorough way: try each layer at each precision, find the smallest mix within a budget, fine-tune, convert.
  QuantizeOptions options;
  options.fine_tuning = FineTuning{task.train, 1, 1e-4F, Loss::cross_entropy()};
  options.progress = true;
  const auto [mixed, report] =
      quantize_model(model, task.validation, Metric::accuracy(), Budget().max_drop(0.01), options);
  std::printf("%s\n", report.str().c_str());

  // Save it as one file, which loads without the class above. run_model.cpp is a program that does only that.
  const std::string path = (std::filesystem::temp_directory_path() / ("torshq-" + task.name)).string();
  report.save(path + ".html");
  save_model(path + ".safetensors", *mixed, task.train[0].inputs);
  std::printf("Saved the model as %s.safetensors, and its report as %s.html\n\n", path.c_str(), path.c_str());
  const auto loaded = load_model(path + ".safetensors");
  loaded->to(device);

  // Score all three on images that none of the above has seen.
  const Tensors one_image = task.test.rebatched(1)[0].inputs;
  const auto print_row = [&](const char* name, Module& network, std::size_t bytes) {
    std::printf("%-6s %13.2f%% %9zu %14.3f ms\n", name, 100 * evaluate(network, task.test, Metric::accuracy()), bytes,
                measure_latency(network, one_image));
  };
  std::printf("%-6s %14s %9s %17s\n", "model", "test accuracy", "bytes", "latency, 1 image");
  print_row("float", *model, report.original.bytes);
  print_row("int8", int8, int8.weight_bytes());
  print_row("mixed", *loaded, mixed->weight_bytes());

  // What ships is what was measured, at any batch size.
  for (const Batch& batch : task.test.rebatched(50).to(device)) {
    if (!equal((*loaded)(batch.inputs), (*mixed)(batch.inputs))) throw Error("the file gives other outputs");
  }
  std::printf("\nThe file alone gives the same bits as the model that was saved.\n");
}

int main(int argc, char** argv) try {
  std::string folder, device = "cpu";
  for (int index = 1; index < argc; ++index) {
    const std::string argument = argv[index];
    if (argument == "--device" && index + 1 < argc) {
      device = argv[++index];
    } else if (folder.empty() && !argument.empty() && argument[0] != '-') {
      folder = argument;
    } else {
      throw Error("usage: quickstart [FASHION_MNIST_FOLDER] [--device cpu|cuda]");
    }
  }
  if (device != "cpu" && device != "cuda") throw Error("--device is cpu or cuda, not \"" + device + "\"");
  run(folder.empty() ? digits() : fashion_mnist(folder), device == "cuda" ? Device::cuda() : Device::cpu());
} catch (const std::exception& error) {
  std::fprintf(stderr, "quickstart: %s\n", error.what());
  return 1;
}
