#include "quant/state_file.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/bytes.hpp"
#include "formats/bit_packing.hpp"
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
  if (layer.geometry.kind != LayerKind::convolution) return entry;
  for_each_window_pair(layer.geometry.conv,
                       [&](const char* key, const auto& pair) { entry.add(key, Json::array_of(pair)); });
  return entry.add("groups", layer.geometry.conv.groups);
}

Shape shape_member(const Json& entry, const char* key) {
  const std::vector<Json>& extents = entry.at(key).as_array(key);
  if (extents.size() > Shape::kMaxRank) fail_on_input(key, " has too many axes");
  Shape shape;
  for (const Json& extent : extents) shape.push_back(extent.as_int64(key));
  return shape;
}

LayerKind layer_kind_named(const std::string& name) {
  for (int kind = 0; kind <= static_cast<int>(LayerKind::embedding); ++kind) {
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
  if (geometry.kind == LayerKind::convolution) {
    for_each_window_pair(geometry.conv, [&](const char* key, auto& pair) {
      const std::vector<Json>& numbers = entry.at(key).as_array(key);
      if (numbers.size() != 2) fail_on_input(key, " must have 2 numbers");
      for (std::size_t axis = 0; axis < 2; ++axis) pair[axis] = numbers[axis].as_int(key);
    });
    geometry.conv.groups = entry.at("groups").as_int("groups");
  }
  index.restore(name, geometry, entry.at("module").as_string("module"), entry.at("parameter").as_string("parameter"),
                view);
  const Shape saved = shape_member(entry, "parameter_shape");
  const Shape own = index[index.size() - 1].source.shape();
  if (saved != own) fail_on_input("its parameter had shape ", saved, ", but this model's has shape ", own);
}

Tensor packed_code_tensor(const WeightCodes& weights) {
  const std::vector<std::int8_t> codes = weights.codes.to_vector<std::int8_t>();
  const std::int64_t size = packed_code_bytes(weights.codes.numel(), weights.bits);
  std::uint8_t* writable = nullptr;
  const Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(size), writable);
  pack_code_bits(codes.data(), codes.size(), weights.bits, writable);
  return wrap_memory(bytes.data, {size}, DType::u8, bytes.owner);
}

// The codes never pass through the cache of tensor memory, which would keep their room.
Tensor unpacked_code_tensor(const Tensor& packed, const Shape& shape, int bits) {
  const Value source = value_of(settled(packed, DType::u8, Device::cpu()));
  const auto* first = reinterpret_cast<const std::uint8_t*>(source.buffer->data) + source.layout.offset;
  if (bits == 8) return wrap_memory(first, shape, DType::i8, source.buffer);
  std::uint8_t* writable = nullptr;
  const Bytes codes = allocate_bytes(static_cast<std::uint64_t>(shape.numel()), writable);
  unpack_code_bits(first, codes.size, bits, reinterpret_cast<std::int8_t*>(writable));
  return wrap_memory(codes.data, shape, DType::i8, codes.owner);
}

class LayerWriter {
 public:
  LayerWriter(std::string prefix, TensorMap& tensors) : prefix_(std::move(prefix)), tensors_(tensors) {}

  void write_form(const IntegerForm& form, bool with_codes) {
    if (form.input.mode == InputQuantization::Mode::fixed) put_grid("input_", form.input.grid, DType::u8);
    put("input_factors", form.input_factors);
    put("column_means", form.column_means);
    put("bias_offset", form.bias_offset);
    if (form.weights == nullptr || !with_codes) return;
    const WeightCodes weights = form.weights->unpacked();
    put("codes", packed_code_tensor(weights));
    put_grid("weight_", {weights.scales, weights.zeros}, DType::i8);
  }

  void write_state(const LayerState& state, bool with_weights) {
    put_quantizer("input_", state.input);
    put("input_factors", state.input_factors);
    put("column_means", state.column_means);
    put("bias_offset", state.bias_offset);
    if (state.weight == nullptr || !with_weights) return;
    put_quantizer("weight_", state.weight->quantizer);
    put("weight_offset", state.weight->offset);
  }

 private:
  void put(const std::string& name, const Tensor& tensor) {
    if (tensor.defined() && !tensors_.emplace(prefix_ + name, snapshot(lasting(tensor))).second) {
      fail("state: two tensors are named '", prefix_, name, "'");
    }
  }
  void put_grid(const std::string& of, const Grid& grid, DType zero_type) {
    put(of + "scale", grid.scale);
    if (grid.zero.defined()) put(of + "zero_point", grid.zero.to(zero_type));
  }
  void put_quantizer(const std::string& of, const QuantizerState& state) {
    put_grid(of, state.grid, DType::u8);
    put(of + "lo", state.lo);
    put(of + "hi", state.hi);
    put(of + "step", state.step);
  }

  std::string prefix_;
  TensorMap& tensors_;
};

class LayerReader {
 public:
  // Every layer's slot must exist.
  LayerReader(QuantizedLayers& layers, std::size_t layer, const std::string& prefix, Device device, StateLoader& loader)
      : geometry_(layers.index[layer].geometry),
        settings_(layers.slot(layer).settings),
        repairer_(layers.slot(weight_repairer(layers.index, layers.recipe, layer))),
        prefix_(prefix + layers.index[layer].name + "/"),
        device_(device),
        loader_(loader) {}

  std::shared_ptr<const PackedWeights> read_packed() {
    const WeightQuantizer quantizer(geometry_, settings_);
    const Scheme& scheme = settings_.precision.weights;
    const Shape shape = {geometry_.rows(), geometry_.depth()};
    const Tensor packed = take("codes", {packed_code_bytes(shape.numel(), scheme.bits())}, DType::u8);
    WeightCodes weights{
        scheme.bits(), scheme.group_size(), {}, read_positive("weight_scale", quantizer.scales_shape()), {}};
    if (quantizer.codes().affine)
      weights.zeros = read("weight_zero_point", quantizer.scales_shape(), -128, 127, DType::i8);
    if (!sound_) return nullptr;
    weights.codes = unpacked_code_tensor(packed, shape, scheme.bits()).to(device_);
    return std::make_shared<PackedWeights>(geometry_, weights);
  }

  std::shared_ptr<const IntegerForm> read_form(std::shared_ptr<const PackedWeights> weights) {
    LayerState state;
    read_repairs(state);
    InputQuantization input = settings_.input_quantization();
    if (settings_.has_static_input()) input.grid = read_grid("input_", {}, input.codes);
    return std::make_shared<IntegerForm>(
        IntegerForm{geometry_, input, std::move(weights), state.input_factors, state.bias_offset, state.column_means});
  }

  LayerState read_state(bool calibrated, bool with_weights) {
    LayerState state;
    if (repairer_.calibrated) read_repairs(state);
    if (settings_.has_static_input()) {
      state.input = read_quantizer("input_", {}, settings_.input_quantization().codes, calibrated);
    }
    if (settings_.precision.weights.is_float() || !with_weights) return state;
    const WeightQuantizer quantizer(geometry_, settings_);
    const bool repaired = repairer_.calibrated && repairer_.settings.corrects_bias();
    WeightState weight;
    weight.quantizer = read_quantizer("weight_", quantizer.blocks().grid_shape(), quantizer.codes(), repaired);
    if (repaired) weight.offset = read("weight_offset", {geometry_.rows(), geometry_.depth()});
    if (weight.quantizer.has_grid()) state.weight = std::make_shared<WeightState>(weight);
    return state;
  }

 private:
  static constexpr float kLargest = std::numeric_limits<float>::max();

  bool has(const std::string& name) const { return loader_.given().count(prefix_ + name) != 0; }

  Tensor take(const std::string& name, const Shape& shape, DType dtype) {
    Tensor tensor = loader_.require(prefix_ + name, shape);
    if (tensor.defined() && tensor.dtype() != dtype) {
      loader_.complain(text("'", prefix_, name, "' is ", tensor.dtype(), ", but ", dtype, " is expected"));
      tensor = {};
    }
    sound_ = sound_ && tensor.defined();
    return tensor;
  }

  // As f32 on the device, and a copy, so that it does not keep a mapped file's pages in use.
  Tensor read(const std::string& name, const Shape& shape, float lo = -kLargest, float hi = kLargest,
              DType dtype = DType::f32) {
    const Tensor stored = take(name, shape, dtype);
    if (!stored.defined()) return {};
    const std::vector<float> values = stored.to_vector();
    const auto stray =
        std::find_if(values.begin(), values.end(), [&](float value) { return !(value >= lo && value <= hi); });
    if (stray != values.end()) {
      loader_.complain(text("'", prefix_, name, "' holds ", *stray, ", which is not between ", lo, " and ", hi));
      sound_ = false;
    }
    return lasting(tensor(values, shape, device_));
  }

  Tensor read_positive(const std::string& name, const Shape& shape) { return read(name, shape, kSmallestScale / 2); }

  Grid read_grid(const std::string& of, const Shape& shape, const CodeRange& codes) {
    return {read_positive(of + "scale", shape), read(of + "zero_point", shape, codes.affine ? codes.lo : codes.center,
                                                     codes.affine ? codes.hi : codes.center, DType::u8)};
  }

  QuantizerState read_quantizer(const std::string& of, const Shape& shape, const CodeRange& codes, bool required) {
    QuantizerState state;
    if (!required && !has(of + "scale")) return state;
    state.grid = read_grid(of, shape, codes);
    if (has(of + "lo")) {
      state.lo = read(of + "lo", shape, -kLargest, 0);
      state.hi = read(of + "hi", shape, 0, kLargest);
    }
    const Tensor step = has(of + "step") ? read(of + "step", shape) : Tensor();
    if (step.defined()) state.step = parameter(step);
    return state;
  }

  void read_repairs(LayerState& state) {
    if (repairer_.settings.repairs.smoothing)
      state.input_factors = read_positive("input_factors", {geometry_.input_channels()});
    if (repairer_.settings.centred) state.column_means = read("column_means", {geometry_.depth()});
    if (settings_.corrects_bias()) state.bias_offset = read("bias_offset", {geometry_.rows()});
  }

  const LayerGeometry& geometry_;
  const LayerSettings& settings_;
  const LayerSlot& repairer_;
  std::string prefix_;
  Device device_;
  StateLoader& loader_;
  bool sound_ = true;
};

void require_known_version(const Json& manifest) {
  const int version = manifest.at("format_version").as_int("format_version");
  if (version > kModelFormatVersion) {
    fail_on_input("it has format version ", version, ", from a newer torshq; this one reads up to version ",
                  kModelFormatVersion);
  }
  if (version < 1) fail_on_input("its format version ", version, " does not exist");
}

// The largest first, while little else is in memory: for a moment its codes are there twice.
void load_forms(QuantizedLayers& layers, Device device, const std::string& prefix, StateLoader& loader,
                FunctionRef<void()> consumed) {
  const LayerIndex& index = layers.index;
  std::vector<std::size_t> order(index.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::pair(-index[a].view.numel(), a) < std::pair(-index[b].view.numel(), b);
  });
  for (const std::size_t layer : order) {
    LayerSlot& slot = layers.slot(layer);
    if (slot.settings.precision.is_float()) continue;
    LayerReader reader(layers, layer, prefix, device, loader);
    std::shared_ptr<const PackedWeights> weights;
    if (slot.twin != layer) {
      weights = layers.slot(slot.twin).state.form->weights;
    } else if (!slot.settings.precision.weights.is_float()) {
      weights = reader.read_packed();
      consumed();
    }
    slot.state.form = reader.read_form(std::move(weights));
  }
}

}  // namespace

std::string save_layers(QuantizedLayers& layers, const std::string& prefix, TensorMap& tensors) {
  const AsideScope aside;
  const LayerIndex& index = layers.index;
  Json entries = Json::array();
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    LayerSlot& slot = layers.slot(layer);
    entries.push(layer_entry(index, layer, slot));
    LayerWriter writer(prefix + index[layer].name + "/", tensors);
    if (!layers.converted) {
      LayerQuantizer(index[layer], slot.settings, slot.state).settle_input_range();
      writer.write_state(slot.state, slot.twin == layer);
    } else if (slot.state.form != nullptr) {
      writer.write_form(*slot.state.form, slot.twin == layer);
    }
  }
  Json read_as_float = Json::array();
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    if (parameter.other_use) read_as_float.push(parameter.name);
  }
  Json manifest = Json::object();
  manifest.add("format_version", kModelFormatVersion).add("converted", layers.converted);
  manifest.add("ranges_frozen", layers.ranges_frozen).add("batch_norm_frozen", layers.batch_norm_frozen);
  manifest.add("recipe", json_of(layers.recipe)).add("layers", std::move(entries));
  return manifest.add("read_as_float", std::move(read_as_float)).dump();
}

QuantizedLayers load_layers(const std::string& manifest_text, LayerIndex index, Device device,
                            const std::string& prefix, StateLoader& loader, FunctionRef<void()> consumed) {
  const Json manifest = Json::parse(manifest_text, ErrorSubject::prefix() + "the manifest");
  require_known_version(manifest);
  const std::vector<Json>& entries = manifest.at("layers").as_array("layers");
  for (const Json& entry : entries) restore_layer_entry(index, entry);
  for (const Json& name : manifest.at("read_as_float").as_array("read_as_float")) {
    index.restore_other_use(name.as_string("a parameter's name"));
  }
  QuantizedLayers layers(recipe_from(manifest.at("recipe")), std::move(index));
  require_runnable(layers.recipe, ErrorSubject::prefix() + "the recipe");
  layers.converted = manifest.at("converted").as_bool("converted");
  layers.ranges_frozen = manifest.at("ranges_frozen").as_bool("ranges_frozen");
  layers.batch_norm_frozen = manifest.at("batch_norm_frozen").as_bool("batch_norm_frozen");

  const AsideScope aside;
  for (std::size_t layer = 0; layer < entries.size(); ++layer) {
    layers.slot(layer).calibrated = entries[layer].at("calibrated").as_bool("calibrated");
  }
  for (std::size_t layer = 0; !layers.converted && layer < entries.size(); ++layer) {
    LayerSlot& slot = layers.slot(layer);
    slot.state = LayerReader(layers, layer, prefix, device, loader).read_state(slot.calibrated, slot.twin == layer);
    if (slot.twin != layer) slot.state.weight = layers.slot(slot.twin).state.weight;
  }
  if (layers.converted) load_forms(layers, device, prefix, loader, consumed);
  return layers;
}

}  // namespace torshq::detail
