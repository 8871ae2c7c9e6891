#include "quant/model_state.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "base/text_table.hpp"
#include "graph/form_file.hpp"
#include "ops/shape/creation.hpp"
#include "quant/layer_owners.hpp"
#include "quant/passes/repairs.hpp"
#include "quant/targets/byte_flow.hpp"
#include "quant/targets/constraints.hpp"
#include "quant/weight_quantizer.hpp"
#include "runtime/state_loader.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

void add_step(QuantizerState& state) {
  if (!state.step.defined()) state.step = parameter(zeros_like(state.grid.scale));
}

// What calibration could not see, and so what the model will get wrong when it comes.
void warn_of_gaps(QuantizedLayers& layers) {
  const LayerIndex& index = layers.index;
  std::vector<std::string> silent, untaken, unreached;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    if (layers.slot(layer).saw_only_zeros) silent.push_back(index[layer].name);
    if (index[layer].untaken && !layers.slot(layer).settings.precision.is_float()) untaken.push_back(index[layer].name);
  }
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    if (parameter.sealed && parameter.tensor.rank() > 1 && parameter.fixed_basis == nullptr)
      unreached.push_back(parameter.name);
  }
  if (!silent.empty()) {
    warn("calibrate: these layers saw only zeros, so they have no range that fits other inputs: " +
         quoted_list(silent) + ". Add data that feeds them, or make them dynamic in the recipe");
  }
  if (!untaken.empty()) {
    warn("calibrate: no data took the branch of these layers, so they have dynamic ranges and no repairs: " +
         quoted_list(untaken));
  }
  if (!unreached.empty()) {
    warn("calibrate: these weights stay float, since no data took their branch of the graph: " +
         quoted_list(unreached));
  }
  if (index.size() == 0 && index.unseen().empty() && !layers.attention_calibrated)
    warn("calibrate: the model has no layer to quantize");
}

}  // namespace

LayerSlot& QuantizedLayers::add_slots(std::size_t layer) {
  while (slots_.size() <= layer) {
    const std::size_t next = slots_.size();
    slots_.push_back({LayerSettings::of(recipe, index, next), weight_twin(index, recipe, next)});
  }
  return slots_[layer];
}

bool QuantizedLayers::is_ready(std::size_t layer) {
  const LayerSlot& entry = slot(layer);
  return converted || ((entry.calibrated || !entry.settings.needs_calibration()) &&
                       (entry.state.input.has_grid() || !entry.settings.has_static_input()));
}

void QuantizedLayers::require_ready(std::size_t layer) {
  if (is_ready(layer)) return;
  fail("QuantizedModel: layer \"", index[layer].name, "\" is not calibrated: it never saw data. Call calibrate()",
       slot(layer).settings.repairs.any()         ? ", which also applies its repairs"
       : slot(layer).settings.needs_calibration() ? recipe.byte_activations
                                                        ? ", which byte_activations needs before training too"
                                                        : ", which its target needs before training too"
                                                  : ", or train it");
}

LayerQuantizer QuantizedLayers::quantizer(std::size_t layer) {
  LayerSlot& entry = slot(layer);
  if (entry.settings.needs_calibration()) require_ready(layer);
  LayerQuantizer result(index[layer], entry.settings, entry.state, ranges_frozen);
  if (entry.state.weight != nullptr) return result;
  LayerSlot& owner = slots_[entry.twin];
  LayerQuantizer(index[entry.twin], owner.settings, owner.state, ranges_frozen).start_weights();
  entry.state.weight = owner.state.weight;
  entry.state.input_factors = owner.state.input_factors;
  entry.state.column_means = owner.state.column_means;
  return result;
}

const std::shared_ptr<const IntegerForm>& QuantizedLayers::form(std::size_t layer) {
  if (converted) return slots_[layer].state.form;
  require_ready(layer);
  const ExactScope exact;  // a scale may come from a sum, and must be the same whether eval() or convert() asks first
  const std::size_t reader = byte_reader_of(layer);
  const std::shared_ptr<const IntegerForm> next = reader != LayerIndex::kNone ? quantizer(reader).form() : nullptr;
  const std::shared_ptr<const IntegerForm> own = quantizer(layer).form();
  return slots_[layer].state.form = rounding_for(own, next.get());
}

std::size_t QuantizedLayers::byte_reader_of(std::size_t layer) {
  const std::size_t reader = index[layer].flow.reader;
  const bool joins = slot(layer).settings.rounds_result && reader != LayerIndex::kNone &&
                     slot(reader).settings.reads_bytes() && is_ready(reader);
  return joins ? reader : LayerIndex::kNone;
}

Tensor QuantizedLayers::run(const LayerCall& call, bool training) {
  if (slot(call.layer).settings.precision.is_float()) return {};
  if (!training) return run_layer(form(call.layer), call);
  const bool is_read_as_bytes = byte_reader_of(call.layer) != LayerIndex::kNone;
  return quantizer(call.layer).train(call, is_read_as_bytes);
}

void QuantizedLayers::check_names() {
  if (names_checked_) return;
  for (const auto& entry : recipe.layers) index.require_layer(entry.first, "Recipe");
  for (const auto& entry : recipe.layer_repairs) index.require_layer(entry.first, "Recipe");
  index.attention().require_products(recipe, "Recipe");
  names_checked_ = true;
}

void QuantizedLayers::calibrate(Module& model, const Dataset& data, SharedCalibration* shared) {
  LayerOwners* const owners = shared != nullptr ? &shared->owners : nullptr;
  index.unfold_norms();
  if (!data.empty() && asks_for(recipe, &Repairs::equalization)) equalize_layers(model, index, recipe, data);
  fold_norms(model, index, recipe, data);
  trace_flows(model, index, recipe, data);
  std::vector<LayerStatistics> statistics = gather_statistics(model, index, data, [&](const Layer& layer) {
    return owners == nullptr || owners->owns(layer) ? StatisticsWanted::by(LayerSettings::of(recipe, layer))
                                                    : StatisticsWanted();
  });
  check_names();
  for (std::size_t layer = 0; layer < slots_.size(); ++layer) {  // a branch may have been taken for the first time
    slots_[layer].settings = LayerSettings::of(recipe, index, layer);
    slots_[layer].twin = weight_twin(index, recipe, layer);
  }
  fit(std::move(statistics), owners);
  if (shared != nullptr) shared->exchange(*this, model.device());
  attention_calibrated = index.attention().quantizes_any(recipe);
  if (asks_for(recipe, &Repairs::following)) follow_error(model, *this, data);
  warn_of_gaps(*this);
  if (!std::exchange(has_warned_of_target, true)) warn_of_constraints(recipe, index);
  example = types_of(Feed(model, data).batch(0).inputs);
}

void QuantizedLayers::fit(std::vector<LayerStatistics> statistics, LayerOwners* owners) {
  statistics.resize(index.size());
  const AsideScope aside;
  Tensors learned;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    LayerSlot& entry = slot(layer);
    const LayerStatistics seen = std::move(statistics[layer]);  // and freed before the next
    if (owners != nullptr && !owners->owns(index[layer])) continue;
    // A repaired head fits its own weights, which its embedding then takes.
    const bool has_twin = entry.twin != layer && !entry.settings.changes_weight();
    if (has_twin) entry.state.weight = slots_[entry.twin].state.weight;
    if (entry.settings.precision.is_float() || !has_seen_data(seen, entry.settings)) continue;
    const LayerState earlier = std::exchange(entry.state, {});
    LayerQuantizer fitting(index[layer], entry.settings, entry.state, ranges_frozen);
    if (has_twin) entry.state.weight = earlier.weight;
    fitting.fit(seen);
    entry.calibrated = true;
    entry.saw_only_zeros = entry.settings.has_static_input() && input_peak(seen) == 0.0F;
    if (has_twin) slots_[entry.twin].state.weight = entry.state.weight;
    // An optimizer may hold the steps, so they stay the same parameters.
    if (earlier.input.step.defined()) learned.push_back(entry.state.input.step = earlier.input.step);
    for (std::size_t use = 0; use < std::min(earlier.use_inputs.size(), entry.state.use_inputs.size()); ++use) {
      if (earlier.use_inputs[use].step.defined())
        learned.push_back(entry.state.use_inputs[use].step = earlier.use_inputs[use].step);
    }
    if (!has_twin && earlier.weight != nullptr && earlier.weight->quantizer.step.defined()) {
      fitting.hold_weight_grid();
      learned.push_back(entry.state.weight->quantizer.step = earlier.weight->quantizer.step);
    }
  }
  for (const Tensor& step : learned) rebind(step, lasting(zeros_like(step)));
  share_repairs();
}

void QuantizedLayers::share_repairs() {
  for (std::size_t table = 0; table < index.size(); ++table) {
    const std::size_t head = weight_repairer(index, recipe, table);
    if (head == table || !slots_[head].calibrated) continue;
    LayerState& state = slots_[table].state = {};
    state.weight = slots_[head].state.weight;
    state.input_factors = slots_[head].state.input_factors;
    state.column_means = slots_[head].state.column_means;
  }
}

std::vector<std::string> QuantizedLayers::lacking_data() {
  std::vector<std::string> lacking;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    if (!is_ready(layer)) lacking.push_back(index[layer].name);
  }
  for (const std::string& name : index.unseen()) {
    if (!recipe.precision_of(name).is_float()) lacking.push_back(name);
  }
  return lacking;
}

void QuantizedLayers::require_complete(const char* asker) {
  if (const std::vector<std::string> lacking = lacking_data(); !lacking.empty()) {
    fail(asker, ": these layers never saw data: ", quoted_list(lacking),
         ". Call calibrate() with data that reaches them, or make them float32 in the recipe");
  }
  check_names();
}

void QuantizedLayers::learn_steps(bool weights, bool activations) {
  require_complete("learn_steps");
  const AsideScope aside;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    LayerQuantizer holding = quantizer(layer);
    LayerState& state = slots_[layer].state;
    if (weights && state.weight != nullptr) {
      holding.hold_weight_grid();
      Tensor& step = state.weight->quantizer.step;
      if (state.weight->chosen != nullptr && !step.defined())
        step = parameter(zeros_like(state.weight->chosen->unpacked().scales));
      add_step(state.weight->quantizer);
    }
    if (activations && state.input.has_grid()) {
      holding.settle_input_range();
      add_step(state.input);
      for (QuantizerState& use : state.use_inputs) add_step(use);
    }
  }
}

void QuantizedLayers::drop_caches() {
  for (LayerSlot& entry : slots_) {
    entry.state.form = nullptr;
    if (entry.state.weight != nullptr) entry.state.weight->packed = nullptr;
  }
}

void QuantizedLayers::freeze_ranges(bool frozen) {
  if (frozen == ranges_frozen) return;
  for (std::size_t layer = 0; frozen && layer < slots_.size(); ++layer) {
    LayerQuantizer holding(index[layer], slots_[layer].settings, slots_[layer].state);
    holding.hold_weight_grid();
    holding.settle_input_range();
  }
  ranges_frozen = frozen;
  drop_caches();
}

void QuantizedLayers::convert() {
  require_complete("convert");
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    if (!slot(layer).settings.precision.is_float()) form(layer);
  }
  for (LayerSlot& entry : slots_) entry.state.form = std::exchange(entry.state, {}).form;
  converted = true;
}

void QuantizedLayers::move_to(Device device) {
  if (!converted) drop_caches();
  for (std::size_t layer = 0; layer < slots_.size(); ++layer) {
    LayerState& state = slots_[layer].state;
    if (state.weight != nullptr && state.weight->chosen != nullptr)
      state.weight->chosen = state.weight->chosen->to(device);
    if (state.form != nullptr) {
      const std::size_t twin = slots_[layer].twin;
      state.form = twin == layer ? state.form->to(device) : state.form->to(device, slots_[twin].state.form->weights);
    }
  }
  for (const Tensor& tensor : state_tensors()) rebind(tensor, settled(tensor, tensor.dtype(), device));
}

Tensors QuantizedLayers::state_tensors() const {
  Tensors found;
  const auto add = [&](const QuantizerState& state) {
    found.insert(found.end(), {state.grid.scale, state.grid.zero, state.lo, state.hi});
  };
  for (const LayerSlot& entry : slots_) {
    add(entry.state.input);
    for (const QuantizerState& use : entry.state.use_inputs) add(use);
    found.insert(found.end(), {entry.state.input_factors, entry.state.column_means, entry.state.bias_offset,
                               entry.state.result.scale, entry.state.result.zero});
    if (entry.state.weight == nullptr) continue;
    add(entry.state.weight->quantizer);
    found.insert(found.end(), {entry.state.weight->offset, entry.state.weight->least_scale});
  }
  found.erase(std::remove_if(found.begin(), found.end(), [](const Tensor& tensor) { return !tensor.defined(); }),
              found.end());
  return found;
}

NamedTensors QuantizedLayers::steps() {
  NamedTensors found;
  for (std::size_t layer = 0; layer < slots_.size(); ++layer) {
    const LayerState& state = slots_[layer].state;
    if (state.weight != nullptr && slots_[layer].twin == layer && state.weight->quantizer.step.defined()) {
      found.emplace_back(index[layer].name + "/weight_step", state.weight->quantizer.step);
    }
    if (state.input.step.defined()) found.emplace_back(index[layer].name + "/input_step", state.input.step);
    for (std::size_t use = 0; use < state.use_inputs.size(); ++use) {
      const Tensor& step = state.use_inputs[use].step;
      if (step.defined()) found.emplace_back(index[layer].name_in(index[layer].uses[use]) + "/input_step", step);
    }
  }
  return found;
}

QuantizedLayerInfo QuantizedLayers::info(std::size_t layer) {
  const Layer& known = index[layer];
  const LayerSettings settings = slot(layer).settings;
  QuantizedLayerInfo result{known.name,
                            recipe.precision_of(known.name),
                            settings.repairs,
                            known.geometry.weight_shape,
                            layer_bytes(index, recipe, layer),
                            {},
                            {}};
  result.precision = precision_for(settings.target, result.precision, known).precision;
  result.precision.dynamic = result.precision.dynamic || settings.precision.dynamic;
  if (known.untaken) result.precision = settings.precision;
  if (settings.precision.is_float() || !is_ready(layer)) return result;
  const AsideScope aside;
  const IntegerForm& shipped = *form(layer);
  if (shipped.weights != nullptr)
    result.weights = WeightQuantizer(known.geometry, settings).qparams(shipped.weights->unpacked());
  if (settings.has_static_input()) result.activations = qparams_of(shipped.input.grid, shipped.input.codes, {});
  return result;
}

std::vector<QuantizedLayerInfo> QuantizedLayers::given_info() const {
  std::vector<QuantizedLayerInfo> all;
  std::vector<const PackedWeights*> counted;
  for (const LayerUse& use : index.given()) {
    const IntegerForm& form = *use.form;
    const InputQuantization& input = form.input;
    const Scheme scheme = form.weights != nullptr ? form.weights->stored_scheme() : Scheme::float32();
    QuantizedLayerInfo info{use.name,
                            {scheme, input.scheme(), input.mode >= InputQuantization::Mode::dynamic},
                            {},
                            form.geometry.weight_shape,
                            stored_form_bytes(form, counted),
                            {},
                            {}};
    if (form.weights != nullptr)
      info.weights = WeightQuantizer(form.geometry, {info.precision, {}}).qparams(form.weights->unpacked());
    if (input.mode == InputQuantization::Mode::fixed) info.activations = qparams_of(input.grid, input.codes, {});
    all.push_back(std::move(info));
  }
  return all;
}

std::vector<FloatWeight> float_weights_in(const LayerIndex& index) {
  constexpr std::size_t kLeastConstant = 4096;  // bytes; below that come masks, means and shifts
  std::vector<FloatWeight> found;
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    if (!parameter.layers.empty() || parameter.tensor.rank() < 2) continue;
    std::string reason = "not the weight of a linear, matmul, convolution or embedding op";
    if (!parameter.other_use) reason = "no op has read it yet";
    if (parameter.sealed) reason = "no layer that calibration ran has it as its weight";
    if (parameter.fixed_basis != nullptr) {
      reason = text(parameter.fixed_basis, ", which was never learned");
      if (!parameter.refused_layer.empty()) reason += "; a recipe may name it as \"" + parameter.refused_layer + '"';
    }
    found.push_back({parameter.name, parameter.tensor.shape(), stored_bytes(parameter.tensor), reason});
  }
  for (const auto& [name, tensor] : index.constants()) {
    if (tensor.rank() > 1 && is_floating(tensor.dtype()) && stored_bytes(tensor) >= kLeastConstant)
      found.push_back({name, tensor.shape(), stored_bytes(tensor), "not a parameter"});
  }
  return found;
}

std::string QuantizedLayers::summary() {
  std::vector<TextRow> rows = {{"layer", "kind", "weight", "precision", "bytes", "notes"}};
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    const Layer& known = index[layer];
    const LayerSlot& entry = slot(layer);
    std::string notes;
    const auto note = [&](const std::string& words) { notes += (notes.empty() ? "" : "; ") + words; };
    if (entry.settings.precision.weights.is_float()) {
      note("float by the recipe");
    } else if (stays_float(index, recipe, known.parameter)) {
      note("its float weight is kept too, for another use");
    }
    if (entry.twin != layer) note("shares the codes of \"" + index[entry.twin].name + "\"");
    if (entry.settings.has_static_input() && !known.uses.empty())
      note(text("a range for each of ", known.uses.size(), " uses"));
    if (entry.settings.repairs.any()) note(entry.settings.repairs.name());
    if (known.flow.norm_bias.defined()) note("its batch norm is folded in");
    if (recipe.byte_activations && entry.settings.rounds_result) note("its result is rounded to bytes");
    if (known.untaken) note("calibration never took its branch");
    if (entry.saw_only_zeros) note("its range saw only zeros");
    if (!is_ready(layer)) note("not calibrated");
    Precision shown = entry.settings.precision;
    shown.pair_safe = precision_for(entry.settings.target, recipe.precision_of(known.name), known).precision.pair_safe;
    rows.push_back({known.name.empty() ? "(the model)" : known.name, layer_kind_name(known.geometry.kind),
                    known.geometry.weight_shape.str(), shown.name(), byte_count(layer_bytes(index, recipe, layer)),
                    notes});
  }
  std::size_t small_bytes = index.buffer_bytes();
  std::size_t float_bytes = index.buffer_bytes();
  std::vector<const PackedWeights*> counted;
  for (const QuantizedLayerInfo& info : given_info()) {
    const IntegerForm& form = *index.given()[rows.size() - 1 - index.size()].form;
    rows.push_back({info.name, layer_kind_name(form.geometry.kind), info.weight_shape.str(), info.precision.name(),
                    byte_count(info.bytes), "came quantized"});
    small_bytes -= info.bytes;
    float_bytes -= info.bytes;
    if (form.weights == nullptr || std::count(counted.begin(), counted.end(), form.weights.get()) != 0) continue;
    counted.push_back(form.weights.get());
    float_bytes += static_cast<std::size_t>(info.weight_shape.numel()) * sizeof(float);
  }
  for (const auto& [product, precision] : index.attention().precisions(recipe)) {
    if (!recipe.attention.empty() || !precision.is_float())
      rows.push_back({product, "attention", "", precision.name(), "", ""});
  }
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    float_bytes += stored_bytes(parameter.tensor);
    if (parameter.layers.empty()) small_bytes += stored_bytes(parameter.tensor);
  }
  for (const FloatWeight& weight : float_weights_in(index)) {
    rows.push_back(
        {weight.name, "", weight.shape.str(), "float32", byte_count(weight.bytes), "float: " + weight.reason});
    small_bytes -= weight.bytes;
  }
  rows.push_back({"(the rest)", "", "", "float32", byte_count(small_bytes), "biases, norms and buffers"});
  const std::size_t total = model_bytes(index, recipe);
  const double ratio = static_cast<double>(float_bytes) / static_cast<double>(std::max<std::size_t>(total, 1));
  rows.push_back(
      {"total", "", "", "", byte_count(total), text(fixed(ratio, 1), "x smaller than ", byte_count(float_bytes))});
  return text_table(rows, "llllrl");
}

}  // namespace torshq::detail
