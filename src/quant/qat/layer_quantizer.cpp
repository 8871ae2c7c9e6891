#include "quant/qat/layer_quantizer.hpp"

#include <algorithm>
#include <optional>

#include "formats/number_format.hpp"
#include "formats/rotation.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/passes/repairs.hpp"
#include "quant/qat/integer_forward.hpp"
#include "quant/weight_quantizer.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// scale = base * |1 + kStepGain * step|. At the weights' learning rate a scale then moves, for its size, about as fast
// as a weight does, whether it is an 8-bit weight's or a 2-bit activation's.
constexpr float kStepGain = 16;

// Inputs: step, base scale.
struct LearnedScaleOp final : OpOf<LearnedScaleOp> {
  const char* name() const override { return "learned_scale"; }
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return true; }

  void lower(Lowering& call) const override {
    MapBuilder map({&call.value(0)});
    const Expr factor = unary(Opcode::abs, load_f32(map, call.value(0)) * kStepGain + 1);
    call.give(map.store(clip(factor * map.load(call.value(1)), kSmallestScale, kLargestScale)));
    map.submit();
  }

  void derive(Derivation& step) const override {
    MapBuilder map({&value_of(step.grad())});
    const Expr side = unary(Opcode::sign, load_f32(map, step.input(0)) * kStepGain + 1);
    const Value gradient = map.store(load_f32(map, step.grad()) * load_f32(map, step.input(1)) * side * kStepGain);
    map.submit();
    step.add(0, as_tensor(gradient));
  }
};

// The first time it is computed at once, since the state must outlive any pool and any failed step.
void update_state_tensor(Tensor& state, const Tensor& value) {
  if (state.defined()) {
    state.assign(value);
  } else {
    state = lasting(value);
  }
}

void track_state_range(QuantizerState& state, const Tensor& x, AxisMask axes, const CodeRange& codes, Range method) {
  const float momentum = method == Range::moving_average ? kRangeMomentum : 0;
  const TrackedRange next = track_range(x, state.lo, state.hi, axes, codes, momentum);
  update_state_tensor(state.grid.scale, next.grid.scale);
  update_state_tensor(state.grid.zero, next.grid.zero);
  update_state_tensor(state.lo, next.lo);
  update_state_tensor(state.hi, next.hi);
}

Tensor frozen_value(const Tensor& tensor) { return tensor.defined() ? snapshot(lasting(tensor)) : tensor; }

Grid training_grid(const QuantizerState& state, bool frozen) {
  Grid grid = state.current_grid();
  if (frozen && state.step.defined()) grid.scale = grid.scale.detach();
  return grid;
}

FakeQuantizeOp::Gradient gradient_for(const QuantizerState& state, bool frozen) {
  return state.step.defined() && !frozen ? FakeQuantizeOp::Gradient::learned : FakeQuantizeOp::Gradient::masked;
}

}  // namespace

ValueStamp::ValueStamp(const Tensor& tensor) {
  if (!tensor.defined()) return;
  buffer_ = value_of(tensor).buffer;
  layout_ = value_of(tensor).layout;
}

bool ValueStamp::matches(const Tensor& tensor) const {
  return !tensor.defined() || (buffer_.lock() == value_of(tensor).buffer && layout_ == value_of(tensor).layout);
}

void QuantizerState::set_grid(const Grid& value) { grid = {lasting(value.scale), lasting(value.zero)}; }

Grid QuantizerState::current_grid() const {
  return step.defined() ? Grid{apply_one(LearnedScaleOp(), {step, grid.scale}), grid.zero} : grid;
}

bool has_seen_data(const LayerStatistics& statistics, const LayerSettings& settings) {
  const StatisticsWanted wanted = StatisticsWanted::by(settings);
  const auto has_batches = [](const auto& gathered) { return gathered != nullptr && gathered->batches() > 0; };
  return (!wanted.range || has_batches(statistics.input)) && (!wanted.moments || has_batches(statistics.moments)) &&
         (!wanted.channel_ranges || has_batches(statistics.channels)) &&
         (!settings.rounds_result || has_batches(statistics.result));
}

bool LayerQuantizer::weight_grid_is_held() const {
  const bool searched =
      RangeMethod{settings_.weight_range}.needs_histogram() && is_scaled_by_range(settings_.precision.weights);
  return frozen_ || searched || settings_.corrects_bias() || state_.weight->offset.defined() ||
         state_.weight->quantizer.step.defined();
}

bool LayerQuantizer::weight_range_is_tracked() const {
  return settings_.weight_range == Range::moving_average && is_scaled_by_range(settings_.precision.weights);
}

Tensor LayerQuantizer::finite_matrix() const {
  if (is_placeholder(layer_.source)) {
    fail("layer \"", layer_.name, "\" has no weights yet: it was made in a ShapesOnlyScope, and nothing was loaded");
  }
  Tensor matrix = layer_.matrix();
  if (!all(isfinite(matrix)).item<bool>()) fail("layer \"", layer_.name, "\" has a weight that is NaN or infinite");
  return matrix;
}

Tensor LayerQuantizer::centred(const Tensor& matrix) const {
  return state_.column_means.defined() ? matrix - state_.column_means : matrix;
}

Tensor LayerQuantizer::rotation() const { return hadamard_rotation(settings_.rotation, layer_.source.device()); }

Tensor LayerQuantizer::smoothed_and_rotated(const Tensor& matrix) const {
  const Tensor& factors = state_.input_factors;
  return rotated_runs(factors.defined() ? layer_.geometry.columns_over(centred(matrix), factors) : matrix, rotation());
}

Tensor LayerQuantizer::repaired(const Tensor& matrix) const {
  const Tensor changed = smoothed_and_rotated(matrix);
  return state_.weight->offset.defined() ? changed + state_.weight->offset : changed;
}

void LayerQuantizer::start_weights() {
  if (state_.weight != nullptr || settings_.precision.weights.is_float()) return;
  const AsideScope aside;
  LayerState fresh = state_;
  fresh.weight = std::make_shared<WeightState>();
  const LayerQuantizer starting(layer_, settings_, fresh, frozen_);
  const WeightQuantizer quantizer(layer_.geometry, settings_);
  if (is_searched(settings_.precision.weights)) {
    finite_matrix();
  } else if (starting.weight_grid_is_held()) {
    fresh.weight->quantizer.set_grid(quantizer.choose(starting.repaired(finite_matrix())));
  } else if (weight_range_is_tracked()) {
    track_state_range(fresh.weight->quantizer, quantizer.blocks().split(starting.repaired(finite_matrix())),
                      quantizer.blocks().shared_axes(), quantizer.codes(), Range::moving_average);
  }
  state_.weight = fresh.weight;
}

void LayerQuantizer::hold_weight_grid() {
  if (state_.weight == nullptr) return;
  if (is_searched(settings_.precision.weights)) {
    state_.weight->chosen = chosen_codes();
    return;
  }
  QuantizerState& weights = state_.weight->quantizer;
  if (weights.has_grid() && (weight_grid_is_held() || weight_range_is_tracked())) return;
  const AsideScope aside;
  weights.set_grid(WeightQuantizer(layer_.geometry, settings_).choose(repaired(finite_matrix())));
}

void LayerQuantizer::fit_input(QuantizerState& input, const LayerStatistics& statistics,
                               const std::vector<float>& factors) const {
  const RangeStatistics& seen = factors.empty() ? *statistics.input : *statistics.channels;
  if (seen.count() == 0) fail("layer \"", layer_.name, "\" saw no finite input, so it has no range");
  const RangeMethod method{settings_.activation_range, settings_.percentile};
  const CodeRange codes = CodeRange::of_input(settings_.precision.activations);
  const Interval range =
      factors.empty() ? seen.read().range(0, method, codes) : seen.read().range(factors, method, codes);
  const Bounds bounds = upload_ranges({range}, {}, value_of(layer_.source).device());
  input.set_grid(grid_for(bounds, codes));
  input.lo = method.needs_histogram() ? Tensor() : lasting(as_tensor(bounds.lo));
  input.hi = method.needs_histogram() ? Tensor() : lasting(as_tensor(bounds.hi));
}

void LayerQuantizer::fit_result(const LayerStatistics& statistics) {
  if (settings_.rounds_result) {
    const Interval range = statistics.result->read().range(0, {settings_.activation_range, settings_.percentile}, {});
    const Grid grid = grid_for(upload_ranges({range}, {}, value_of(layer_.source).device()), {});
    state_.result = {frozen_value(grid.scale), frozen_value(grid.zero)};
  }
  const Scheme& scheme = settings_.precision.weights;
  if (!settings_.has_integer_bias() || !statistics.bias.defined() ||
      scheme.granularity() != Scheme::Granularity::channel)
    return;
  // Far below the limit, which leaves room for training. Weights that are so small beside their bias lose nothing.
  constexpr float kBiasUnits = 0x1p24F;
  Tensor finest = state_.input.grid.scale;
  for (const QuantizerState& use : state_.use_inputs) finest = minimum(finest, use.grid.scale);
  const Tensor needed = statistics.bias / (finest * kBiasUnits), least = where(needed <= kLargestScale, needed, 0);
  WeightState& weight = *state_.weight;
  weight.least_scale = lasting(weight.least_scale.defined() ? maximum(weight.least_scale, least) : least);
  weight.packed = nullptr;
}

Grid LayerQuantizer::with_room_for_bias(Grid grid) const {
  const Tensor& least = state_.weight->least_scale;
  if (least.defined()) grid.scale = maximum(grid.scale, reshape(least, grid.scale.shape()));
  return grid;
}

void LayerQuantizer::settle_input_range() {
  if (state_.pending == nullptr) return;
  const AsideScope aside;
  fit_input(state_.input, {state_.pending, nullptr, nullptr}, {});
  state_.pending = nullptr;
}

void LayerQuantizer::round_towards(const Tensor& matrix, Span<InputFactor> inputs, InputMoments* judge) {
  WeightState& weight = *state_.weight;
  Tensor factors = state_.input_factors, target = centred(matrix);
  // Factors can stay aside while columns are rounded, but a rotation cannot. So then all is taken to the kernel's side.
  std::vector<InputFactor> rotated;
  std::optional<InputMoments> rotated_judge;
  if (settings_.rotation != 0) {
    const InputRotation change(layer_.geometry, std::exchange(factors, {}), rotation());
    target = smoothed_and_rotated(matrix);
    inputs = rotated = change.of(inputs);
    if (judge != nullptr && !is_searched(settings_.precision.weights))
      judge = &rotated_judge.emplace(judge->after(change));
  }
  weight.packed = nullptr;
  Tensor bias;
  if (is_searched(settings_.precision.weights)) {
    const RoundedGroups rounded = repair_groups(layer_, settings_, target, factors, inputs);
    weight.chosen = std::make_shared<PackedWeights>(layer_.geometry, rounded.stored.widened(matrix.device()));
    bias = tensor(rounded.bias, {layer_.geometry.rows()}, matrix.device());
    if (judge != nullptr && !judge->has_one_mean) bias = zeros_like(bias);
  } else {
    weight.offset = {};
    if (judge == nullptr)
      weight.quantizer.set_grid(WeightQuantizer(layer_.geometry, settings_).choose(repaired(matrix)));
    const RepairedWeights result =
        repair_rounding(layer_, settings_, target, factors, weight.quantizer.grid, inputs, judge);
    weight.offset = lasting(result.matrix - repaired(layer_.matrix()));
    weight.quantizer.grid.scale = lasting(result.scale);
    bias = result.bias_offset;
  }
  if (settings_.corrects_bias()) state_.bias_offset = lasting(bias);
}

// Those that are held, or else the nearest to the present weights.
std::shared_ptr<const PackedWeights> LayerQuantizer::chosen_codes() const {
  if (state_.weight->chosen != nullptr) return state_.weight->chosen;
  const AsideScope aside;
  const RoundedGroups rounded = repair_groups(layer_, settings_, repaired(finite_matrix()), {}, {});
  return std::make_shared<PackedWeights>(layer_.geometry, rounded.stored.widened(layer_.source.device()));
}

Tensor LayerQuantizer::learned_scales(const Tensor& scales) const {
  const Tensor& step = state_.weight->quantizer.step;
  if (!step.defined()) return scales;
  return scales * apply_one(LearnedScaleOp(), {frozen_ ? step.detach() : step, ones_like(scales)});
}

// The codes stay as they are, so a tape keeps a byte for each weight, and only the scales have a gradient.
Tensor LayerQuantizer::trained_codes() {
  hold_weight_grid();
  const WeightCodes codes = state_.weight->chosen->unpacked();
  const Blocks blocks(codes.codes.shape(), {1, codes.group_size});
  return blocks.join(blocks.split(codes.codes) * reshape(learned_scales(codes.scales), blocks.grid_shape()));
}

void LayerQuantizer::fit(const LayerStatistics& statistics) {
  if (!has_seen_data(statistics, settings_)) fail("layer \"", layer_.name, "\" never saw data");
  const AsideScope aside;
  std::vector<float> factors;
  if (settings_.repairs.smoothing) {
    if (settings_.centred) state_.column_means = lasting(mean(finite_matrix(), 0));
    factors = smoothing_factors(layer_.geometry, settings_, centred(finite_matrix()), statistics);
    state_.input_factors = lasting(tensor(factors, {layer_.geometry.input_channels()}, layer_.source.device()));
  }
  if (settings_.has_static_input()) {
    fit_input(state_.input, statistics, factors);
    for (const LayerStatistics& use : statistics.uses)
      fit_input(state_.use_inputs.emplace_back(), input_peak(use).value_or(0) > 0 ? use : statistics, factors);
  }
  start_weights();
  if (settings_.passes_bytes) fit_result(statistics);
  if (settings_.corrects_bias())
    round_towards(layer_.matrix(), statistics.moments->factors().of_all, statistics.moments.get());
}

Tensor LayerQuantizer::trained_input(QuantizerState& input, const Tensor& x) {
  const InputQuantization rounding = settings_.input_quantization();
  if (!settings_.has_static_input()) return rounded_input(layer_.geometry, rounding, x);
  require_floating(layer_kind_name(layer_.geometry.kind), "x", value_of(x));
  if (x.numel() == 0) return x;
  if (!input.has_grid() || (input.lo.defined() && !input.step.defined() && !frozen_)) {
    const AxisMask axes = first_axes(x.rank());
    if (x.device() != layer_.source.device()) {
      fail("layer \"", layer_.name, "\" is on ", layer_.source.device(), ", but its input is on ", x.device());
    }
    if (RangeMethod{settings_.activation_range}.needs_histogram()) {
      if (state_.pending == nullptr) {
        state_.pending = std::make_shared<RangeStatistics>(RangeStatistics::Options{Distribution::kFineBins});
      }
      state_.pending->observe(value_of(x), axes);
    }
    track_state_range(input, x, axes, rounding.codes, settings_.activation_range);
  }
  return fake_quantized(x, training_grid(input, frozen_), rounding.codes, gradient_for(input, frozen_));
}

Tensor LayerQuantizer::trained_weight(const Tensor& weight, DType dtype, WeightCodes* codes) {
  if (state_.weight == nullptr) return weight;
  state_.weight->packed = nullptr;
  if (is_searched(settings_.precision.weights)) return in_dtype(layer_.geometry.from_matrix(trained_codes()), dtype);
  const WeightQuantizer quantizer(layer_.geometry, settings_);
  const Blocks& blocks = quantizer.blocks();
  const Tensor blocked = blocks.split(repaired(layer_.geometry.to_matrix(in_dtype(weight, DType::f32))));

  QuantizerState& state = state_.weight->quantizer;
  FakeQuantizeOp::Gradient gradient = gradient_for(state, frozen_);
  Grid grid;
  if (weight_grid_is_held() || weight_range_is_tracked()) {
    if (!weight_grid_is_held()) {
      track_state_range(state, blocked, blocks.shared_axes(), quantizer.codes(), Range::moving_average);
    }
    grid = quantizer.pair_safe(blocked, training_grid(state, frozen_));
  } else if (NumberFormat::of(settings_.precision.weights).scales.rule == NumberFormat::ScaleRule::kept_magnitude) {
    if (!state.has_grid()) hold_weight_grid();
    grid = quantizer.follow(blocked, state.grid);
    state.grid.scale.assign(grid.scale);
  } else {
    grid = quantizer.follow(blocked);
    gradient = FakeQuantizeOp::Gradient::whole;
  }
  grid = with_room_for_bias(grid);
  const Tensor rounded = fake_quantized(blocked, grid, quantizer.codes(), gradient);
  if (codes != nullptr) *codes = quantizer.encode(blocked, grid);
  return in_dtype(layer_.geometry.from_matrix(blocks.join(rounded)), dtype);
}

Tensor LayerQuantizer::trained_layer(const LayerCall& call, QuantizerState& range, const Tensor& input) {
  const Tensor x = trained_input(range, input);
  const DType dtype = (layer_.geometry.kind == LayerKind::linear ? x : call.weight).dtype();
  const LayerGeometry geometry = layer_.geometry.with_window_of(call.op);
  InputQuantization rounding = settings_.input_quantization();
  const bool in_integers =
      gains_by_integer_forward(geometry, rounding, settings_.precision.weights, input, call.weight);
  WeightCodes codes;
  const Tensor weight = trained_weight(call.weight, dtype, in_integers ? &codes : nullptr);
  const Tensor bias = bias_plus_offset(call.bias, state_.bias_offset);
  if (!in_integers) return geometry.apply(call.op, x, weight, bias);
  if (settings_.has_static_input()) rounding.grid = range.current_grid();
  return integer_forward(geometry, x, weight, bias, input, rounding, codes);
}

Tensor LayerQuantizer::train(const LayerCall& call, bool result_is_read_as_bytes) {
  const LayerGeometry& geometry = layer_.geometry;
  state_.form = nullptr;
  const std::vector<std::string>& uses = layer_.uses;
  const auto use =
      static_cast<std::size_t>(uses.empty() ? 0 : std::find(uses.begin(), uses.end(), call.use()) - uses.begin());
  QuantizerState& range = use < state_.use_inputs.size() ? state_.use_inputs[use] : state_.input;
  Tensor y = with_input_factors(geometry, call.x, state_.input_factors, state_.column_means, [&](const Tensor& input) {
    return trained_layer(call, range, rotated_input(geometry, input, rotation()));
  });
  if (call.shared != nullptr && layer_.flow.shares_input && range.has_grid() && settings_.reads_bytes()) {
    const Grid grid = range.current_grid();
    call.shared->note(call.x, {grid.scale.detach(), grid.zero});
  }
  if (!state_.result.scale.defined() || result_is_read_as_bytes) return y;
  if (!layer_.flow.rounds_activation) return fake_quantized(y, state_.result, CodeRange());
  if (call.shared != nullptr) call.shared->note_result(y, state_.result);
  return y;
}

void LayerQuantizer::pack_weights() {
  WeightState& weight = *state_.weight;
  if (weight.packed != nullptr && weight.packed_from.matches(layer_.source) &&
      weight.packed_step.matches(weight.quantizer.step)) {
    return;
  }
  const AsideScope aside;
  if (!is_searched(settings_.precision.weights)) {
    const WeightQuantizer quantizer(layer_.geometry, settings_);
    const Tensor matrix = repaired(finite_matrix());
    const Tensor blocked = quantizer.blocks().split(matrix);
    const Grid grid = weight_grid_is_held() || weight_range_is_tracked()
                          ? quantizer.pair_safe(blocked, weight.quantizer.current_grid())
                          : quantizer.choose(matrix);
    weight.packed =
        std::make_shared<PackedWeights>(layer_.geometry, quantizer.encode(blocked, with_room_for_bias(grid)));
  } else if (weight.quantizer.step.defined()) {
    WeightCodes codes = chosen_codes()->unpacked();
    codes.scales = learned_scales(codes.scales);
    if (!is_nested(codes.stored)) codes.scales = clamp(codes.scales, -65504, 65504).to(DType::f16).to(DType::f32);
    weight.packed = std::make_shared<PackedWeights>(layer_.geometry, codes);
  } else {
    weight.packed = chosen_codes();
  }
  weight.packed_from = ValueStamp(layer_.source);
  weight.packed_step = ValueStamp(weight.quantizer.step);
}

const std::shared_ptr<const IntegerForm>& LayerQuantizer::form() {
  if (state_.weight != nullptr) pack_weights();
  const std::shared_ptr<const PackedWeights> packed = state_.weight != nullptr ? state_.weight->packed : nullptr;
  bool is_current = state_.form != nullptr && state_.form->weights == packed;
  for (std::size_t at = 0; is_current && at < state_.form_steps.size(); ++at)
    is_current = state_.form_steps[at].matches((at == 0 ? state_.input : state_.use_inputs[at - 1]).step);
  if (is_current) return state_.form;

  const AsideScope aside;
  settle_input_range();
  const IntegerForm common{layer_.geometry,
                           settings_.input_quantization(),
                           packed,
                           frozen_value(state_.input_factors),
                           frozen_value(state_.bias_offset),
                           frozen_value(state_.column_means)};
  std::vector<ValueStamp> steps;
  const auto form_for = [&](const QuantizerState& input) {
    auto made = std::make_shared<IntegerForm>(common);
    const Grid grid = input.current_grid();
    made->input.grid = {frozen_value(grid.scale), frozen_value(grid.zero)};
    made->result = {frozen_value(state_.result.scale), frozen_value(state_.result.zero)};
    made->rotation = rotation();
    if (settings_.target != Target::torshq) made->set_target(settings_.target);
    steps.emplace_back(input.step);
    return made;
  };
  const std::shared_ptr<IntegerForm> whole = form_for(state_.input);
  for (std::size_t use = 0; use < state_.use_inputs.size(); ++use)
    whole->uses[layer_.uses[use]] = form_for(state_.use_inputs[use]);
  state_.form_steps = std::move(steps);
  return state_.form = whole;
}

}  // namespace torshq::detail
