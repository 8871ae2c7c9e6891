#include "quant/state_file.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/bytes.hpp"
#include "formats/number_format.hpp"
#include "graph/model_file.hpp"
#include "ops/shape/creation.hpp"
#include "quant/recipe_json.hpp"
#include "quant/weight_quantizer.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The manifest's names for a convolution's pairs of numbers.
template <class Conv, class Visit>
void for_each_window_pair(Conv& conv, const Visit& visit) {
  visit("size", conv.window.size);
  visit("stride", conv.window.stride);
  visit("padding", conv.window.padding);
  visit("far_padding", conv.far_padding);
  visit("dilation", conv.window.dilation);
}

Json layer_entry(const LayerIndex& index, std::size_t number, const LayerSlot& slot) {
  const Layer& layer = index[number];
  Json entry = Json::object();
  entry.add("name", layer.name).add("kind", layer_kind_name(layer.geometry.kind));
  entry.add("module", index.path_of(layer.module)).add("parameter", index.parameters()[layer.parameter].name);
  entry.add("parameter_shape", Json::array_of(layer.source.shape()));
  entry.add("shape", Json::array_of(layer.view.shape)).add("strides", Json::array_of(layer.view.strides));
  entry.add("offset", layer.view.offset).add("calibrated", slot.calibrated);
  if (slot.twin != number) entry.add("codes_of", index[slot.twin].name);
  if (layer.untaken) entry.add("untaken", true);
  if (!layer.uses.empty()) entry.add("uses", Json::array_of(layer.uses));
  const LayerFlow& flow = layer.flow;
  if (flow.norm_bias.defined()) entry.add("norm_bias", index.parameters()[index.parameter_of(flow.norm_bias)].name);
  if (flow.rounds_result) entry.add("rounds_result", true);
  if (flow.reader != LayerIndex::kNone) entry.add("result_for", index[flow.reader].name);
  if (flow.rounds_activation) entry.add("rounds_activation", true);
  if (flow.shares_input) entry.add("shares_input", true);
  if (!layer.geometry.slides()) return entry;
  if (layer.geometry.kind == LayerKind::conv_transpose)
    entry.add("output_padding", Json::array_of(layer.geometry.output_padding));
  for_each_window_pair(layer.geometry.conv,
                       [&](const char* key, const auto& pair) { entry.add(key, Json::array_of(pair)); });
  return entry.add("groups", layer.geometry.conv.groups);
}

LayerKind layer_kind_named(const std::string& name) {
  for (int kind = 0; kind <= static_cast<int>(LayerKind::conv_transpose); ++kind) {
    if (name == layer_kind_name(static_cast<LayerKind>(kind))) return static_cast<LayerKind>(kind);
  }
  fail_on_input(excerpt(name), " is not a kind of layer");
}

// A window that is not the op's own is never used, so its numbers need no checks.
void restore_layer_entry(LayerIndex& index, const Json& entry) {
  const std::string& name = entry.at("name").as_string("name");
  const ErrorSubject subject("layer " + excerpt(name));
  const Layout view{shape_member(entry, "shape"), shape_member(entry, "strides"),
                    entry.at("offset").as_int64("offset")};
  LayerGeometry geometry{layer_kind_named(entry.at("kind").as_string("kind")), view.shape};
  const auto read_pair = [&](const char* key, auto& pair) {
    const std::vector<Json>& numbers = entry.at(key).as_array(key);
    if (numbers.size() != 2) fail_on_input(key, " must have 2 numbers");
    for (std::size_t axis = 0; axis < 2; ++axis) pair[axis] = numbers[axis].as_int(key);
  };
  if (geometry.slides()) {
    for_each_window_pair(geometry.conv, read_pair);
    geometry.conv.groups = entry.at("groups").as_int("groups");
  }
  if (geometry.kind == LayerKind::conv_transpose) read_pair("output_padding", geometry.output_padding);
  index.restore(name, geometry, entry.at("module").as_string("module"), entry.at("parameter").as_string("parameter"),
                view);
  std::vector<std::string> uses;
  for (const Json& use : list_member(entry, "uses")) uses.push_back(use.as_string("a use"));
  index.set_uses(index.size() - 1, std::move(uses));
  if (const Json* untaken = entry.find("untaken")) index.set_untaken(index.size() - 1, untaken->as_bool("untaken"));
  const Shape saved = shape_member(entry, "parameter_shape");
  const Shape own = index[index.size() - 1].source.shape();
  if (saved != own) fail_on_input("its parameter had shape ", saved, ", but this model's has shape ", own);
}

// Once every layer is there.
void restore_flow(LayerIndex& index, std::size_t layer, const Json& entry) {
  const ErrorSubject subject("layer " + excerpt(index[layer].name));
  if (index[layer].geometry.kind != LayerKind::convolution) return;
  LayerFlow& flow = index.flow_of(layer);
  if (const Json* name = entry.find("norm_bias"))
    flow.norm_bias = index.parameters()[index.parameter_named(name->as_string("norm_bias"))].tensor;
  if (const Json* flag = entry.find("rounds_result")) flow.rounds_result = flag->as_bool("rounds_result");
  if (const Json* flag = entry.find("rounds_activation")) flow.rounds_activation = flag->as_bool("rounds_activation");
  if (const Json* flag = entry.find("shares_input")) flow.shares_input = flag->as_bool("shares_input");
  if (const Json* name = entry.find("result_for")) {
    flow.reader = index.find(name->as_string("result_for"));
    if (flow.reader == LayerIndex::kNone) fail_on_input("its result is for a layer that is not listed");
  }
}

void write_quantizer(FormWriter& out, const std::string& of, const QuantizerState& state) {
  out.put_grid(of, state.grid, DType::u8);
  out.put(of + "lo", state.lo);
  out.put(of + "hi", state.hi);
  out.put(of + "step", state.step);
}

void write_training_state(FormWriter& out, const std::string& prefix, const LayerState& state, bool with_weights) {
  write_quantizer(out, prefix + "input_", state.input);
  out.put(prefix + "input_factors", state.input_factors);
  out.put(prefix + "column_means", state.column_means);
  out.put(prefix + "bias_offset", state.bias_offset);
  out.put_grid(prefix + "result_", state.result, DType::u8);
  if (state.weight == nullptr || !with_weights) return;
  write_quantizer(out, prefix + "weight_", state.weight->quantizer);
  out.put(prefix + "weight_offset", state.weight->offset);
  out.put(prefix + "weight_least_scale", state.weight->least_scale);
  if (state.weight->chosen != nullptr) out.write_codes(prefix, *state.weight->chosen);
}

FormOutline outline_of(const LayerGeometry& geometry, const LayerSettings& settings) {
  const Scheme& scheme = settings.precision.weights;
  return {geometry,
          settings.input_quantization(),
          scheme.is_float() ? 0 : scheme.bits(),
          scheme.group_size(),
          is_searched(scheme) ? scheme : Scheme::float32(),
          settings.target,
          settings.rotation};
}

QuantizerState read_quantizer(FormReader& in, const std::string& of, const Shape& shape, const CodeRange& codes,
                              bool required) {
  QuantizerState state;
  if (!required && !in.has(of + "scale")) return state;
  state.grid = in.grid(of, shape, codes);
  if (in.has(of + "lo")) {
    state.lo = in.required(of + "lo", shape, -FormReader::kLargest, 0);
    state.hi = in.required(of + "hi", shape, 0);
  }
  if (in.has(of + "step")) state.step = parameter(in.required(of + "step", shape));
  return state;
}

// Those that the recipe calls for must be there. Every layer's slot must exist.
LayerState read_repairs(FormReader& in, QuantizedLayers& layers, std::size_t layer, const std::string& prefix) {
  const LayerGeometry& geometry = layers.index[layer].geometry;
  const LayerSlot& repairer = layers.slot(weight_repairer(layers.index, layers.recipe, layer));
  LayerState state;
  if (!layers.converted && !repairer.calibrated) return state;
  if (repairer.settings.repairs.smoothing) {
    state.input_factors = in.required(prefix + "input_factors", {geometry.input_channels()}, kSmallestScale / 2);
  }
  if (repairer.settings.centred) state.column_means = in.required(prefix + "column_means", {geometry.depth()});
  if (layers.slot(layer).settings.corrects_bias())
    state.bias_offset = in.required(prefix + "bias_offset", {geometry.rows()});
  return state;
}

LayerState read_training_state(FormReader& in, QuantizedLayers& layers, std::size_t layer, const std::string& root) {
  const LayerGeometry& geometry = layers.index[layer].geometry;
  const LayerSlot& slot = layers.slot(layer);
  const std::string prefix = root + layers.index[layer].name + "/";
  LayerState state = read_repairs(in, layers, layer, prefix);
  if (slot.settings.has_static_input()) {
    state.input = read_quantizer(in, prefix + "input_", {}, slot.settings.input_quantization().codes, slot.calibrated);
    for (const std::string& use : slot.calibrated ? layers.index[layer].uses : std::vector<std::string>()) {
      const std::string of_use = root + layers.index[layer].name_in(use) + "/input_";
      state.use_inputs.push_back(read_quantizer(in, of_use, {}, slot.settings.input_quantization().codes, true));
    }
  }
  if (slot.settings.rounds_result && slot.calibrated) state.result = in.grid(prefix + "result_", {}, CodeRange());
  if (slot.twin != layer) state.weight = layers.slot(slot.twin).state.weight;
  if (slot.settings.precision.weights.is_float() || slot.twin != layer) return state;
  const WeightQuantizer quantizer(geometry, slot.settings);
  const LayerSlot& repairer = layers.slot(weight_repairer(layers.index, layers.recipe, layer));
  const bool repaired = repairer.calibrated && repairer.settings.corrects_bias();
  WeightState weight;
  if (is_searched(slot.settings.precision.weights)) {
    if (!repaired && !in.has(prefix + "codes")) return state;
    weight.chosen = in.read_codes(outline_of(geometry, slot.settings), prefix);
    if (in.has(prefix + "weight_step"))
      weight.quantizer.step = parameter(in.required(prefix + "weight_step", quantizer.scales_shape()));
    state.weight = std::make_shared<WeightState>(weight);
    return state;
  }
  weight.quantizer =
      read_quantizer(in, prefix + "weight_", quantizer.blocks().grid_shape(), quantizer.codes(), repaired);
  if (repaired ||
      (repairer.settings.repairs.following && weight.quantizer.has_grid() && in.has(prefix + "weight_offset")))
    weight.offset = in.required(prefix + "weight_offset", {geometry.rows(), geometry.depth()});
  weight.least_scale = in.optional(prefix + "weight_least_scale", {geometry.rows()}, 0);
  if (weight.quantizer.has_grid() || weight.least_scale.defined()) state.weight = std::make_shared<WeightState>(weight);
  return state;
}

std::shared_ptr<const IntegerForm> read_form(FormReader& in, QuantizedLayers& layers, std::size_t layer,
                                             const std::string& prefix) {
  const LayerGeometry& geometry = layers.index[layer].geometry;
  const LayerSlot& slot = layers.slot(layer);
  const Scheme& scheme = slot.settings.precision.weights;
  const std::string own = prefix + layers.index[layer].name + "/",
                    of_codes = prefix + layers.index[slot.twin].name + "/";
  read_repairs(in, layers, layer, own);
  if (!scheme.is_float() && !is_searched(scheme)) {
    const WeightQuantizer quantizer(geometry, slot.settings);
    in.required(of_codes + "weight_scale", quantizer.scales_shape());
    if (quantizer.codes().affine)
      in.required(of_codes + "weight_zero_point", quantizer.scales_shape(), -128, 127, DType::i8);
  }
  const FormOutline outline = outline_of(geometry, slot.settings);
  const auto form = std::make_shared<IntegerForm>(*in.read(outline, own, of_codes));
  for (const std::string& use :
       slot.settings.has_static_input() ? layers.index[layer].uses : std::vector<std::string>()) {
    const std::string of_use = prefix + layers.index[layer].name_in(use) + "/";
    read_repairs(in, layers, layer, of_use);
    form->uses[use] = in.read(outline, of_use, of_codes);
  }
  return form;
}

// The largest first, while little else is in memory: for a moment its codes are there twice.
void load_forms(FormReader& in, QuantizedLayers& layers, const std::string& prefix) {
  const LayerIndex& index = layers.index;
  std::vector<std::size_t> order(index.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::pair(-index[a].view.numel(), a) < std::pair(-index[b].view.numel(), b);
  });
  for (const std::size_t layer : order) {
    if (!layers.slot(layer).settings.precision.is_float())
      layers.slot(layer).state.form = read_form(in, layers, layer, prefix);
  }
}

}  // namespace

std::string save_layers(QuantizedLayers& layers, const std::string& prefix, FormWriter& out, int version) {
  const AsideScope aside;
  const LayerIndex& index = layers.index;
  Json entries = Json::array();
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    LayerSlot& slot = layers.slot(layer);
    entries.push(layer_entry(index, layer, slot));
    const std::string own = prefix + index[layer].name + "/";
    if (!layers.converted) {
      LayerQuantizer(index[layer], slot.settings, slot.state).settle_input_range();
      write_training_state(out, own, slot.state, slot.twin == layer);
      for (std::size_t use = 0; use < slot.state.use_inputs.size(); ++use)
        write_quantizer(out, prefix + index[layer].name_in(index[layer].uses[use]) + "/input_",
                        slot.state.use_inputs[use]);
    } else if (slot.state.form != nullptr) {
      out.write(own, *slot.state.form);
      for (const auto& [use, form] : slot.state.form->uses) out.write(prefix + index[layer].name_in(use) + "/", *form);
    }
  }
  Json read_as_float = Json::array();
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    if (parameter.other_use) read_as_float.push(parameter.name);
  }
  Json manifest = Json::object();
  manifest.add("format_version", version).add("converted", layers.converted);
  manifest.add("ranges_frozen", layers.ranges_frozen).add("batch_norm_frozen", layers.batch_norm_frozen);
  manifest.add("recipe", json_of(layers.recipe)).add("layers", std::move(entries));
  if (!layers.recipe.attention.empty()) manifest.add("attention", Json::array_of(index.attention().products()));
  if (layers.float_checksum) manifest.add("float_checksum", *layers.float_checksum);
  Json example = Json::array();
  for (const ValueType& input : layers.example)
    example.push(Json::object().add("dtype", dtype_name(input.dtype)).add("shape", Json::array_of(input.shape)));
  manifest.add("example", std::move(example));
  return manifest.add("read_as_float", std::move(read_as_float)).dump();
}

QuantizedLayers load_layers(const Json& manifest, LayerIndex index, Device device, const std::string& prefix,
                            StateLoader& loader, FunctionRef<void()> consumed) {
  format_version_of(manifest);
  const std::vector<Json>& entries = manifest.at("layers").as_array("layers");
  for (const Json& entry : entries) restore_layer_entry(index, entry);
  for (std::size_t layer = 0; layer < entries.size(); ++layer) restore_flow(index, layer, entries[layer]);
  for (const Json& name : manifest.at("read_as_float").as_array("read_as_float")) {
    index.restore_other_use(name.as_string("a parameter's name"));
  }
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    const bool is_unknown = parameter.layers.empty() && loader.given().count(prefix + parameter.name) == 0;
    if (is_unknown && handle_of(parameter.tensor).may_be_unsaved) index.restore_other_use(parameter.name);
  }
  for (const Json& product : list_member(manifest, "attention")) index.attention().note(product.as_string("a product"));
  QuantizedLayers layers(recipe_from(manifest.at("recipe")), std::move(index));
  layers.index.note_names(layers.recipe);
  require_runnable(layers.recipe, ErrorSubject::prefix() + "the recipe");
  layers.converted = manifest.at("converted").as_bool("converted");
  layers.ranges_frozen = manifest.at("ranges_frozen").as_bool("ranges_frozen");
  layers.batch_norm_frozen = manifest.at("batch_norm_frozen").as_bool("batch_norm_frozen");
  if (const Json* checksum = manifest.find("float_checksum"))
    layers.float_checksum = static_cast<std::uint32_t>(checksum->as_uint64("float_checksum"));
  for (const Json& input : list_member(manifest, "example"))
    layers.example.push_back({shape_member(input, "shape"), dtype_member(input)});

  const AsideScope aside;
  for (std::size_t layer = 0; layer < entries.size(); ++layer) {
    layers.slot(layer).calibrated = entries[layer].at("calibrated").as_bool("calibrated");
  }
  FormReader in(loader.given(), device, consumed);
  for (std::size_t layer = 0; !layers.converted && layer < entries.size(); ++layer) {
    layers.slot(layer).state = read_training_state(in, layers, layer, prefix);
  }
  if (layers.converted) load_forms(in, layers, prefix);
  for (const std::string& name : in.taken) loader.take(name);
  return layers;
}

}  // namespace torshq::detail
