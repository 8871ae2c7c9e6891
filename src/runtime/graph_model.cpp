#include "runtime/graph_model.hpp"

#include <algorithm>
#include <map>

#include "graph/model_file.hpp"
#include "io/file.hpp"
#include "plan/queue.hpp"
#include "runtime/graph_access.hpp"
#include "runtime/graph_replays.hpp"

namespace torshq {
namespace detail {
namespace {

class LoadedLayer final : public Module {
 public:
  Tensor add_state(const std::string& name, const Tensor& initial, bool is_buffer) {
    return is_buffer ? add_buffer(name, initial) : add_parameter(name, initial);
  }

 protected:
  Tensors forward_many(const Tensors& /*inputs*/) override {
    fail("Module '", running_module_path(), "': a layer of a loaded model runs only as part of it");
  }
};

std::vector<std::string> names_of_values(const std::vector<ModelPort>& values) {
  std::vector<std::string> names;
  for (const ModelPort& value : values) names.push_back(value.name);
  return names;
}

}  // namespace

const Graph& graph_in(const GraphModel& model) { return *model.graph_; }

void GraphAccess::install(GraphModel& model, Graph graph) {
  std::map<std::string, LoadedLayer*> layers;
  const auto layer_at = [&](const std::string& path) {
    LoadedLayer*& layer = layers[path];
    if (layer == nullptr) layer = &model.add<LoadedLayer>(path);
    return layer;
  };
  for (const auto& [name, tensor] : graph.state) {
    const std::size_t dot = name.rfind('.');
    if (dot != std::string::npos && dot != 0) {
      layer_at(name.substr(0, dot))->add_state(name.substr(dot + 1), tensor, !tensor.is_parameter());
    } else {
      tensor.is_parameter() ? model.add_parameter(name, tensor) : model.add_buffer(name, tensor);
    }
  }
  graph.visit_nodes([&](Node& node) {
    if (node.path) node.module = node.path->empty() ? static_cast<Module*>(&model) : layer_at(*node.path);
  });
  for (const auto& named : layers) model.layers_.push_back(named.second);
  *model.graph_ = std::move(graph);
  model.eval();
}

std::shared_ptr<GraphModel> GraphAccess::loaded(const Bytes& bytes, const std::string& name) {
  const Override with_values(graph_thread().shapes_only, false);
  const ErrorSubject subject(name);
  std::shared_ptr<GraphModel> model(new GraphModel);
  install(*model, read_graph(open_model_file(bytes), [&] { release_mapped_pages(bytes); }));
  return model;
}

}  // namespace detail

GraphModel::GraphModel()
    : graph_(std::make_unique<detail::Graph>()), replays_(std::make_unique<detail::GraphReplays>()) {}
GraphModel::~GraphModel() = default;

const std::vector<ModelPort>& GraphModel::inputs() const { return graph_->inputs; }
const std::vector<ModelPort>& GraphModel::outputs() const { return graph_->outputs; }
std::vector<std::string> GraphModel::input_names() const { return detail::names_of_values(inputs()); }
std::vector<std::string> GraphModel::output_names() const { return detail::names_of_values(outputs()); }

TensorMap GraphModel::run(const TensorMap& named_inputs) {
  std::vector<std::string> names = input_names();
  for (const detail::DefaultInput& input : graph_->defaults) names.push_back(input.port.name);
  const auto refuse = [&](const std::string& name, const char* cause) {
    std::string listed;
    for (const std::string& known : names) listed += (listed.empty() ? "" : ", ") + detail::excerpt(known);
    detail::fail(graph_->title, "::run: the input ", detail::excerpt(name), cause, "; the model takes ",
                 names.empty() ? "none" : listed);
  };
  for (const auto& entry : named_inputs) {
    if (std::find(names.begin(), names.end(), entry.first) == names.end()) refuse(entry.first, " is not known");
  }
  Tensors ordered;
  for (const std::string& name : names) {
    const auto given = named_inputs.find(name);
    if (given == named_inputs.end() && ordered.size() < inputs().size()) refuse(name, " is missing");
    ordered.push_back(given != named_inputs.end() ? given->second : Tensor());
  }
  if (named_inputs.size() == inputs().size()) ordered.resize(inputs().size());
  const Tensors results = call(ordered);
  TensorMap named;
  for (std::size_t index = 0; index < results.size(); ++index) named[outputs()[index].name] = results[index];
  return named;
}

Device GraphModel::device() const { return graph_->state.empty() ? graph_->device : graph_->state[0].second.device(); }

Tensors GraphModel::forward_many(const Tensors& inputs) {
  const detail::Override in_training(detail::op_hooks().module_learns_statistics, &detail::learns_statistics);
  const bool trains = is_training() || std::any_of(layers_.begin(), layers_.end(),
                                                   [](const Module* layer) { return layer->is_training(); });
  if (trains) replays_->forget();  // they hold weights that are about to be replaced
  return trains ? graph_->run(inputs) : replays_->run(*graph_, inputs);
}

void GraphModel::after_move(Device device) {
  detail::Graph moved = *graph_;
  moved.move_to(device);
  *graph_ = std::move(moved);
  replays_->forget();
}

std::shared_ptr<GraphModel> load_model(const std::string& path) {
  return detail::GraphAccess::loaded(detail::map_file(path), path);
}

std::shared_ptr<GraphModel> load_model(const void* bytes, std::size_t size) {
  if (bytes == nullptr && size > 0) detail::fail("load_model: the bytes are null");
  return detail::GraphAccess::loaded(detail::Bytes::borrowed(bytes, size), "the model in memory");
}

}  // namespace torshq
