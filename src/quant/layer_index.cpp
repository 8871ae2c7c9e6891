#include "quant/layer_index.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The stride of an axis of extent 1 means nothing, and must not tell two views apart.
Layout without_idle_strides(Layout layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] == 1) layout.strides[axis] = 0;
  }
  return layout;
}

std::int64_t last_offset_of(const Layout& layout) {
  std::int64_t offset = layout.offset;
  for (int axis = 0; axis < layout.rank(); ++axis) offset += (layout.shape[axis] - 1) * layout.strides[axis];
  return offset;
}

// Where `part` would lie if `whole` were dense, so that a layer is known however its parameter lies in memory.
std::optional<Layout> view_within(const Layout& part, const Layout& whole) {
  Layout view = without_idle_strides(part);
  view.offset -= whole.offset;
  if (whole.is_dense()) return view;

  const Shape order = whole.memory_order();
  const Shape dense_strides = Layout::dense(whole.shape).strides;
  const auto translated = [&](std::int64_t distance) {
    std::int64_t result = 0;
    for (const std::int64_t place : order) {
      const int axis = static_cast<int>(place);
      if (whole.shape[axis] == 1 || whole.strides[axis] == 0) continue;
      result += distance / whole.strides[axis] * dense_strides[axis];
      distance %= whole.strides[axis];
    }
    return result;
  };
  const std::int64_t last = translated(last_offset_of(view));
  view.offset = translated(view.offset);
  for (int axis = 0; axis < view.rank(); ++axis) view.strides[axis] = translated(view.strides[axis]);
  if (last_offset_of(view) != last) return std::nullopt;
  return view;
}

bool is_broadcast_view(const Layout& view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return true;
  }
  return false;
}

// An op with any other weight refuses it itself.
bool can_be_weight(const LayerGeometry& geometry) {
  const Shape& shape = geometry.weight_shape;
  if (shape.empty() || shape.numel() == 0) return false;
  if (geometry.kind != LayerKind::convolution) return geometry.is_matmul() || shape.rank() == 2;
  return shape.rank() == 4 && geometry.conv.groups > 0 && shape[0] % geometry.conv.groups == 0;
}

// "[0:64]", "[0:8,16:32]"; empty for the whole.
std::string slice_text(const Layout& view, const Shape& whole) {
  if (view.numel() == whole.numel()) return {};
  const Shape strides = Layout::dense(whole).strides;
  std::string ranges;
  std::size_t needed = 0;
  for (int axis = 0; axis < whole.rank(); ++axis) {
    const std::int64_t first = view.offset / strides[axis] % whole[axis];
    const std::int64_t end = last_offset_of(view) / strides[axis] % whole[axis] + 1;
    ranges += text(axis == 0 ? "" : ",", first, ":", end);
    if (axis == 0 || end - first != whole[axis]) needed = ranges.size();
  }
  return "[" + ranges.substr(0, needed) + "]";
}

std::string layer_name_from(const std::string& path, const std::string& parameter) {
  return parameter == "weight" ? path : path + ":" + parameter;
}

}  // namespace

Tensor Layer::matrix() const {
  const Value whole = dense(value_of(source));
  Layout layout = view;
  layout.offset += whole.layout.offset;
  return geometry.to_matrix(TensorAccess::make(converted(whole.viewed(layout), DType::f32)));
}

LayerIndex::LayerIndex(Module& model) : root_(&model) {
  for (const auto& [name, tensor] : model.named_parameters()) {
    const Tensor& own = substituted(tensor);
    parameter_numbers_[TensorAccess::identity(own)] = parameters_.size();
    parameters_.push_back({name, own});
  }
  for (const Tensor& buffer : model.buffers()) buffers_.push_back(substituted(buffer));
  for (const auto& [path, module] : model.named_modules()) paths_[module] = path;
}

std::vector<std::string> LayerIndex::names() const {
  std::vector<std::string> all;
  for (const Layer& layer : layers_) all.push_back(layer.name);
  return all;
}

std::size_t LayerIndex::find(const std::string& name) const {
  for (std::size_t layer = 0; layer < size(); ++layer) {
    if (layers_[layer].name == name) return layer;
  }
  return kNone;
}

std::size_t LayerIndex::buffer_bytes() const {
  std::size_t bytes = 0;
  for (const Tensor& buffer : buffers_) bytes += stored_bytes(buffer);
  return bytes;
}

std::size_t LayerIndex::parameter_of(const Tensor& tensor) const {
  const Tensor parameter = parameter_behind(tensor);
  if (!parameter.defined()) return kNone;
  const auto found = parameter_numbers_.find(TensorAccess::identity(parameter));
  return found == parameter_numbers_.end() ? kNone : found->second;
}

std::optional<LayerIndex::Site> LayerIndex::site_of(const Op& op, Span<Tensor> inputs) const {
  LayerKind kind = LayerKind::linear;
  if (op.as<ConvOp>() != nullptr) {
    kind = LayerKind::convolution;
  } else if (op.as<EmbeddingOp>() != nullptr) {
    kind = LayerKind::embedding;
  } else if (op.as<MatmulOp>() != nullptr) {
    kind = parameter_of(inputs[1]) != kNone ? LayerKind::matmul : LayerKind::matmul_left;
  } else if (op.as<LinearOp>() == nullptr) {
    return std::nullopt;
  }
  const Tensor& weight = inputs[kind == LayerKind::matmul_left ? 0 : 1];
  const std::size_t parameter = parameter_of(weight);
  if (parameter == kNone) return std::nullopt;

  const Value& part = value_of(weight);
  const Value& whole = value_of(parameters_[parameter].tensor);
  if (!is_floating(part.dtype) || part.buffer != whole.buffer) return std::nullopt;
  if (&part == &whole) return Site{kind, parameter, without_idle_strides(Layout::dense(whole.shape()))};
  const std::optional<Layout> view = view_within(part.layout, whole.layout);
  if (!view || is_broadcast_view(*view)) return std::nullopt;
  return Site{kind, parameter, *view};
}

// A module that is not in the tree has no path, so its ops count as the model's own.
std::size_t LayerIndex::find(const Site& site, const Op& op, const Module* module) const {
  const ConvOp* conv = op.as<ConvOp>();
  for (const std::size_t number : parameters_[site.parameter].layers) {
    const Layer& layer = layers_[number];
    if (layer.geometry.kind == site.kind && layer.view == site.view &&
        (conv == nullptr || conv->groups == layer.geometry.conv.groups) &&
        (layer.module == module || (layer.module == root_ && paths_.count(module) == 0))) {
      return number;
    }
  }
  return kNone;
}

std::size_t LayerIndex::find(const Op& op, Span<Tensor> inputs, const Module* module) const {
  const std::optional<Site> site = site_of(op, inputs);
  return site ? find(*site, op, module) : kNone;
}

std::string LayerIndex::name_for(const Module* module, const Site& site) const {
  const std::string& path = path_of(module);
  const Parameter& parameter = parameters_[site.parameter];
  std::string local = parameter.name;
  for (const auto& [name, tensor] : module->named_parameters()) {
    if (substituted(tensor).is_same(parameter.tensor)) local = name;
  }
  const std::string plain = layer_name_from(path, local) + slice_text(site.view, parameter.tensor.shape());
  std::string name = plain;
  for (int repeat = 2; find(name) != kNone; ++repeat) name = text(plain, "#", repeat);
  return name;
}

void LayerIndex::add(Layer layer) {
  std::vector<std::size_t>& of_parameter = parameters_[layer.parameter].layers;
  of_parameter.reserve(of_parameter.size() + 1);
  layers_.push_back(std::move(layer));
  of_parameter.push_back(layers_.size() - 1);
}

std::size_t LayerIndex::discover(const Op& op, Span<Tensor> inputs, const Module* module) {
  if (op.form() == Op::Form::view) return kNone;
  const std::optional<Site> site = site_of(op, inputs);
  std::size_t layer = site ? find(*site, op, module) : kNone;
  if (site && layer == kNone) {
    const LayerGeometry geometry = LayerGeometry{site->kind, site->view.shape}.with_window_of(op);
    if (can_be_weight(geometry)) {
      const Module* issuer = paths_.count(module) != 0 ? module : root_;
      layer = size();
      add({name_for(issuer, *site), geometry, issuer, site->parameter, site->view,
           parameters_[site->parameter].tensor});
    }
  }
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    if (layer != kNone && position == layers_[layer].geometry.weight_position()) continue;
    const std::size_t parameter = parameter_of(inputs[position]);
    if (parameter != kNone) parameters_[parameter].other_use = true;
  }
  return layer;
}

// Only the views of parameters are run.
std::vector<std::size_t> LayerIndex::discover(const Capture& capture) {
  const AsideScope aside;
  Tensors values;
  for (const Capture::Entry& entry : capture.tensors) values.push_back(entry.constant);
  std::vector<std::size_t> layer_of_call;
  for (const Capture::Call& call : capture.calls) {
    Tensors inputs;
    for (const std::size_t input : call.inputs) inputs.push_back(input == Capture::kAbsent ? Tensor() : values[input]);
    if (call.op->form() == Op::Form::view && parameter_of(inputs[0]) != kNone)
      capture.run(layer_of_call.size(), values);
    layer_of_call.push_back(discover(*call.op, inputs, call.module));
  }
  return layer_of_call;
}

void LayerIndex::discover(Module& model, const Tensors& inputs) {
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  const auto leave_alone = [](const LayerCall&) { return Tensor(); };
  const LayerScope scope(*this, leave_alone);
  model.call(inputs);
}

std::vector<std::string> LayerIndex::unseen() const {
  std::vector<std::string> found;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.layers.empty() || parameter.other_use || parameter.tensor.rank() < 2) continue;
    const std::size_t dot = parameter.name.rfind('.');
    found.push_back(
        layer_name_from(dot == std::string::npos ? "" : parameter.name.substr(0, dot), parameter.name.substr(dot + 1)));
  }
  return found;
}

void LayerIndex::require_layer(const std::string& name, const char* asker) const {
  if (find(name) != kNone) return;
  const std::vector<std::string> waiting = unseen();
  if (std::find(waiting.begin(), waiting.end(), name) != waiting.end()) return;
  fail(asker, ": the model has no layer \"", name, "\"; ",
       layers_.empty() ? "it has no layers at all" : "its layers are " + quoted_list(names()));
}

const std::string& LayerIndex::path_of(const Module* module) const { return paths_.at(module); }

std::size_t LayerIndex::parameter_named(const std::string& name) const {
  for (std::size_t parameter = 0; parameter < parameters_.size(); ++parameter) {
    if (parameters_[parameter].name == name) return parameter;
  }
  fail_on_input("it is of another model: this one has no parameter ", excerpt(name));
}

void LayerIndex::restore(std::string name, const LayerGeometry& geometry, const std::string& module_path,
                         const std::string& parameter, const Layout& view) {
  const std::size_t number = parameter_named(parameter);
  const Tensor& source = parameters_[number].tensor;
  const auto issuer =
      std::find_if(paths_.begin(), paths_.end(), [&](const auto& entry) { return entry.second == module_path; });
  if (issuer == paths_.end()) fail_on_input("it is of another model: this one has no module ", excerpt(module_path));

  const std::int64_t limit = source.numel();
  double elements = 1;
  auto reach = static_cast<double>(view.offset);
  bool inside = view.offset >= 0 && view.strides.rank() == view.rank();
  for (int axis = 0; inside && axis < view.rank(); ++axis) {
    inside = view.shape[axis] > 0 && view.strides[axis] >= 0;
    elements *= static_cast<double>(view.shape[axis]);
    reach += (static_cast<double>(view.shape[axis]) - 1) * static_cast<double>(view.strides[axis]);
  }
  if (!inside || std::max(elements, reach + 1) > static_cast<double>(limit) || !can_be_weight(geometry)) {
    fail_on_input("its weight of shape ", view.shape, " does not fit the parameter ", excerpt(parameter), " of shape ",
                  source.shape());
  }
  if (find(name) != kNone) fail_on_input("it is listed twice");
  add({std::move(name), geometry, issuer->first, number, view, source});
}

void LayerIndex::restore_other_use(const std::string& parameter) {
  parameters_[parameter_named(parameter)].other_use = true;
}

LayerScope::LayerScope(LayerIndex& index, Replace replace, Discovery discovery)
    : index_(index),
      replace_(replace),
      discovery_(discovery),
      installed_(op_hooks().interceptor, static_cast<Interceptor*>(this)) {}

bool LayerScope::intercept(const Op& op, Span<Tensor> inputs, Results& results) {
  const Module* module = op_hooks().module;
  const std::size_t layer =
      discovery_ == Discovery::on ? index_.discover(op, inputs, module) : index_.find(op, inputs, module);
  if (layer == LayerIndex::kNone) return false;
  const LayerGeometry& geometry = index_[layer].geometry;
  const Tensor& x = inputs[geometry.input_position()];
  if (!x.defined()) return false;  // for the op to refuse
  Tensor result =
      replace_({layer, op, inputs, x, inputs[geometry.weight_position()], inputs.size() > 2 ? inputs[2] : Tensor()});
  if (!result.defined()) return false;
  results.push_back(std::move(result));
  return true;
}

}  // namespace torshq::detail
