// The Temporal Fusion Transformer of Lim, Arik, Loeff and Pfister (2021): quantile forecasts over several horizons.
#pragma once
#include <cstdint>
#include <vector>

#include "runtime/module.hpp"

namespace torshq::nn {

struct TftConfig {
  // There may be no static or no future features.
  std::int64_t static_features = 5, past_features = 210, future_features = 10, hidden = 32, heads = 4;
  std::vector<float> quantiles = {0.1F, 0.5F, 0.9F};
  float dropout = 0.1F;
  // The number of classes of each categorical feature. Those come first in their input, as whole numbers from 0.
  std::vector<std::int64_t> static_classes = {}, past_classes = {}, future_classes = {};
  // call() gives the four weights of a TftExplanation after the forecast, which is how to get them from a wrapped
  // model.
  bool return_weights = false;
};

// Each row of weights adds up to 1.
struct TftExplanation {
  Tensor forecast;        // [batch, horizon, quantiles]
  Tensor static_weights;  // [batch, static features]
  Tensor past_weights;    // [batch, past steps, past features]
  Tensor future_weights;  // [batch, horizon, future features]
  Tensor attention;       // [batch, horizon, past steps + horizon]
};

// Takes static [batch, features], past [batch, steps, features] and future [batch, horizon, features]. Gives
// [batch, horizon, quantiles].
class TemporalFusionTransformer : public Module {
 public:
  explicit TemporalFusionTransformer(const TftConfig& config = {});

  const TftConfig& config() const { return config_; }
  TftExplanation explain(const Tensors& inputs);

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward; }
  void check_inputs(const Tensors& inputs) const;
  Tensor locally_processed(const Tensor& of_static, const Tensor& of_past, const Tensor& of_future);

  TftConfig config_;
  Module &static_selection_, &past_selection_, &future_selection_;
  Module &selection_context_, &hidden_context_, &cell_context_, &enrichment_context_;
  Module &encoder_, &decoder_, &lstm_gate_;
  Module &enrichment_, &attention_, &attention_gate_, &feed_forward_, &output_gate_, &head_;
};

}  // namespace torshq::nn
