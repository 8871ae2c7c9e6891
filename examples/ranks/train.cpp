// Trains, calibrates and analyzes a small model on several ranks, and goes on from its checkpoint if there is one.
//
//   mpicxx -std=c++17 -O2 -DOMPI_SKIP_MPICXX -I. examples/ranks/train.cpp -o train
//   mpirun -n 2 ./train FOLDER [EPOCHS]
#define TORSHQ_IMPLEMENTATION
#include <filesystem>
#include <iostream>

#include "mpi.hpp"

using namespace torshq;

int main(int argc, char** argv) try {
  MpiRanks ranks;
  if (argc < 2) throw Error("usage: train FOLDER [EPOCHS]");
  const std::string folder = argv[1];

  // Every rank makes the same data: points, labelled by the largest of four random sums.
  manual_seed(1);
  const Tensor points = randn({2000, 16});
  const Dataset data(points, argmax(matmul(points, randn({16, 4})), 1), 32);
  const auto model = std::make_shared<nn::Sequential>();
  for (const int width : {16, 64}) {
    model->append<nn::Linear>(width, 64);
    model->append<nn::ReLU>();
  }
  model->append<nn::Linear>(64, 4);
  model->to(Device::cuda_if_available(ranks.local_rank()));

  FitOptions training;
  training.ranks = &ranks;
  training.epochs = argc > 2 ? std::stoi(argv[2]) : 5;
  training.checkpoint_path = folder + "/checkpoint.safetensors";
  if (std::filesystem::exists(training.checkpoint_path)) training.resume_from = training.checkpoint_path;
  training.on_epoch = [&](const EpochReport& report) {
    if (ranks.rank() == 0) std::cout << "epoch " << report.epoch + 1 << ": loss " << report.loss << std::endl;
  };
  Adam optimizer(model->parameters(), 1e-3F);
  fit(*model, data, Loss::cross_entropy(), optimizer, training);

  Recipe recipe{{Scheme::per_channel_symmetric(4)}};
  recipe.repairs.rounding = true;
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(data, ranks);
  quantized.convert();

  SensitivityOptions trials;
  trials.ranks = &ranks;
  const SensitivityResults results = SensitivityAnalyzer(data.take(16), Metric::accuracy(), trials).analyze(*model);

  if (ranks.rank() == 0) {
    quantized.save(folder + "/model.safetensors");
    results.save(folder + "/sensitivity.json");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
