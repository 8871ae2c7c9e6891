#include <algorithm>
#include <set>

#include "autograd/tape.hpp"
#include "base/host.hpp"
#include "io/file.hpp"
#include "onnx/export/ports.hpp"
#include "onnx/export/rewrite.hpp"
#include "onnx/export/translation.hpp"
#include "quant/quantized_model.hpp"

namespace torshq {
namespace detail::onnx::exporting {
namespace {

// The graph goes on using the old names, behind an Identity.
void rename_ports(GraphProto& graph, bool inputs, const std::vector<std::string>& given) {
  if (given.empty()) return;
  std::vector<ValueInfo>& ports = inputs ? graph.inputs : graph.outputs;
  const std::vector<std::string> names = port_names(inputs ? "input" : "output", given, ports.size());
  Writer writer(graph);
  for (std::size_t port = 0; port < ports.size(); ++port) {
    const std::string& name = names[port];
    if (name == ports[port].name) continue;
    if (writer.fresh_name(name) != name) fail("save_onnx: the graph already has a value named \"", name, "\"");
    const std::string old = std::exchange(ports[port].name, name);
    graph.nodes.insert(inputs ? graph.nodes.begin() : graph.nodes.end(),
                       {"Identity", {inputs ? name : old}, {inputs ? old : name}});
  }
}

// Until the next opset, a pool in ceil mode kept a last window that lies in the padding alone.
std::int64_t opset_for(const GraphProto& graph) {
  const auto rounds_up = [](const NodeProto& node) { return node.find("ceil_mode") != nullptr; };
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), rounds_up) ? kOpset + 1 : kOpset;
}

ModelProto model_for(Module& model, const Tensors& inputs, const SaveOnnxOptions& options, Findings& widened) {
  const OnnxModel* loaded = module_as<OnnxModel>(float_model_of(model));
  if (loaded == nullptr) {
    GraphProto graph = graph_from_capture(model, inputs, options, widened);
    return {kIrVersion, {{"", opset_for(graph)}}, {}, {}, {}, std::move(graph)};
  }

  if (!options.dynamic_axes.empty()) {
    fail("save_onnx: a loaded model keeps the dynamic axes of its file, so dynamic_axes must be empty");
  }
  QuantizedModel* quantized = module_as<QuantizedModel>(model);
  if (quantized != nullptr && !inputs.empty()) {
    const ModeScope unread(Mode::deferred);
    model.call(inputs);  // finds the layers of a model that has not run yet
  }
  ModelProto result = rewritten_model(*loaded, quantized, widened);
  rename_ports(result.graph, true, options.input_names);
  rename_ports(result.graph, false, options.output_names);
  return result;
}

}  // namespace

std::vector<std::string> port_names(const char* kind, const std::vector<std::string>& given, std::size_t count) {
  if (!given.empty() && given.size() != count) {
    fail("save_onnx: ", kind, "_names has ", given.size(), " names, but the model has ", count, ' ', kind,
         count == 1 ? "" : "s");
  }
  if (std::count(given.begin(), given.end(), "") != 0) fail("save_onnx: a name in ", kind, "_names is empty");
  std::vector<std::string> names = given;
  while (names.size() < count) names.push_back(names.empty() ? kind : text(kind, '_', names.size()));
  return names;
}

AxisNames make_axes_dynamic(std::vector<ValueInfo>& inputs, const SaveOnnxOptions& options) {
  std::vector<std::string> names;
  for (const ValueInfo& input : inputs) names.push_back(input.name);
  AxisNames all(inputs.size());
  for (const auto& [input, axes] : options.dynamic_axes) {
    const auto position = static_cast<std::size_t>(std::find(names.begin(), names.end(), input) - names.begin());
    if (position == names.size()) {
      fail("save_onnx: dynamic_axes names \"", input, "\", but the inputs are ", quoted_list(names));
    }
    std::vector<Dimension>& shape = inputs[position].shape;
    const int rank = static_cast<int>(shape.size());
    for (const auto& [given, name] : axes) {
      if (given < -rank || given >= rank) fail("save_onnx: \"", input, "\" has ", rank, " axes, so no axis ", given);
      if (name.empty()) fail("save_onnx: the dynamic axis ", given, " of \"", input, "\" needs a name");
      const int axis = given < 0 ? given + rank : given;
      all[position][axis] = name;
      shape[static_cast<std::size_t>(axis)] = {-1, name};
    }
  }
  return all;
}

void require_distinct_ports(const GraphProto& graph) {
  std::set<std::string> names;
  for (const auto* ports : {&graph.inputs, &graph.outputs}) {
    for (const ValueInfo& port : *ports) {
      if (!names.insert(port.name).second) fail("save_onnx: two inputs or outputs are named \"", port.name, "\"");
    }
  }
}

}  // namespace detail::onnx::exporting

void save_onnx(const std::string& path, Module& model, const Tensors& example_inputs, const SaveOnnxOptions& options) {
  detail::AtomicFile file(path);
  detail::onnx::exporting::Findings widened;
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const detail::TrainingOverride evaluating(false);
  detail::onnx::ModelProto written = detail::onnx::exporting::model_for(model, example_inputs, options, widened);
  written.producer = "torshq";
  written.producer_version.clear();
  detail::onnx::serialize(written, file);
  file.commit();
  for (const std::string& line : widened.lines()) detail::warn("save_onnx: " + line);
}

}  // namespace torshq
