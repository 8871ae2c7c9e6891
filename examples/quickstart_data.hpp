// The quickstart's two datasets, each in three parts that share no image.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "../torshq.hpp"

struct Task {
  std::string name;
  torshq::Dataset train;       // tunes the weights
  torshq::Dataset validation;  // chooses the precisions
  torshq::Dataset test;        // only ever scores
  std::int64_t side;           // of an image, in pixels
  int epochs;
};

inline Task digits() {
  static const char* const lines[] = {
#include "digits.inc"
  };
  std::vector<float> pixels;
  std::vector<std::int64_t> labels;
  for (const char* line : lines) {
    labels.push_back(line[0] - '0');
    for (const char* pixel = line + 2; *pixel != 0; ++pixel) pixels.push_back(static_cast<float>(*pixel - 'a') / 16);
  }
  const auto count = static_cast<std::int64_t>(labels.size());
  const torshq::Dataset all(torshq::tensor(pixels, {count, 1, 8, 8}), torshq::index_tensor(labels, {count}), 32);
  const auto [train, rest] = all.shuffled(0).split(0.55);
  const auto [validation, test] = rest.split(0.5);
  return {"digits", train, validation, test, 8, 15};
}

// `part` is "train" or "t10k".
inline torshq::Dataset fashion_mnist_part(const std::string& folder, const std::string& part) {
  const std::string image_file = folder + "/" + part + "-images-idx3-ubyte.gz";
  const std::string label_file = folder + "/" + part + "-labels-idx1-ubyte.gz";
  const torshq::Tensor images = torshq::load_idx(image_file), labels = torshq::load_idx(label_file);
  if (images.rank() != 3 || images.size(0) == 0 || images.size(1) != 28 || images.size(2) != 28) {
    throw torshq::Error(image_file + ": expected images of 28x28, but found shape " + images.shape().str());
  }
  if (labels.shape() != torshq::Shape{images.size(0)} || amax(labels).item() > 9) {
    throw torshq::Error(label_file + ": expected a label from 0 to 9 for each image of " + image_file);
  }
  // The images stay bytes until their batch is wanted, which takes a quarter of the memory.
  return torshq::Dataset(unsqueeze(images, 1), labels.to(torshq::DType::i64), 128).map([](const torshq::Batch& batch) {
    return torshq::Batch{{batch.inputs[0] / 255}, batch.target};
  });
}

inline Task fashion_mnist(const std::string& folder) {
  const auto [train, validation] = fashion_mnist_part(folder, "train").split(0.9);
  return {"fashion-mnist", train, validation, fashion_mnist_part(folder, "t10k"), 28, 2};
}
