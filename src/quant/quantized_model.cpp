#include "quant/quantized_model.hpp"

#include <algorithm>
#include <atomic>
#include <optional>
#include <unordered_map>

#include "base/host.hpp"
#include "base/out_of_memory.hpp"
#include "graph/model_file.hpp"
#include "io/file.hpp"
#include "io/safetensors.hpp"
#include "io/tensor_file.hpp"
#include "io/tensor_files.hpp"
#include "ops/shape/creation.hpp"
#include "plan/lock.hpp"
#include "plan/queue.hpp"
#include "quant/graph_layers.hpp"
#include "quant/layer_owners.hpp"
#include "quant/model_graph.hpp"
#include "quant/reference_model.hpp"
#include "quant/state_file.hpp"
#include "train/ranks.hpp"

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
      handle_of(own).may_be_unsaved = handle_of(wrapped).may_be_unsaved;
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
      : model(std::move(wrapped)), tensors(*model), layers(recipe, fresh_index(recipe)), device(model->device()) {
    layers.batch_norm_frozen = module_as<GraphModel>(*model) != nullptr;  // its statistics are of data that is gone
  }

  LayerIndex fresh_index(const Recipe& recipe) const {
    const SubstitutionScope own(tensors);
    return LayerIndex(*model, recipe);
  }

  void require_unconverted(const char* method) const {
    if (layers.converted) fail(method, ": the model is converted, so it has no float weights and stays in eval()");
  }

  // As its graph would have a quantized layer. Before the layers are known, the recipe answers.
  static bool quantizes_a_layer(const QuantizedLayers& chosen) {
    if (chosen.index.attention().quantizes_any(chosen.recipe)) return true;
    for (std::size_t layer = 0; layer < chosen.index.size(); ++layer) {
      if (!chosen.recipe.precision_of(chosen.index[layer].name).is_float()) return true;
    }
    return chosen.index.size() == 0 && !chosen.converted &&
           (!chosen.recipe.others.is_float() || !chosen.recipe.layers.empty());
  }

  // The wrapped model's forward, with these layers in place of its own.
  Tensors call_with(QuantizedLayers& chosen, const Tensors& inputs, bool training) const {
    const TrainingOverride* outer = TrainingOverride::current();
    const bool frozen = chosen.batch_norm_frozen || (outer != nullptr && outer->freezes_statistics());
    const SubstitutionScope own(tensors);
    const TrainingOverride mode(
        training, frozen ? TrainingOverride::Statistics::frozen : TrainingOverride::Statistics::follow_mode);
    const ExactScope exact(!training && quantizes_a_layer(chosen));
    const auto replace = [&](const LayerCall& call) { return chosen.run(call, training); };
    LayerScope scope(chosen.index, replace, chosen.converted ? LayerScope::Discovery::off : LayerScope::Discovery::on,
                     &chosen.recipe);
    if (chosen.converted) scope.accept_one_turn();
    Tensors outputs = model->call(inputs);
    if (!chosen.converted) chosen.check_names();
    check_counted_uses(chosen.index, scope);
    return outputs;
  }

  void check_counted_uses(const LayerIndex& index, const LayerScope& finished) const {
    for (std::size_t layer = 0; layer < index.size(); ++layer) {
      const std::vector<std::string>& uses = index[layer].uses;
      const std::size_t calls = finished.calls_of(layer);
      if (uses.empty() || !is_counted_use(uses[0]) || calls == 0 || calls == uses.size() ||
          has_warned_of_uses.exchange(true))
        continue;
      warn(text("QuantizedModel: layer \"", index[layer].name, "\" has an input range for each of its ", uses.size(),
                " calls, but this forward() made ", calls,
                "; calibrate on both kinds of input, so that they share one"));
    }
  }

  // Null unless they are converted, and the wrapped model is a graph. Any other forward() may depend on anything, so it
  // runs at each call.
  std::shared_ptr<const Graph> graph_to_run(QuantizedLayers& chosen, Device home) const {
    const GraphModel* floats = module_as<GraphModel>(*model);
    return floats != nullptr && chosen.converted
               ? std::make_shared<Graph>(with_layers(*floats, tensors.table, chosen, home))
               : nullptr;
  }

  Graph graph_to_save(QuantizedModel& owner, QuantizedLayers& chosen, const std::vector<ValueType>& example,
                      const CaptureRequest& request) const {
    const GraphModel* floats = module_as<GraphModel>(*model);
    if (floats != nullptr) chosen.require_complete("QuantizedModel");
    const auto forward = [&](const Tensors& inputs) { return call_with(chosen, inputs, false); };
    Graph graph = floats != nullptr ? with_layers(*floats, tensors.table, chosen, device)
                                    : captured_graph(forward, owner, example, request);
    if (floats != nullptr) apply_options(graph, request.options);
    drop_float_weights(graph, chosen);
    return graph;
  }

  void note_float_model(QuantizedLayers& chosen) const {
    if (!chosen.float_checksum && !chosen.from_elsewhere) chosen.float_checksum = parameter_checksum(*model);
  }

  std::shared_ptr<Module> model;
  OwnTensors tensors;
  QuantizedLayers layers;
  Device device;
  std::shared_ptr<const Graph> shipped;  // from graph_to_run()
  mutable std::atomic<bool> has_warned_of_uses{false};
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
  // Optimizers save their state by position.
  std::stable_partition(parameters.begin(), parameters.end(),
                        [](const auto& entry) { return !handle_of(entry.second).may_be_unsaved; });
  loader.replace_tensors(model, std::move(parameters), std::move(buffers));
}

void plan_new_layers(Module& model, QuantizedState& state, QuantizedLayers layers, StateLoader& loader) {
  plan_registration(model, state.tensors, layers, loader);
  if (layers.converted) {
    loader.leave_in_eval(model);
    plan_release_of_float_weights(state, layers, loader);
  }
  std::shared_ptr<const Graph> shipped = state.graph_to_run(layers, state.device);
  loader.on_commit([&state, shipped, next = std::make_shared<QuantizedLayers>(std::move(layers))] {
    state.layers = std::move(*next);
    state.shipped = shipped;
  });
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
    for (std::size_t use = 0; use < std::min(from.use_inputs.size(), to.use_inputs.size()); ++use)
      keep(from.use_inputs[use], to.use_inputs[use]);
    if (from.weight != nullptr && to.weight != nullptr && old_layers.slot(earlier).twin == earlier) {
      keep(from.weight->quantizer, to.weight->quantizer);
    }
  }
}

// Repairs fit the weights that they were made for, and the ranges fit the repairs, so both are to be made again.
void forget_repairs(QuantizedLayers& layers) {
  bool repaired = false;
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    const LayerSlot& slot = layers.slot(layer);
    repaired = repaired || slot.settings.needs_calibration() ||
               (slot.state.weight != nullptr && slot.state.weight->chosen != nullptr);
  }
  layers.index.unfold_norms();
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
void add_float_tensors(const QuantizedState& state, const QuantizedLayers& layers, const std::string& prefix,
                       bool every_name, TensorMap& tensors) {
  auto left_out = dropped_parameters(layers);
  for (const OwnTensors::Entry& entry : state.tensors.entries) {
    if (left_out.count(TensorAccess::identity(entry.own)) != 0) continue;
    tensors[prefix + entry.name] = snapshot(entry.own);
    if (!every_name) left_out[TensorAccess::identity(entry.own)] = entry.own;
  }
}

void write_layers(const QuantizedState& state, QuantizedLayers& layers, FormWriter& forms, TensorFile& file) {
  state.note_float_model(layers);
  add_float_tensors(state, layers, "", false, file.tensors);
  file.metadata[kManifestKey] = save_layers(layers, "", forms, kModelFormatVersion);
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

Graph QuantizedAccess::graph(QuantizedModel& model, const Tensors& examples, const CaptureRequest& request) {
  QuantizedState& state = *model.state_;
  const GraphLock lock(state.mutex);
  if (!state.layers.converted && !examples.empty() && module_as<GraphModel>(*state.model) != nullptr) {
    const AsideScope aside;
    const ModeScope unread(Mode::deferred);
    state.call_with(state.layers, Batch{examples, {}}.to(state.device).inputs, false);
  }
  if (state.layers.example.empty() && !state.layers.converted) state.layers.example = types_of(examples);
  return state.graph_to_save(model, state.layers, types_of(examples), request);
}

void QuantizedAccess::write_converted(QuantizedModel& model, FormWriter& forms, TensorFile& file) {
  const GraphLock lock(model.state_->mutex);
  QuantizedLayers converted = model.state_->layers;
  if (!converted.converted) converted.convert();
  write_layers(*model.state_, converted, forms, file);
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

std::vector<std::string> attention_names(Module& model, const Tensors& example_inputs) {
  detail::LayerIndex index(model);
  index.discover(model, example_inputs);
  return index.attention().products();
}

std::vector<FloatWeight> float_weights(Module& model, const Tensors& example_inputs) {
  detail::LayerIndex index(model);
  index.discover(model, example_inputs);
  detail::add_untaken_layers(index, model);
  return detail::float_weights_in(index);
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

// A look at a calibrated model's outputs must not train it, only because nobody has called eval().
bool QuantizedModel::trains_now() const {
  detail::QuantizedLayers& layers = state_->layers;
  if (layers.converted || !is_training()) return false;
  if (mode_ == detail::ModuleMode::train || detail::TrainingOverride::current() != nullptr) return true;
  for (const auto& recorder : detail::op_hooks().recorders) {
    if (recorder->is_recording()) return true;
  }
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    if (layers.slot(layer).calibrated) return false;
  }
  return !layers.attention_calibrated;
}

Tensors QuantizedModel::forward_many(const Tensors& inputs) {
  if (state_->shipped != nullptr) return state_->shipped->run(inputs);
  detail::QuantizedLayers& layers = state_->layers;
  const detail::DeferScope defer;
  Tensors outputs;
  {
    std::optional<detail::GraphLock> lock;
    if (!layers.converted) lock.emplace(state_->mutex);
    outputs = state_->call_with(layers, inputs, trains_now());
    if (!layers.converted && layers.example.empty()) layers.example = detail::types_of(inputs);
  }
  defer.finish();
  return outputs;
}

void QuantizedModel::calibrate(const Dataset& data) { calibrate_on(data, nullptr); }

void QuantizedModel::calibrate(const Dataset& data, Collectives& ranks) {
  if (!state_->layers.steps().empty()) detail::fail("calibrate: on several ranks, it must come before learn_steps()");
  detail::require_same_job("calibrate", ranks, detail::text(data.size(), " batches and the recipe ", recipe().json()));
  detail::SharedCalibration shared{detail::LayerOwners(ranks), state_->fresh_index({})};
  calibrate_on(data, &shared);
}

void QuantizedModel::calibrate_on(const Dataset& data, detail::SharedCalibration* shared) {
  state_->require_unconverted("calibrate");
  const detail::SubstitutionScope own(state_->tensors);
  Tensors changeable = parameters();
  for (const Tensor& buffer : buffers()) changeable.push_back(buffer);
  Tensors before;
  for (const Tensor& parameter : changeable) before.push_back(detail::snapshot(parameter));
  const detail::AtExit undo([&] {
    for (std::size_t index = 0; index < before.size(); ++index)
      detail::handle_of(changeable[index]).value = detail::value_of(before[index]);
  });
  detail::QuantizedLayers calibrated = state_->layers;
  calibrated.calibrate(*state_->model, data, shared);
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
  state_->note_float_model(converted);
  const TensorMap none;
  detail::StateLoader change(none);
  detail::plan_new_layers(*this, *state_, std::move(converted), change);
  change.commit();
}

std::vector<QuantizedLayerInfo> QuantizedModel::layers() const {
  const detail::GraphLock lock(state_->mutex);
  std::vector<QuantizedLayerInfo> all;
  for (std::size_t layer = 0; layer < state_->layers.index.size(); ++layer) all.push_back(state_->layers.info(layer));
  for (QuantizedLayerInfo& given : state_->layers.given_info()) all.push_back(std::move(given));
  return all;
}

std::vector<QuantizedLayerInfo> QuantizedModel::attention() const {
  const detail::GraphLock lock(state_->mutex);
  std::vector<QuantizedLayerInfo> all;
  for (const auto& [name, precision] : state_->layers.index.attention().precisions(state_->layers.recipe))
    all.push_back({name, precision, {}, {}, 0, {}, {}});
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
  state_->shipped = state_->graph_to_run(state_->layers, device);
  state_->device = device;
  for (const auto& entry : detail::dropped_parameters(state_->layers)) {
    detail::rebind(entry.second, detail::without_values(entry.second, device));
  }
}

void QuantizedModel::save(const std::string& path) const {
  constexpr std::int64_t kMostSizes = 1024;  // nobody has asked for the checks, so they are kept short
  detail::require_extension_of(".safetensors", path);
  const detail::GraphLock lock(state_->mutex);
  detail::TensorFile file;
  detail::FormWriter forms(file.tensors);
  detail::write_layers(*state_, state_->layers, forms, file);
  detail::QuantizedLayers layers = state_->layers;  // a capture at another size may find layers that no data reached
  const auto add_graph = [&] {
    const detail::ErrorSubject subject(path);
    detail::write_graph(
        state_->graph_to_save(const_cast<QuantizedModel&>(*this), layers, layers.example, {{}, true, kMostSizes}),
        forms, file);
  };
  std::optional<std::string> failure;
  if (!layers.lacking_data().empty()) {
    failure = "it is not calibrated";
  } else if (detail::module_as<GraphModel>(*state_->model) != nullptr) {
    add_graph();
  } else if (layers.example.empty() || !detail::kSurvivesFailure) {
    failure = "its graph needs example inputs, which save_model() takes";
  } else {
    failure = detail::failure_of(add_graph);
  }
  if (failure) {
    detail::warn(path + " loads only into a QuantizedModel, and not with load_model(): " + *failure);
    file.metadata[detail::kWhyNoGraphKey] = *failure;
  }
  detail::save_sealed(path, std::move(file));
}

// A state has no metadata, so the manifest goes as a tensor of bytes.
void QuantizedModel::save_own_state(const std::string& prefix, TensorMap& state) const {
  const detail::GraphLock lock(state_->mutex);
  state_->note_float_model(state_->layers);
  detail::add_float_tensors(*state_, state_->layers, prefix, true, state);
  detail::FormWriter forms(state);
  const std::string manifest =
      detail::save_layers(state_->layers, prefix, forms, 1);  // it has no graph and no checksum
  state[prefix + detail::kManifestKey] =
      from_memory(manifest.data(), {static_cast<std::int64_t>(manifest.size())}, DType::u8);
}

void QuantizedModel::plan_load(const std::string& manifest, const std::string& prefix, detail::StateLoader& loader,
                               detail::FunctionRef<void()> consumed) {
  detail::QuantizedLayers loaded =
      detail::load_layers(detail::Json::parse(manifest, detail::ErrorSubject::prefix() + "the manifest"),
                          state_->fresh_index({}), device(), prefix, loader, consumed);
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
    unrepaired.float_checksum.reset();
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
    const detail::TensorFile file = detail::open_model_file(bytes);
    const auto manifest = file.metadata.find(detail::kManifestKey);
    if (manifest == file.metadata.end()) {
      if (file.metadata.count(detail::kGraphKey) != 0)
        detail::fail_on_input("it was not saved from a QuantizedModel; load_model() reads it");
      detail::fail_on_input(
          "it holds tensors, but not a quantized model; float weights go through load_tensors() and load_state()");
    }
    for (const auto& [key, tensor] : file.tensors) {
      if (key.rfind(detail::kGraphTensors, 0) != 0) tensors[key] = tensor;
    }
    // Codes are packed afresh. With the rest copied, nothing depends on the file afterwards.
    for (const detail::OwnTensors::Entry& entry : state_->tensors.entries) {
      const auto found = tensors.find(entry.name);
      if (found == tensors.end() || !bytes.mapped) continue;
      found->second =
          from_memory(detail::value_of(found->second).buffer->data, found->second.shape(), found->second.dtype());
      detail::release_mapped_pages(bytes);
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
