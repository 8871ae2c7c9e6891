#include "nn/tft.hpp"

#include "nn/layer_support.hpp"
#include "nn/layers.hpp"
#include "nn/recurrent.hpp"
#include "nn/tft_blocks.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"

namespace torshq::nn {
namespace {

constexpr const char* kTftName = "TemporalFusionTransformer";

void require_tft_features(const char* which, std::int64_t features, const std::vector<std::int64_t>& classes) {
  if (features < static_cast<std::int64_t>(classes.size())) {
    detail::fail(kTftName, ": there cannot be ", features, ' ', which, " features, of which ", classes.size(),
                 " are categorical");
  }
  for (const std::int64_t count : classes) detail::positive_size(kTftName, "a feature's classes", count);
}

const TftConfig& checked_tft_config(const TftConfig& config) {
  require_tft_features("static", config.static_features, config.static_classes);
  require_tft_features("past", detail::positive_size(kTftName, "past_features", config.past_features),
                       config.past_classes);
  require_tft_features("future", config.future_features, config.future_classes);
  detail::positive_size(kTftName, "hidden", config.hidden);
  if (config.hidden % detail::positive_size(kTftName, "heads", config.heads) != 0) {
    detail::fail(kTftName, ": a hidden size of ", config.hidden, " does not divide into ", config.heads, " heads");
  }
  detail::dropout_probability(kTftName, config.dropout);
  if (config.quantiles.empty()) detail::fail(kTftName, ": there are no quantiles");
  for (const float quantile : config.quantiles) {
    if (!(quantile > 0 && quantile < 1)) detail::fail(kTftName, ": the quantile ", quantile, " is not in (0, 1)");
  }
  return config;
}

detail::TftBlockSizes square_tft_block(const TftConfig& config) {
  return {config.hidden, config.hidden, config.hidden, config.dropout};
}

RecurrentOptions batch_first_lstm() {
  RecurrentOptions options;
  options.batch_first = true;
  return options;
}

}  // namespace

TemporalFusionTransformer::TemporalFusionTransformer(const TftConfig& config)
    : config_(checked_tft_config(config)),
      static_selection_(add<detail::VariableSelection>("static_selection", config.static_features,
                                                       config.static_classes, config.hidden, config.dropout,
                                                       detail::GatedResidual::Context::without)),
      past_selection_(add<detail::VariableSelection>("past_selection", config.past_features, config.past_classes,
                                                     config.hidden, config.dropout,
                                                     detail::GatedResidual::Context::with)),
      future_selection_(add<detail::VariableSelection>("future_selection", config.future_features,
                                                       config.future_classes, config.hidden, config.dropout,
                                                       detail::GatedResidual::Context::with)),
      selection_context_(add<detail::GatedResidual>("selection_context", square_tft_block(config))),
      hidden_context_(add<detail::GatedResidual>("hidden_context", square_tft_block(config))),
      cell_context_(add<detail::GatedResidual>("cell_context", square_tft_block(config))),
      enrichment_context_(add<detail::GatedResidual>("enrichment_context", square_tft_block(config))),
      encoder_(add<LSTM>("encoder", config.hidden, config.hidden, batch_first_lstm())),
      decoder_(add<LSTM>("decoder", config.hidden, config.hidden, batch_first_lstm())),
      lstm_gate_(add<detail::GatedSkip>("lstm_gate", square_tft_block(config))),
      enrichment_(
          add<detail::GatedResidual>("enrichment", square_tft_block(config), detail::GatedResidual::Context::with)),
      attention_(add<detail::InterpretableAttention>("attention", config.hidden, config.heads)),
      attention_gate_(add<detail::GatedSkip>("attention_gate", square_tft_block(config))),
      feed_forward_(add<detail::GatedResidual>("feed_forward", square_tft_block(config))),
      output_gate_(
          add<detail::GatedSkip>("output_gate", detail::TftBlockSizes{config.hidden, config.hidden, config.hidden, 0})),
      head_(add<Linear>("head", config.hidden, static_cast<std::int64_t>(config.quantiles.size()))) {}

void TemporalFusionTransformer::check_inputs(const Tensors& inputs) const {
  if (inputs.size() != 3) {
    detail::fail(detail::running_layer(kTftName), ": it takes static, past and future inputs, but was given ",
                 inputs.size());
  }
  using detail::peek_shape;
  const Shape fixed = peek_shape(inputs[0]), past = peek_shape(inputs[1]), future = peek_shape(inputs[2]);
  if (fixed.rank() == 2 && past.rank() == 3 && future.rank() == 3 && fixed[1] == config_.static_features &&
      past == Shape{fixed[0], past[1], config_.past_features} && past[1] > 0 &&
      future == Shape{fixed[0], future[1], config_.future_features} && future[1] > 0) {
    return;
  }
  detail::fail(detail::running_layer(kTftName), ": it takes static [batch, ", config_.static_features,
               "], past [batch, steps, ", config_.past_features, "] and future [batch, horizon, ",
               config_.future_features, "], not ", fixed, ", ", past, " and ", future);
}

// The LSTM encoder and decoder, started from the static contexts, with their gated skip: [batch, steps + horizon,
// hidden].
Tensor TemporalFusionTransformer::locally_processed(const Tensor& of_static, const Tensor& of_past,
                                                    const Tensor& of_future) {
  const Tensors encoded =
      encoder_.call({of_past, unsqueeze(hidden_context_(of_static), 0), unsqueeze(cell_context_(of_static), 0)});
  const Tensor decoded = decoder_({of_future, encoded[1], encoded[2]});
  return lstm_gate_({concat({encoded[0], decoded}, 1), concat({of_past, of_future}, 1)});
}

TftExplanation TemporalFusionTransformer::explain(const Tensors& inputs) {
  check_inputs(inputs);
  const Tensors fixed = static_selection_.call({inputs[0]});
  const Tensor context = unsqueeze(selection_context_(fixed[0]), 1);
  const Tensors past = past_selection_.call({inputs[1], context});
  const Tensors future = future_selection_.call({inputs[2], context});
  const Tensor local = locally_processed(fixed[0], past[0], future[0]);
  const Tensor enriched = enrichment_({local, unsqueeze(enrichment_context_(fixed[0]), 1)});

  // Only the horizon is forecast, so only its steps ask.
  const auto horizon = [&](const Tensor& x) {
    return slice(x, 1, detail::carried_extents("start", inputs[1], 1, 2)[0]);
  };
  const Tensor queries = horizon(enriched);
  const Tensors attended = attention_.call({queries, enriched});
  const Tensor fused = output_gate_({feed_forward_(attention_gate_({attended[0], queries})), horizon(local)});
  return {head_(fused), fixed[1], past[1], future[1], attended[1]};
}

Tensors TemporalFusionTransformer::forward_many(const Tensors& inputs) {
  const TftExplanation all = explain(inputs);
  if (!config_.return_weights) return {all.forecast};
  return {all.forecast, all.static_weights, all.past_weights, all.future_weights, all.attention};
}

}  // namespace torshq::nn
