#include "quant/layer_settings.hpp"

#include <algorithm>

#include "formats/number_format.hpp"
#include "formats/rotation.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/targets/byte_flow.hpp"
#include "quant/targets/constraints.hpp"

namespace torshq::detail {
namespace {

// Two layers with the same one have the same matrix.
Layout matrix_view_of(const Layer& layer) {
  const bool transposed = layer.geometry.kind == LayerKind::matmul && layer.view.rank() == 2;
  return transposed ? layer.view.permuted({1, 0}) : layer.view;
}

bool is_table(const Layer& layer) { return layer.geometry.kind == LayerKind::embedding; }

// Of two layers of one parameter, before any repairs.
bool have_same_codes(const Recipe& recipe, const Layer& ours, const Layer& theirs) {
  const Precision our = LayerSettings::of(recipe, ours).precision;
  const Precision their = LayerSettings::of(recipe, theirs).precision;
  const bool same_kernel_matrix = theirs.geometry.kind == ours.geometry.kind
                                      ? theirs.geometry.groups() == ours.geometry.groups()
                                      : ours.view.rank() == 2;
  return !our.weights.is_float() && same_kernel_matrix && matrix_view_of(theirs) == matrix_view_of(ours) &&
         their.weights == our.weights && their.pair_safe == our.pair_safe;
}

// The parameter's first layer that is no embedding, if it has repairs and the codes of an embedding before it.
std::size_t tied_head(const LayerIndex& index, const Recipe& recipe, std::size_t parameter) {
  const std::vector<std::size_t>& layers = index.parameters()[parameter].layers;
  const auto head = std::find_if(layers.begin(), layers.end(), [&](std::size_t at) { return !is_table(index[at]); });
  if (head == layers.end() || !LayerSettings::of(recipe, index[*head]).changes_weight()) return LayerIndex::kNone;
  const auto shares = [&](std::size_t table) { return have_same_codes(recipe, index[*head], index[table]); };
  return std::any_of(layers.begin(), head, shares) ? *head : LayerIndex::kNone;
}

void require_storable_weights(const Scheme& weights, const std::string& whose) {
  if (!weights.is_float() && weights.bits() > 8)
    fail(whose, ": weights cannot be ", weights.name(), ", since only inputs may have more than 8 bits");
}

void require_runnable_input(const Precision& precision, const std::string& whose) {
  require_storable_weights(precision.weights, whose);
  const Scheme& input = precision.activations;
  if (NumberFormat::of(input).kernels.input) return;
  fail(whose, ": activations cannot be ", input.name(),
       ", since an integer product takes one scale for its input and needs a code for 0; they can be float32, "
       "per_tensor_affine, or per_tensor_symmetric from 2 bits, and `dynamic` gives each row its own scale");
}

}  // namespace

bool asks_for(const Recipe& recipe, bool Repairs::*repair) {
  return recipe.repairs.*repair || std::any_of(recipe.layer_repairs.begin(), recipe.layer_repairs.end(),
                                               [&](const auto& entry) { return entry.second.*repair; });
}

void require_runnable(const Recipe& recipe, const std::string& asker) {
  require_runnable_input(recipe.others, asker);
  for (const auto& [name, precision] : recipe.layers)
    require_runnable_input(precision, text(asker, ": layer \"", name, "\""));
  require_runnable_attention(recipe, asker);
  require_percentile(asker.c_str(), recipe.percentile);
  if (target_of(recipe) != Target::torshq && asks_for(recipe, &Repairs::rotation))
    fail(asker, ": the repair \"rotation\" cannot be made for ", target_name(target_of(recipe)),
         ", but only for torshq");
  if (target_of(recipe) != Target::torshq && recipe.byte_activations)
    fail(asker, ": byte_activations is only for torshq; ", target_name(target_of(recipe)), " has rules of its own");
  for (const auto& [name, precision] : recipe.attention) {
    if (!precision.is_float() && target_of(recipe) != Target::torshq)
      fail(asker, ": attention \"", name, "\" cannot be quantized for ", target_name(target_of(recipe)),
           ", but only for torshq");
  }
}

InputQuantization LayerSettings::input_quantization() const {
  if (precision.activations.is_float()) return {};
  using Mode = InputQuantization::Mode;
  InputQuantization input{precision.dynamic ? Mode::dynamic : Mode::fixed, CodeRange::of_input(precision.activations)};
  if (target == Target::tensorrt) input.codes.lo = 0;  // it saturates at -128, and would not fuse a Clip
  if (target == Target::onnxruntime && precision.dynamic) {
    input.group_size = precision.weights.group_size();
    input.mode = input.group_size != 0 ? Mode::groups : Mode::whole;
  }
  return input;
}

LayerSettings LayerSettings::of(const Recipe& recipe, const Layer& layer) {
  LayerSettings settings{recipe.precision_of(layer.name), recipe.repairs_of(layer.name), recipe.weight_range,
                         recipe.activation_range, recipe.percentile};
  Precision& precision = settings.precision;
  const bool embedding = layer.geometry.kind == LayerKind::embedding;
  // ONNX cannot hold a dynamic range for a convolution over three axes.
  require_storable_weights(precision.weights, layer.name);
  if (embedding || (layer.untaken && layer.source.rank() > 4)) precision.activations = Scheme::float32();
  precision.dynamic = precision.dynamic || layer.untaken;
  if (embedding || layer.untaken || precision.weights.is_float()) settings.repairs = {};
  if (settings.repairs.rotation && !layer.is_recurrent && !layer.slides_over_volume())
    settings.rotation = rotation_size(layer.geometry);
  settings.repairs.rotation = settings.rotation != 0;
  precision.dynamic = precision.dynamic || settings.repairs.rotation;
  require_runnable_input(precision, "layer \"" + layer.name + "\"");
  require_percentile("Recipe", recipe.percentile);
  settings.target = target_of(recipe);
  precision = precision_for(settings.target, precision, layer).precision;
  const bool is_finer = recipe.byte_activations && precision.activations.bits() > 8;
  settings.passes_bytes = detail::passes_bytes(recipe) && settings.has_static_input() && !is_finer;
  settings.rounds_result = settings.passes_bytes && layer.flow.rounds_result;
  precision.dynamic = precision.dynamic && !precision.activations.is_float();
  precision.pair_safe = precision.pair_safe && can_be_pair_safe(precision.weights);
  return settings;
}

LayerSettings LayerSettings::of(const Recipe& recipe, const LayerIndex& index, std::size_t layer) {
  LayerSettings settings = of(recipe, index[layer]);
  if (!settings.changes_weight() || tied_head(index, recipe, index[layer].parameter) != layer) return settings;
  settings.centred = settings.repairs.smoothing && index[layer].geometry.kind != LayerKind::matmul_left;
  settings.repairs.rotation = false;  // an embedding reads the rows as they are
  settings.rotation = 0;
  return settings;
}

std::vector<std::size_t> tied_layers(const LayerIndex& index, std::size_t layer) {
  std::vector<std::size_t> tied;
  for (const std::size_t other : index.parameters()[index[layer].parameter].layers) {
    if (matrix_view_of(index[other]) == matrix_view_of(index[layer])) tied.push_back(other);
  }
  return tied;
}

std::size_t weight_twin(const LayerIndex& index, const Recipe& recipe, std::size_t layer) {
  const Layer& ours = index[layer];
  const std::size_t head = tied_head(index, recipe, ours.parameter);
  const bool reads_table = layer == head || is_table(ours);
  if (!reads_table && LayerSettings::of(recipe, ours).changes_weight()) return layer;
  for (const std::size_t other : index.parameters()[ours.parameter].layers) {
    if (other == layer) break;
    const Layer& theirs = index[other];
    if (!have_same_codes(recipe, ours, theirs) || LayerSettings::of(recipe, theirs).changes_weight()) continue;
    if (reads_table || weight_repairer(index, recipe, other) == other) return other;
  }
  return layer;
}

std::size_t weight_repairer(const LayerIndex& index, const Recipe& recipe, std::size_t layer) {
  if (!is_table(index[layer])) return layer;
  const std::size_t head = tied_head(index, recipe, index[layer].parameter);
  return head != LayerIndex::kNone && have_same_codes(recipe, index[layer], index[head]) ? head : layer;
}

bool stays_float(const LayerIndex& index, const Recipe& recipe, std::size_t parameter) {
  const LayerIndex::Parameter& entry = index.parameters()[parameter];
  return entry.other_use || entry.layers.empty() ||
         std::any_of(entry.layers.begin(), entry.layers.end(),
                     [&](std::size_t layer) { return recipe.precision_of(index[layer].name).weights.is_float(); });
}

std::size_t added_bytes(const LayerIndex& index, const Recipe& recipe, std::size_t layer) {
  constexpr std::int64_t kFloat = sizeof(float);
  const LayerGeometry& geometry = index[layer].geometry;
  const LayerSettings settings = LayerSettings::of(recipe, index[layer]);
  const Precision& precision = settings.precision;
  std::int64_t bytes = settings.corrects_bias() ? kFloat * geometry.rows() : 0;
  if (!precision.weights.is_float() && weight_twin(index, recipe, layer) == layer) {
    bytes += scheme_bytes(precision.weights, geometry.rows(), geometry.depth());
  }
  if (settings.has_static_input()) {  // with a zero point even if symmetric, since its codes are unsigned
    const NumberFormat& input = NumberFormat::of(precision.activations);
    const std::size_t each = dtype_size(input.scales.type) + dtype_size(*input.kernels.input);
    bytes += static_cast<std::int64_t>(each * (1 + index[layer].uses.size()));
  }
  if (settings.rounds_result) bytes += kFloat + 1;
  // An embedding keeps a copy of its head's factors and means.
  const LayerSettings repairer = LayerSettings::of(recipe, index, weight_repairer(index, recipe, layer));
  if (repairer.repairs.smoothing) bytes += kFloat * geometry.input_channels();
  if (repairer.centred) bytes += kFloat * geometry.depth();
  return static_cast<std::size_t>(bytes);
}

std::size_t layer_bytes(const LayerIndex& index, const Recipe& recipe, std::size_t layer) {
  const std::vector<std::size_t> tied = tied_layers(index, layer);
  const auto first_float = std::find_if(tied.begin(), tied.end(), [&](std::size_t other) {
    return recipe.precision_of(index[other].name).weights.is_float();
  });
  const bool holds_floats = first_float != tied.end() && *first_float == layer;
  return added_bytes(index, recipe, layer) + (holds_floats ? float_weight_bytes(index[layer]) : 0);
}

std::size_t model_bytes(const LayerIndex& index, const Recipe& recipe) {
  std::size_t bytes = index.buffer_bytes();
  for (std::size_t parameter = 0; parameter < index.parameters().size(); ++parameter) {
    if (stays_float(index, recipe, parameter)) bytes += stored_bytes(index.parameters()[parameter].tensor);
  }
  for (std::size_t layer = 0; layer < index.size(); ++layer) bytes += added_bytes(index, recipe, layer);
  return bytes;
}

}  // namespace torshq::detail
