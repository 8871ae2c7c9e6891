// Fashion-MNIST in three parts, and the float CNN trained on it, kept in a folder so that it is trained once.
#pragma once
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "../networks.hpp"

namespace trained_cnn {

using namespace torshq;

struct Data {
  explicit Data(const std::string& folder) : Data(read(folder + "/train").split(0.9), read(folder + "/t10k")) {}

  Dataset train;       // the first 54,000 training images
  Dataset validation;  // the other 6,000: they choose settings
  Dataset test;        // only ever scores

 private:
  Data(const std::pair<Dataset, Dataset>& parts, const Dataset& scoring)
      : train(parts.first), validation(parts.second), test(scoring) {}
  static Dataset read(const std::string& stem) {
    return {unsqueeze(load_idx(stem + "-images-idx3-ubyte.gz"), 1) / 255,
            load_idx(stem + "-labels-idx1-ubyte.gz").to(DType::i64), 128};
  }
};

// The CNN with the state in `path`, which `train` makes if it is not there.
template <class Train>
std::shared_ptr<Module> cached(const std::filesystem::path& path, std::uint64_t seed, const Train& train) {
  manual_seed(seed);
  const auto model = std::make_shared<networks::Cnn>();
  if (std::filesystem::exists(path)) {
    model->load_state(load_tensors(path.string()));
  } else {
    train(*model);
    std::filesystem::create_directories(path.parent_path());
    save_tensors(path.string(), model->state());
  }
  model->eval();
  return model;
}

// Two epochs of Adam at 1e-3.
inline std::shared_ptr<Module> float_model(const Data& data, const std::filesystem::path& cache, std::uint64_t seed) {
  return cached(cache / ("float-" + std::to_string(seed) + ".safetensors"), seed, [&](Module& model) {
    Adam optimizer(model.parameters(), 1e-3F);
    fit(model, data.train, Loss::cross_entropy(), optimizer, {2, seed});
  });
}

}  // namespace trained_cnn
