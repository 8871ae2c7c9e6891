#include "quant/model_graph.hpp"

#include "graph/model_file.hpp"
#include "io/file.hpp"
#include "io/tensor_file.hpp"
#include "quant/save_model.hpp"
#include "runtime/state_loader.hpp"

namespace torshq {
namespace detail {
namespace {

// The modules that a QuantizedModel wraps go by its own path, as their tensors do.
void note_paths(Module& model, const std::string& prefix, std::unordered_map<const Module*, std::string>& paths) {
  for (const auto& [path, module] : model.named_modules()) {
    paths.emplace(module, dotted(prefix, path));
    if (&float_model_of(*module) != module) note_paths(float_model_of(*module), dotted(prefix, path), paths);
  }
}

}  // namespace

Graph captured_graph(CapturedFunction forward, Module& model, const std::vector<ValueType>& examples,
                     const CaptureRequest& request) {
  NamedTensors state;
  for (const auto& [path, module] : model.named_modules()) {
    for (const NamedTensors* kind : {&module->own_parameters(), &module->own_buffers()}) {
      for (const auto& [name, tensor] : *kind) state.emplace_back(dotted(path, name), tensor);
    }
  }
  const TrainingOverride evaluating(false);
  const auto leaving_state = [&](const Tensors& inputs) {
    return call_leaving_state(ErrorSubject::prefix(), state, [&] { return forward(inputs); });
  };
  Graph graph = capture_for_any_size(leaving_state, examples, model.device(), request);
  graph.state = std::move(state);
  std::unordered_map<const Module*, std::string> paths;
  note_paths(model, "", paths);
  graph.visit_nodes([&](Node& node) {
    if (const auto found = paths.find(std::exchange(node.module, nullptr)); found != paths.end())
      node.path = found->second;
  });
  return graph;
}

void apply_options(Graph& graph, const SaveModelOptions& options) {
  if (!options.dynamic_axes.empty() || !options.size_ranges.empty()) {
    fail_on_input("a loaded model keeps the dynamic axes of its file, so dynamic_axes and size_ranges must be empty");
  }
  rename_ports(graph, options);
}

Graph graph_of(Module& model, const Tensors& examples, const CaptureRequest& request) {
  for (std::size_t input = 0; input < examples.size(); ++input) {
    if (!examples[input].defined()) fail_on_input("example input ", input, " is undefined");
  }
  if (QuantizedModel* quantized = module_as<QuantizedModel>(model))
    return QuantizedAccess::graph(*quantized, examples, request);
  const GraphModel* loaded = module_as<GraphModel>(model);
  if (loaded == nullptr)
    return captured_graph([&](const Tensors& inputs) { return model.call(inputs); }, model, types_of(examples),
                          request);
  Graph graph = graph_in(*loaded);
  apply_options(graph, request.options);
  return graph;
}

}  // namespace detail

void save_model(const std::string& path, Module& model, const Tensors& example_inputs,
                const SaveModelOptions& options) {
  detail::require_extension_of(".safetensors", path);
  detail::TensorFile file;
  {
    const detail::ErrorSubject subject("save_model");
    const detail::Graph graph = detail::graph_of(model, example_inputs, {options, true});
    detail::FormWriter forms(file.tensors);
    if (QuantizedModel* quantized = detail::module_as<QuantizedModel>(model))
      detail::QuantizedAccess::write_converted(*quantized, forms, file);
    detail::write_graph(graph, forms, file);
  }
  detail::save_sealed(path, std::move(file));
}

}  // namespace torshq
