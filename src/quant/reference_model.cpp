#include "quant/reference_model.hpp"

#include <cmath>

#include "formats/rotation.hpp"
#include "io/crc32.hpp"
#include "io/tensor_file.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "quant/model_state.hpp"
#include "quant/qat/fake_quantize.hpp"
#include "runtime/graph_model.hpp"
#include "runtime/state_loader.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

double sum_of_products(const Tensor& a, const Tensor& b) { return sum(a * b).item<double>(); }

// Whether the layer's codes are a rounding of this parameter. Plain codes must be the nearest on their grid. Repaired
// ones stray on purpose, so they need only stay close.
bool codes_stem_from(QuantizedLayers& layers, std::size_t number, const Tensor& parameter) {
  constexpr double kPlainError = 1.001, kRepairedError = 16, kLeastCosine = 0.4;
  const std::optional<QParams> grid = layers.info(number).weights;
  if (!grid || layers.slot(number).twin != number) return true;
  const IntegerForm& form = *layers.form(number);
  const Tensor values = form.weights->values();
  Layer layer = layers.index[number];
  layer.source = parameter.to(values.device());
  Tensor matrix = form.column_means.defined() ? layer.matrix() - form.column_means : layer.matrix();
  if (form.input_factors.defined()) matrix = layer.geometry.columns_over(matrix, form.input_factors);
  matrix = rotated_runs(matrix, form.rotation);

  const Tensor miss = values - matrix, least_miss = FakeQuantize(*grid)(matrix) - matrix;
  const double error = sum_of_products(miss, miss), least_error = sum_of_products(least_miss, least_miss);
  const LayerSettings& repairer = layers.slot(weight_repairer(layers.index, layers.recipe, number)).settings;
  if (!repairer.corrects_bias() && !repairer.compensates()) return error <= kPlainError * least_error;
  const double lengths = std::sqrt(sum_of_products(values, values) * sum_of_products(matrix, matrix));
  return error <= kRepairedError * least_error && sum_of_products(values, matrix) >= kLeastCosine * lengths;
}

bool stems_from(QuantizedModel& quantized, const Tensor& wrapped) {
  QuantizedLayers& layers = QuantizedAccess::layers(quantized);
  const Tensor& own = QuantizedAccess::own(quantized, wrapped);
  if (!is_placeholder(own)) return holds_values_of(own, wrapped);
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    if (layers.index[layer].source.is_same(own) && !codes_stem_from(layers, layer, wrapped)) return false;
  }
  return true;
}

// The one test of whether a module can stand as a float model.
bool is_float_throughout(Module& model) {
  for (const auto& entry : model.named_modules()) {
    const GraphModel* loaded = module_as<GraphModel>(*entry.second);
    if (module_as<QuantizedModel>(*entry.second) != nullptr ||
        (loaded != nullptr && !(graph_in(*loaded).layers().empty() && integer_products_in(graph_in(*loaded)).empty())))
      return false;
  }
  return true;
}

}  // namespace

const GraphModel* graph_model_behind(const Module& model) {
  return module_as<GraphModel>(float_model_of(const_cast<Module&>(model)));
}

bool holds_values_of(const Tensor& given, const Tensor& tensor) {
  if (!given.defined() || is_placeholder(given) || is_placeholder(tensor) || given.shape() != tensor.shape())
    return false;
  const AsideScope aside;
  return equal(settled(given, tensor.dtype(), tensor.device()), tensor);
}

std::optional<std::uint32_t> parameter_checksum(const Module& model) {
  std::uint32_t checksum = 0;
  for (const Tensor& parameter : model.parameters()) {
    if (is_placeholder(parameter)) return std::nullopt;
    checksum = crc32_of(bytes_of(parameter), checksum);
  }
  return checksum;
}

Module& reference_model_of(Module& model, const std::string& asker) {
  const auto refuse = [&](const std::string& cause) {
    fail(asker, " is scored against the float model, but there is no float model: ", cause,
         ". Give one to compare(float_model, quantized, data, metric)");
  };
  Module& reference = float_model_of(model);
  // One that came partly quantized is still what its other layers are held against.
  QuantizedModel* quantized = module_as<QuantizedModel>(model);
  const bool adds_layers = quantized != nullptr && QuantizedAccess::layers(*quantized).index.size() > 0;
  if (!adds_layers && !is_float_throughout(reference))
    refuse("this one has quantized layers, and would be compared with itself");
  if (quantized == nullptr) return reference;
  const QuantizedLayers& layers = QuantizedAccess::layers(*quantized);
  const bool is_in_doubt =
      layers.from_elsewhere && (!layers.float_checksum || layers.float_checksum != parameter_checksum(reference));

  const AsideScope aside;
  for (const NamedTensors& tensors : {reference.named_parameters(), reference.named_buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      if (is_placeholder(tensor)) refuse(text("'", name, "' of the wrapped model was freed or never loaded"));
      if (is_in_doubt && !stems_from(*quantized, tensor)) {
        refuse(text("the weights were loaded, and '", name, "' of the wrapped model does not match them"));
      }
    }
  }
  return reference;
}

}  // namespace torshq::detail
