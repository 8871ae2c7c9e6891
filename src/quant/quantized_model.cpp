#include "quant/quantized_model.hpp"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "io/file.hpp"
#include "io/safetensors.hpp"
#include "io/tensor_files.hpp"
#include "ops/shape/creation.hpp"
#include "plan/lock.hpp"
#include "plan/queue.hpp"
#include "quant/reference_model.hpp"
#include "quant/state_file.hpp"

namespace torshq {
namespace detail {

// The model's own stand-ins for the wrapped model's parameters and buffers.
class OwnTensors {
 public:
  struct Entry {
    std::string name;  // a tied tensor has an entry for each name
    Tensor wrapped, own;
  };

  explicit OwnTensors(Module& model) {
    for (const auto& [path, module] : model.named_modules()) {
      for (const auto& [name, tensor] : module->own_parameters()) add(dotted(path, name), tensor, Role::parameter);
      for (const auto& [name, tensor] : module->own_buffers()) add(dotted(path, name), tensor, Role::buffer);
    }
  }

  std::vector<Entry> entries;
  std::unordered_map<const Handle*, Tensor> table;

 private:
  void add(std::string name, const Tensor& wrapped, Role role) {
    Tensor& own = table[TensorAccess::identity(wrapped)];
    if (!own.defined()) {
      own = make_state(wrapped, role);
      handle_of(own).requires_grad = handle_of(wrapped).requires_grad;
    }
    entries.push_back({std::move(name), wrapped, own});
  }
};

// While it lives, the wrapped model uses the stand-ins.
class SubstitutionScope : Pinned {
 public:
  explicit SubstitutionScope(const OwnTensors& tensors)
      : substitutes_{tensors.table, op_hooks().substitutes}, installed_(op_hooks().substitutes, &substitutes_) {
    if (substitutes_.outer != nullptr) fail("QuantizedModel: it cannot be a part of the model that another one wraps");
  }

 private:
  Substitutes substitutes_;
  Override<const Substitutes*> installed_;
};

struct QuantizedState {
  QuantizedState(std::shared_ptr<Module> wrapped, const Recipe& recipe)
      : model(std::move(wrapped)), tensors(*model), layers(recipe, fresh_index()), device(model->device()) {}

  LayerIndex fresh_index() const {
    const SubstitutionScope own(tensors);
    return LayerIndex(*model);
  }

  void require_unconverted(const char* method) const {
    if (layers.converted) fail(method, ": the model is converted, so it has no float weights and stays in eval()");
  }

  std::shared_ptr<Module> model;
  OwnTensors tensors;
  QuantizedLayers layers;
  Device device;
  // Until it is converted, even eval() discovers layers and fills caches.
  GraphMutex mutex{MutexHold::around_user_code};
};

namespace {

// The parameters whose float values a converted model does without.
std::unordered_map<const Handle*, Tensor> dropped_parameters(const QuantizedLayers& layers) {
  std::unordered_map<const Handle*, Tensor> dropped;
  for (std::size_t parameter = 0; layers.converted && parameter < layers.index.parameters().size(); ++parameter) {
    const Tensor& own = layers.index.parameters()[parameter].tensor;
    if (!stays_float(layers.index, layers.recipe, parameter)) dropped[TensorAccess::identity(own)] = own;
  }
  return dropped;
}

Tensor without_values(const Tensor& parameter, Device device) {
  return as_tensor(placeholder(parameter.shape(), parameter.dtype(), device_state(device)));
}

void plan_drop_of_values(Tensor parameter, Device device, StateLoader& loader) {
  loader.on_commit([parameter, nothing = without_values(parameter, device)]() mutable {
    parameter.clear_grad();
    rebind(parameter, nothing);
  });
}

void plan_release_of_float_weights(const QuantizedState& state, const QuantizedLayers& converted, StateLoader& loader) {
  const auto dropped = dropped_parameters(converted);
  const bool sole_owner = state.model.use_count() == 1 && owns_descendants_alone(*state.model);
  for (const OwnTensors::Entry& entry : state.tensors.entries) {
    if (entry.own.is_parameter()) loader.on_commit([own = entry.own]() mutable { own.clear_grad(); });
    if (dropped.count(TensorAccess::identity(entry.own)) == 0) continue;
    plan_drop_of_values(entry.own, state.device, loader);
    if (sole_owner) plan_drop_of_values(entry.wrapped, entry.wrapped.device(), loader);
  }
}

// Lists the tensors that the model has with these layers.
void plan_registration(Module& model, const OwnTensors& tensors, QuantizedLayers& layers, StateLoader& loader) {
  const auto dropped = dropped_parameters(layers);
  NamedTensors parameters, buffers;
  for (const OwnTensors::Entry& entry : tensors.entries) {
    if (dropped.count(TensorAccess::identity(entry.own)) != 0) continue;
    (entry.own.is_parameter() ? parameters : buffers).emplace_back(entry.name, entry.own);
  }
  for (auto& step : layers.steps()) parameters.push_back(std::move(step));
  loader.replace_tensors(model, std::move(parameters), std::move(buffers));
}

void plan_new_layers(Module& model, QuantizedState& state, QuantizedLayers layers, StateLoader& loader) {
  plan_registration(model, state.tensors, layers, loader);
  if (layers.converted) {
    loader.leave_in_eval(model);
    plan_release_of_float_weights(state, layers, loader);
  }
  loader.on_commit(
      [&state, next = std::make_shared<QuantizedLayers>(std::move(layers))] { state.layers = std::move(*next); });
}

// An optimizer may hold the old steps, so they take the new values and stay.
void keep_step_identities(QuantizedLayers& old_layers, QuantizedLayers& loaded, StateLoader& loader) {
  const auto keep = [&](const QuantizerState& from, QuantizerState& to) {
    if (!from.step.defined() || !to.step.defined() || from.step.shape() != to.step.shape()) return;
    loader.on_commit([kept = from.step, value = to.step] { rebind(kept, value); });
    to.step = from.step;
  };
  for (std::size_t layer = 0; layer < loaded.index.size(); ++layer) {
    const std::size_t earlier = old_layers.index.find(loaded.index[layer].name);
    if (earlier == LayerIndex::kNone) continue;
    const LayerState& from = old_layers.slot(earlier).state;
    LayerState& to = loaded.slot(layer).state;
    keep(from.input, to.input);
    if (from.weight != nullptr && to.weight != nullptr && old_layers.slot(earlier).twin == earlier) {
      keep(from.weight->quantizer, to.weight->quantizer);
    }
  }
}

// Repairs fit the weights that they were made for, and the ranges fit the repairs, so both are to be made again.
void forget_repairs(QuantizedLayers& layers) {
  bool repaired = false;
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    repaired = repaired || layers.slot(layer).settings.repairs.any();
  }
  for (std::size_t layer = 0; repaired && layer < layers.index.size(); ++layer) {
    layers.slot(layer).state = {};
    layers.slot(layer).calibrated = false;
  }
}

// Asked now, because training may move the weights before anyone needs the float model.
bool gives_other_weights(const QuantizedState& state, const std::string& prefix, const TensorMap& given) {
  return std::any_of(state.tensors.entries.begin(), state.tensors.entries.end(), [&](const OwnTensors::Entry& entry) {
    const auto found = given.find(prefix + entry.name);
    return found != given.end() && !holds_values_of(found->second, entry.wrapped);
  });
}

// Each under its first name alone, unless `every_name`.
void add_float_tensors(const QuantizedState& state, const std::string& prefix, bool every_name, TensorMap& tensors) {
  auto left_out = dropped_parameters(state.layers);
  for (const OwnTensors::Entry& entry : state.tensors.entries) {
    if (left_out.count(TensorAccess::identity(entry.own)) != 0) continue;
    tensors[prefix + entry.name] = snapshot(entry.own);
    if (!every_name) left_out[TensorAccess::identity(entry.own)] = entry.own;
  }
}

// At its end, puts back the ranges that training tracks.
class RangeRestorer {
 public:
  explicit RangeRestorer(QuantizedLayers& layers)
      : layers_(layers, QuantizedLayers(layers)), values_(tracked(layers)) {}

 private:
  // The layers go on with copies of their weights' states, which training may add to.
  static Tensors tracked(QuantizedLayers& layers) {
    for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
      LayerState& state = layers.slot(layer).state;
      if (state.pending != nullptr) {
        fail("estimate_step_memory: the ranges are still being gathered; call calibrate() first");
      }
      if (state.weight != nullptr) state.weight = std::make_shared<WeightState>(*state.weight);
    }
    return layers.state_tensors();
  }

  Override<QuantizedLayers> layers_;
  StateRestorer values_;
};

std::shared_ptr<Module> checked_wrapped_model(std::shared_ptr<Module> model, const Recipe& recipe) {
  if (model == nullptr) fail("QuantizedModel: the model is null");
  require_runnable(recipe, "Recipe");
  return model;
}

}  // namespace

Module& float_model_of(Module& model) {
  const QuantizedModel* quantized = module_as<QuantizedModel>(model);
  return quantized != nullptr ? *quantized->state_->model : model;
}

QuantizedLayers& QuantizedAccess::layers(QuantizedModel& model) { return model.state_->layers; }

const Tensor& QuantizedAccess::own(QuantizedModel& model, const Tensor& wrapped) {
  return model.state_->tensors.table.at(TensorAccess::identity(wrapped));
}

}  // namespace detail

std::vector<std::string> layer_names(Module& model, const Tensors& example_inputs) {
  detail::LayerIndex index(model);
  index.discover(model, example_inputs);
  return index.names();
}

QuantizedModel::QuantizedModel(std::shared_ptr<Module> model, const Recipe& recipe)
    : state_(
          std::make_unique<detail::QuantizedState>(detail::checked_wrapped_model(std::move(model), recipe), recipe)) {
  register_tensors();
}

QuantizedModel::~QuantizedModel() = default;

void QuantizedModel::register_tensors() {
  const TensorMap none;
  detail::StateLoader change(none);
  detail::plan_registration(*this, state_->tensors, state_->layers, change);
  change.commit();
}

Tensors QuantizedModel::forward_many(const Tensors& inputs) {
  using detail::TrainingOverride;
  detail::QuantizedLayers& layers = state_->layers;
  const bool training = !layers.converted && is_training();
  const TrainingOverride* outer = TrainingOverride::current();
  const bool frozen = layers.batch_norm_frozen || (outer != nullptr && outer->freezes_statistics());
  const detail::DeferScope defer;
  Tensors outputs;
  {
    const detail::SubstitutionScope own(state_->tensors);
    std::optional<detail::GraphLock> lock;
    if (!layers.converted) lock.emplace(state_->mutex);
    const TrainingOverride mode(
        training, frozen ? TrainingOverride::Statistics::frozen : TrainingOverride::Statistics::follow_mode);
    const auto replace = [&](const detail::LayerCall& call) { return layers.run(call, training); };
    const detail::LayerScope scope(
        layers.index, replace,
        layers.converted ? detail::LayerScope::Discovery::off : detail::LayerScope::Discovery::on);
    outputs = state_->model->call(inputs);
    if (!layers.converted) layers.check_names();
  }
  defer.finish();
  return outputs;
}

void QuantizedModel::calibrate(const Dataset& data) {
  state_->require_unconverted("calibrate");
  const detail::SubstitutionScope own(state_->tensors);
  const Tensors changeable = parameters();
  Tensors before;
  for (const Tensor& parameter : changeable) before.push_back(detail::snapshot(parameter));
  const detail::AtExit undo([&] {
    for (std::size_t index = 0; index < before.size(); ++index)
      detail::handle_of(changeable[index]).value = detail::value_of(before[index]);
  });
  detail::QuantizedLayers calibrated = state_->layers;
  calibrated.calibrate(*state_->model, data);
  state_->layers = std::move(calibrated);
  before.clear();
}

bool QuantizedModel::is_calibrated() const {
  const detail::GraphLock lock(state_->mutex);
  detail::QuantizedLayers& layers = state_->layers;
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    if (!layers.is_ready(layer)) return false;
  }
  return layers.index.size() > 0 || layers.index.unseen().empty();
}

void QuantizedModel::learn_steps(bool weights, bool activations) {
  state_->require_unconverted("learn_steps");
  state_->layers.learn_steps(weights, activations);
  register_tensors();
}

void QuantizedModel::freeze_ranges(bool frozen) {
  state_->require_unconverted("freeze_ranges");
  state_->layers.freeze_ranges(frozen);
}

void QuantizedModel::freeze_batch_norm(bool frozen) {
  state_->require_unconverted("freeze_batch_norm");
  state_->layers.batch_norm_frozen = frozen;
}

bool QuantizedModel::ranges_frozen() const { return state_->layers.ranges_frozen; }
bool QuantizedModel::batch_norm_frozen() const { return state_->layers.batch_norm_frozen; }
bool QuantizedModel::is_converted() const { return state_->layers.converted; }
Recipe QuantizedModel::recipe() const { return state_->layers.recipe; }
Device QuantizedModel::device() const { return state_->device; }

void QuantizedModel::convert() {
  if (is_converted()) return;
  detail::QuantizedLayers converted = state_->layers;
  converted.convert();
  const TensorMap none;
  detail::StateLoader change(none);
  detail::plan_new_layers(*this, *state_, std::move(converted), change);
  change.commit();
}

std::vector<QuantizedLayerInfo> QuantizedModel::layers() const {
  const detail::GraphLock lock(state_->mutex);
  std::vector<QuantizedLayerInfo> all;
  for (std::size_t layer = 0; layer < state_->layers.index.size(); ++layer) all.push_back(state_->layers.info(layer));
  return all;
}

std::size_t QuantizedModel::weight_bytes() const {
  const detail::GraphLock lock(state_->mutex);
  return detail::model_bytes(state_->layers.index, state_->layers.recipe);
}

std::string QuantizedModel::summary() const {
  const detail::GraphLock lock(state_->mutex);
  return state_->layers.summary();
}

void QuantizedModel::before_mode_change(bool training) {
  if (training) state_->require_unconverted("train");
}

std::shared_ptr<void> QuantizedModel::preserve_own_state() {
  // A first step computes its ranges at once, so it can be neither planned nor taken for a typical one.
  if (!is_calibrated())
    detail::fail("estimate_step_memory: the QuantizedModel has no ranges yet; call calibrate() first");
  return std::make_shared<detail::RangeRestorer>(state_->layers);
}

void QuantizedModel::after_move(Device device) {
  state_->layers.move_to(device);
  state_->device = device;
  for (const auto& entry : detail::dropped_parameters(state_->layers)) {
    detail::rebind(entry.second, detail::without_values(entry.second, device));
  }
}

void QuantizedModel::save(const std::string& path) const {
  const detail::GraphLock lock(state_->mutex);
  detail::TensorFile file;
  detail::add_float_tensors(*state_, "", false, file.tensors);
  file.metadata[detail::kManifestKey] = detail::save_layers(state_->layers, "", file.tensors);
  detail::save_safetensors(path, file);
}

// A state has no metadata, so the manifest goes as a tensor of bytes.
void QuantizedModel::save_own_state(const std::string& prefix, TensorMap& state) const {
  const detail::GraphLock lock(state_->mutex);
  detail::add_float_tensors(*state_, prefix, true, state);
  const std::string manifest = detail::save_layers(state_->layers, prefix, state);
  state[prefix + detail::kManifestKey] =
      from_memory(manifest.data(), {static_cast<std::int64_t>(manifest.size())}, DType::u8);
}

void QuantizedModel::plan_load(const std::string& manifest, const std::string& prefix, detail::StateLoader& loader,
                               detail::FunctionRef<void()> consumed) {
  detail::QuantizedLayers loaded =
      detail::load_layers(manifest, state_->fresh_index(), device(), prefix, loader, consumed);
  const auto dropped = detail::dropped_parameters(loaded);
  for (const detail::OwnTensors::Entry& entry : state_->tensors.entries) {
    if (dropped.count(detail::TensorAccess::identity(entry.own)) == 0) loader.expect(prefix + entry.name, entry.own);
  }
  loaded.from_elsewhere = loaded.converted || detail::gives_other_weights(*state_, prefix, loader.given());
  detail::keep_step_identities(state_->layers, loaded, loader);
  detail::plan_new_layers(*this, *state_, std::move(loaded), loader);
}

void QuantizedModel::load_own_state(const std::string& prefix, detail::StateLoader& loader) {
  const Tensor manifest = loader.take(prefix + detail::kManifestKey);
  if (!manifest.defined()) {  // the float model's state
    state_->require_unconverted("load_state");
    for (const detail::OwnTensors::Entry& entry : state_->tensors.entries)
      loader.expect(prefix + entry.name, entry.own);
    detail::QuantizedLayers unrepaired = state_->layers;
    detail::forget_repairs(unrepaired);
    unrepaired.from_elsewhere = detail::gives_other_weights(*state_, prefix, loader.given());
    detail::plan_new_layers(*this, *state_, std::move(unrepaired), loader);
    return;
  }
  const detail::ErrorSubject subject("load_state");
  const std::vector<std::uint8_t> bytes = manifest.to_vector<std::uint8_t>();
  plan_load({bytes.begin(), bytes.end()}, prefix, loader, [] {});
}

void QuantizedModel::load_bytes(const detail::Bytes& bytes, const std::string& name) {
  const detail::Override with_values(detail::graph_thread().shapes_only, false);
  TensorMap tensors;
  detail::StateLoader loader(tensors);
  {
    const detail::ErrorSubject subject(name);
    const detail::ArrayFile file = detail::read_safetensors(bytes);
    const auto manifest = file.metadata.find(detail::kManifestKey);
    if (manifest == file.metadata.end()) {
      detail::fail_on_input(
          "it holds tensors, but not a quantized model; float weights go through load_tensors() and load_state()");
    }
    for (const auto& [key, array] : file.arrays) {
      tensors[key] = wrap_memory(array.bytes.data, array.shape, array.dtype, array.bytes.owner);
    }
    plan_load(manifest->second, "", loader, [&] { detail::release_mapped_pages(bytes); });
  }
  loader.leave_in_eval(*this);
  loader.prepare(name);
  loader.commit();
}

void QuantizedModel::load(const std::string& path) { load_bytes(detail::map_file(path), path); }

void QuantizedModel::load(const void* bytes, std::size_t size) {
  if (bytes == nullptr && size > 0) detail::fail("QuantizedModel::load: the bytes are null");
  load_bytes(detail::Bytes::borrowed(bytes, size), "the model in memory");
}

}  // namespace torshq
