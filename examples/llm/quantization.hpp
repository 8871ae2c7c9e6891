// Text to calibrate on, choosing a recipe, and distilling the scales.
#pragma once
#include <cmath>

#include "../language/inference.hpp"
#include "model.hpp"

namespace llm {

using torshq::Scheme;

inline constexpr const char* kBlocks = "layers.";

// For llama.cpp, which rounds its inputs finely and has no place for smoothing. A tied head has no repair, as the token
// table has run on its codes before it.
inline torshq::Recipe recipe_of_type(const Config& config, const Scheme& scheme) {
  const torshq::Precision bytes = torshq::Precision::weight_only(Scheme::signed_groups(8));
  torshq::Recipe recipe{torshq::Precision::weight_only(scheme), {{"lm_head", bytes}}};
  recipe.repairs.following = true;
  recipe.layer_repairs["lm_head"] = {};
  if (config.tied) recipe.layers["embed_tokens"] = bytes;
  return recipe;
}

// Repairs that are fitted to one kind of text do worse on others. This is text of all the kinds that the model knows:
// short pieces that it writes itself, each from a token drawn at random.
inline language::Tokens sampled_text(Module& model, const Config& config, const language::Tokenizer& tokenizer,
                                     std::int64_t count) {
  constexpr std::int64_t kLongest = 64, kMostPieces = 64;
  const std::int64_t length =
      std::min(kLongest, config.context - static_cast<std::int64_t>(tokenizer.opening().size()));
  const torshq::ModeScope deferred(torshq::Mode::deferred);
  torshq::manual_seed(1);
  language::Tokens text;
  for (std::int64_t left = (count + length - 1) / length; left > 0; left -= kMostPieces) {
    const std::int64_t batch = std::min(left, kMostPieces);
    language::Sequence pieces(model, config, config.context, batch);
    for (const std::int64_t token : tokenizer.opening())
      pieces.logits_after(language::Tokens(static_cast<std::size_t>(batch), token));
    Tensor logits = torshq::zeros({batch, std::min(tokenizer.size(), config.vocabulary)}, model.device());
    Tensors drawn;
    for (std::int64_t time = 0; time < length; ++time) {
      if (time > 0) logits = pieces.logits_after(drawn.back().to_vector<std::int64_t>());
      // The largest logit after Gumbel noise is a draw from the softmax.
      drawn.push_back(argmax(logits - log(-log(torshq::rand(logits.shape(), logits.device()))), 1));
    }
    const language::Tokens written = stack(drawn, 1).to_vector<std::int64_t>();
    text.insert(text.end(), written.begin(), written.end());
  }
  return text;
}

struct Sensitivity {
  std::string layer;
  torshq::Shape shape;
  double harm;  // to the loss, of noise as large as the weights
};

// By the squares of the loss's gradients, which stand for its curvature. Smoothing and compensation move the error out
// of a layer's loudest columns, so those count for less than their sum.
inline std::vector<Sensitivity> sensitivities(Module& model, const torshq::Dataset& windows) {
  const torshq::ModeScope deferred(torshq::Mode::deferred);
  std::vector<Sensitivity> layers;
  Tensors matrices, columns;
  for (const auto& [name, weight] : model.named_parameters()) {
    if (name.rfind(kBlocks, 0) != 0 || weight.rank() != 2) continue;
    layers.push_back({name.substr(0, name.rfind('.')), weight.shape(), 0});
    matrices.push_back(weight);
    columns.push_back(torshq::zeros({weight.size(1)}, model.device()));
  }
  for (const torshq::Batch& window : windows) {
    const Tensor tokens = window.inputs[0].to(model.device());
    torshq::Tape tape;
    Tensors gradients = tape.gradients(
        cross_entropy(slice(select(model(tokens), 0, 0), 0, 0, -1), slice(select(tokens, 0, 0), 0, 1)), matrices);
    for (std::size_t at = 0; at < layers.size(); ++at) {
      const Tensor power = mean(square(matrices[at].to(torshq::DType::f32)), 1, true);
      columns[at] = columns[at] + sum(square(gradients[at].to(torshq::DType::f32)) * power, 0);
    }
    gradients.clear();
    torshq::drain();
  }
  for (std::size_t at = 0; at < layers.size(); ++at) {
    layers[at].harm = square(sum(sqrt(columns[at]))).item<double>() / static_cast<double>(layers[at].shape[1]);
    if (!std::isfinite(layers[at].harm)) throw Error("the gradient of " + layers[at].layer + " is NaN or infinite");
  }
  return layers;
}

// Each layer starts at 2 bits. The step that removes most harm for its bytes is taken, for as long as any fits.
inline torshq::Recipe recipe_within(double average_bits, const std::vector<Sensitivity>& layers) {
  struct Step {
    int bits;
    double decibels;  // of the weights over their error
  };
  constexpr Step kSteps[] = {{2, 9.8}, {3, 16}, {4, 22.2}, {5, 28}, {6, 33}, {8, 41}};
  // With a multiple for each group, a scale for each row and a smoothing factor for each column.
  const auto bytes_at = [&](const torshq::Shape& shape, std::size_t step) {
    const std::int64_t groups = kSteps[step].bits < 8 ? shape[0] * ((shape[1] + 31) / 32) : 0;
    return static_cast<double>((shape.numel() * kSteps[step].bits + 7) / 8 + (groups * 6 + 7) / 8 +
                               4 * (shape[0] + shape[1]));
  };
  double weights = 0, bytes = 0;
  for (const Sensitivity& layer : layers) {
    weights += static_cast<double>(layer.shape.numel());
    bytes += bytes_at(layer.shape, 0);
  }
  if (8 * bytes > average_bits * weights)
    throw Error("--bits must be at least " + std::to_string(std::ceil(8000 * bytes / weights) / 1000) +
                " for this model");
  std::vector<std::size_t> steps(layers.size());
  for (;;) {
    std::size_t best = layers.size();
    double best_gain = -1, best_cost = 0;
    for (std::size_t at = 0; at < layers.size(); ++at) {
      if (steps[at] + 1 == std::size(kSteps)) continue;
      const auto noise = [&](std::size_t step) { return std::pow(10, -kSteps[step].decibels / 10); };
      const double cost = bytes_at(layers[at].shape, steps[at] + 1) - bytes_at(layers[at].shape, steps[at]);
      const double gain = layers[at].harm * (noise(steps[at]) - noise(steps[at] + 1)) / cost;
      if (gain > best_gain && 8 * (bytes + cost) <= average_bits * weights)
        std::tie(best, best_gain, best_cost) = std::tuple(at, gain, cost);
    }
    if (best == layers.size()) break;
    ++steps[best];
    bytes += best_cost;
  }

  torshq::Recipe recipe;
  recipe.others.dynamic = recipe.repairs.smoothing = true;
  for (std::size_t at = 0; at < layers.size(); ++at) {
    const std::string& name = layers[at].layer;
    const int bits = kSteps[steps[at]].bits;
    torshq::Repairs& repairs = recipe.layer_repairs[name] = recipe.repairs;
    repairs.following = true;
    // Rotation takes time, so with more bits it is only for the layers whose weights or inputs have the longest tails.
    repairs.rotation =
        bits <= 3 || name.find("v_proj") != std::string::npos || name.find("down_proj") != std::string::npos;
    if (bits < 8) (recipe.layers[name] = recipe.others).weights = Scheme::nested_groups(bits);
  }
  return recipe;
}

// One step for each window. The codes stay as they are, and only the blocks' scales learn.
inline void distil_scales(torshq::QuantizedModel& model, const std::shared_ptr<Module>& teacher,
                          const torshq::Dataset& windows) {
  model.learn_steps(true, false);
  model.set_requires_grad(false);
  Tensors steps;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (name.rfind(kBlocks, 0) != 0 || name.find("/weight_step") == std::string::npos) continue;
    steps.emplace_back(parameter).set_requires_grad(true);
  }
  torshq::Adam optimizer(steps, 5e-5F);
  torshq::DistillationOptions match;
  match.temperature = 1;
  torshq::FitOptions options;
  options.schedule = torshq::Schedule::cosine();
  options.progress = true;
  fit(model, windows, distillation_loss(teacher, match), optimizer, options);
}

}  // namespace llm
