// What a layer keeps until it is converted, and the three things done with it: fitting, training, and the integer form.
#pragma once
#include <memory>
#include <vector>

#include "quant/calibration.hpp"

namespace torshq::detail {

struct InputFactor;

// Tells whether a tensor has been assigned since, without keeping its old value alive.
class ValueStamp {
 public:
  ValueStamp() = default;
  explicit ValueStamp(const Tensor& tensor);
  bool matches(const Tensor& tensor) const;

 private:
  std::weak_ptr<Buffer> buffer_;
  Layout layout_;
};

// All tensors live on the layer's device, and training assigns them there.
struct QuantizerState {
  Grid grid;      // undefined until there is one, and for weights whose scales are simply taken from them
  Tensor lo, hi;  // while training tracks the range
  Tensor step;    // a parameter, 0 at first: the scale's learned change

  bool has_grid() const { return grid.scale.defined(); }
  void set_grid(const Grid& value);
  Grid current_grid() const;  // differentiable in the step
};

// Tied layers with the same settings share one.
struct WeightState {
  QuantizerState quantizer;
  Tensor offset;  // [rows, depth]: what the repairs added to the weights
  // In place of the grid and the offset, where scales are searched for: the codes that a repair chose, or that training
  // holds. The step then changes their scales.
  std::shared_ptr<const PackedWeights> chosen;
  Tensor least_scale;  // [rows]: below it, a bias would not fit an integer

  std::shared_ptr<const PackedWeights> packed;  // a cache
  ValueStamp packed_from, packed_step;
};

struct LayerState {
  std::shared_ptr<WeightState> weight;  // null for float weights
  QuantizerState input;
  std::vector<QuantizerState> use_inputs;  // for each of Layer::uses, or none
  Tensor input_factors, column_means, bias_offset;
  Grid result;  // as calibrated
  // What training without calibrate() has seen, for a range method that only the host can apply.
  std::shared_ptr<RangeStatistics> pending;

  std::shared_ptr<const IntegerForm> form;  // a cache
  std::vector<ValueStamp> form_steps;       // of the input, and then of each use
};

// Whether the statistics have all that these settings need.
bool has_seen_data(const LayerStatistics& statistics, const LayerSettings& settings);

class LayerQuantizer {
 public:
  LayerQuantizer(const Layer& layer, const LayerSettings& settings, LayerState& state, bool frozen = false)
      : layer_(layer), settings_(settings), state_(state), frozen_(frozen) {}

  // Sets the ranges and applies the repairs. A weight state that is there already is kept.
  void fit(const LayerStatistics& statistics);
  // Rounds the fitted layer afresh, to stand for this matrix on these inputs.
  void round_towards(const Tensor& matrix, Span<InputFactor> inputs, InputMoments* judge = nullptr);
  // The part of fit() that needs no data.
  void start_weights();
  // Fixes the grids at their present values, before they are frozen or learned.
  void hold_weight_grid();
  void settle_input_range();

  // A result that the next layer rounds is left to it, so that it can track its range.
  Tensor train(const LayerCall& call, bool result_is_read_as_bytes = false);
  const std::shared_ptr<const IntegerForm>& form();

 private:
  void fit_input(QuantizerState& input, const LayerStatistics& statistics, const std::vector<float>& factors) const;
  std::shared_ptr<const PackedWeights> chosen_codes() const;
  Tensor learned_scales(const Tensor& scales) const;
  Tensor trained_codes();
  void fit_result(const LayerStatistics& statistics);
  Grid with_room_for_bias(Grid grid) const;
  bool weight_grid_is_held() const;
  bool weight_range_is_tracked() const;
  Tensor finite_matrix() const;
  Tensor centred(const Tensor& matrix) const;
  Tensor rotation() const;
  Tensor smoothed_and_rotated(const Tensor& matrix) const;
  Tensor repaired(const Tensor& matrix) const;
  Tensor trained_input(QuantizerState& input, const Tensor& x);
  // `codes`, unless null, receives what the result is made of.
  Tensor trained_weight(const Tensor& weight, DType dtype, WeightCodes* codes = nullptr);
  Tensor trained_layer(const LayerCall& call, QuantizerState& range, const Tensor& input);
  void pack_weights();

  const Layer& layer_;
  const LayerSettings& settings_;
  LayerState& state_;
  bool frozen_;
};

}  // namespace torshq::detail
