#include "graph/dynamic_axes.hpp"

#include <algorithm>
#include <map>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "base/out_of_memory.hpp"
#include "graph/size_proof.hpp"
#include "graph/state_links.hpp"

namespace torshq::detail {
namespace {

using InputTypes = std::vector<ValueType>;

std::vector<ModelPort> plain_ports(const char* kind, std::size_t count) {
  std::vector<ModelPort> ports;
  while (ports.size() < count)
    ports.push_back({ports.empty() ? kind : text(kind, '_', ports.size()), DType::f32, true, {}, {}});
  return ports;
}

void rename(std::vector<ModelPort>& ports, const char* kind, const std::vector<std::string>& names) {
  if (!names.empty() && names.size() != ports.size()) {
    fail_on_input(kind, "_names has ", names.size(), " names, but the model has ", ports.size(), ' ', kind,
                  ports.size() == 1 ? "" : "s");
  }
  if (std::count(names.begin(), names.end(), "") != 0) fail_on_input("a name in ", kind, "_names is empty");
  for (std::size_t port = 0; port < names.size(); ++port) ports[port].name = names[port];
}

std::vector<DynamicAxis> declared_axes(const std::vector<ModelPort>& inputs, const InputTypes& examples,
                                       const SaveModelOptions& options) {
  std::vector<std::string> names;
  for (const ModelPort& input : inputs) names.push_back(input.name);
  std::vector<DynamicAxis> axes;
  for (const auto& [input, named] : options.dynamic_axes) {
    const auto position = static_cast<std::size_t>(std::find(names.begin(), names.end(), input) - names.begin());
    if (position == names.size())
      fail_on_input("dynamic_axes names \"", input, "\", but the inputs are ", quoted_list(names));
    const Shape& shape = examples[position].shape;
    for (const auto& [given, name] : named) {
      if (given < -shape.rank() || given >= shape.rank())
        fail_on_input("\"", input, "\" has ", shape.rank(), " axes, so no axis ", given);
      if (name.empty()) fail_on_input("the dynamic axis ", given, " of \"", input, "\" needs a name");
      if (given < 0 && named.count(given + shape.rank()) != 0)
        fail_on_input("axis ", given, " of \"", input, "\" is named twice");
      auto axis = std::find_if(axes.begin(), axes.end(),
                               [&wanted = name](const DynamicAxis& known) { return known.name == wanted; });
      if (axis == axes.end()) axis = axes.insert(axis, {name, {}, shape[given]});
      if (axis->example != shape[given]) {
        fail_on_input("the axes named \"", name, "\" are of two sizes in the example, ", axis->example, " and ",
                      shape[given]);
      }
      axis->places.emplace_back(position, given < 0 ? given + shape.rank() : given);
    }
  }
  return axes;
}

// The first axis of the first input that has one, and of all that agree with it.
std::vector<DynamicAxis> batch_axis(const InputTypes& examples) {
  std::vector<DynamicAxis> axes;
  for (std::size_t input = 0; input < examples.size(); ++input) {
    const Shape& shape = examples[input].shape;
    if (!shape.empty() && axes.empty()) axes.push_back({"batch", {}, shape[0]});
    if (!shape.empty() && shape[0] == axes[0].example) axes[0].places.emplace_back(input, 0);
  }
  return axes;
}

void give_ranges(std::vector<DynamicAxis>& axes, const SaveModelOptions& options) {
  for (const auto& [name, range] : options.size_ranges) {
    const auto axis = std::find_if(axes.begin(), axes.end(),
                                   [&wanted = name](const DynamicAxis& known) { return known.name == wanted; });
    if (axis == axes.end()) fail_on_input("size_ranges names \"", name, "\", which is no dynamic axis");
    if (range.first < 1 || range.second < range.first)
      fail_on_input("\"", name, "\" cannot have the sizes from ", range.first, " to ", range.second);
    axis->range = range;
  }
}

// Gives the ports their types, by running the graph itself on shapes. That only describes it: a size that it cannot
// take is refused by an op or a guard, whatever the ports say.
class PortDescriber {
 public:
  PortDescriber(Graph& graph, const std::vector<InputTypes>& tried) : graph_(graph) {
    for (const InputTypes& inputs : tried) accepts(inputs);
    if (runs_.empty()) runs_.push_back(graph.types_for(symbolic_tensors(tried[0], graph.device)));  // which says why
    for (std::size_t input = 0; input < graph.inputs.size(); ++input) describe(graph.inputs[input], tried[0][input]);
  }

  void declare(const DynamicAxis& axis) {
    for (const auto& [input, position] : axis.places) {
      graph_.inputs[input].shape[static_cast<std::size_t>(position)] = -1;
      graph_.inputs[input].axis_names[static_cast<std::size_t>(position)] = axis.name;
    }
  }

  // A size that is small or huge shows an output that follows the axis only that far.
  bool accepts_other_sizes(const DynamicAxis& axis, Span<std::int64_t> sizes) {
    bool accepted = false;
    for (const std::int64_t size : sizes) {
      InputTypes inputs;
      for (const Slot slot : graph_.input_slots) inputs.push_back(runs_[0][slot]);
      for (const auto& [input, position] : axis.places) inputs[input].shape[position] = size;
      accepted = (kSurvivesFailure && size > 0 && size != axis.example && accepts(inputs)) || accepted;
    }
    return accepted;
  }

  // Axes of one extent are tried together: those at the same position first, and then all. Says whether a guard kept
  // one shut.
  bool open_other_axes() {
    bool is_held = false;
    for (const bool at_any_position : {false, true}) {
      for (std::size_t input = 0; input < graph_.inputs.size(); ++input) {
        for (std::size_t position = 0; position < graph_.inputs[input].shape.size(); ++position) {
          const std::int64_t extent = graph_.inputs[input].shape[position];
          DynamicAxis axis{text(graph_.inputs[input].name, "_axis", position), {}, extent};
          for (std::size_t other = 0; extent > 0 && other < graph_.inputs.size(); ++other) {
            for (std::size_t place = 0; place < graph_.inputs[other].shape.size(); ++place) {
              if (graph_.inputs[other].shape[place] == extent && (at_any_position || place == position))
                axis.places.emplace_back(other, place);
            }
          }
          met_guard_ = false;
          if (!axis.places.empty() && accepts_other_sizes(axis, {2 * extent + 1, 2 * extent, extent / 2})) {
            declare(axis);
          } else {
            is_held = is_held || (at_any_position && met_guard_);
          }
        }
      }
    }
    return is_held;
  }

  void describe_outputs() {
    for (std::size_t output = 0; output < graph_.outputs.size(); ++output) {
      ModelPort& port = graph_.outputs[output];
      describe(port, runs_[0][graph_.output_slots[output]]);
      for (std::size_t axis = 0; axis < port.shape.size(); ++axis) {
        const Integers extents = extents_of(graph_.output_slots[output], axis);
        if (std::equal(extents.begin() + 1, extents.end(), extents.begin())) continue;
        port.shape[axis] = -1;
        port.axis_names[axis] = input_axis_with(extents).value_or(text(port.name, "_axis", axis));
      }
    }
  }

 private:
  static void describe(ModelPort& port, const ValueType& type) {
    port = {port.name,
            type.dtype,
            true,
            {type.shape.begin(), type.shape.end()},
            std::vector<std::string>(type.shape.size())};
  }

  bool accepts(const InputTypes& inputs) {
    const auto failure =
        failure_of([&] { runs_.push_back(graph_.types_for(symbolic_tensors(inputs, graph_.device))); });
    met_guard_ = met_guard_ || (failure && failure->find("guard node") != std::string::npos);
    return !failure;
  }

  Integers extents_of(Slot slot, std::size_t axis) const {
    Integers extents;
    for (const std::vector<ValueType>& run : runs_) extents.push_back(run[slot].shape[static_cast<int>(axis)]);
    return extents;
  }

  std::optional<std::string> input_axis_with(const Integers& extents) const {
    for (std::size_t input = 0; input < graph_.inputs.size(); ++input) {
      for (std::size_t axis = 0; axis < graph_.inputs[input].shape.size(); ++axis) {
        if (extents_of(graph_.input_slots[input], axis) == extents) return graph_.inputs[input].axis_names[axis];
      }
    }
    return std::nullopt;
  }

  Graph& graph_;
  bool met_guard_ = false;
  std::vector<std::vector<ValueType>> runs_;  // the type of each slot, at each size that was tried
};

}  // namespace

void rename_ports(Graph& graph, const SaveModelOptions& options) {
  const PlacedLinks state = options.state.empty() ? state_links_of(graph) : PlacedLinks();
  rename(graph.inputs, "input", options.input_names);
  rename(graph.outputs, "output", options.output_names);
  set_state_links(graph, options.state.empty() ? state : place_state_links(graph, options.state));
  std::map<std::string, Slot> slots;  // a loaded model may give an input as an output
  for (std::size_t port = 0; port < graph.inputs.size() + graph.outputs.size(); ++port) {
    const bool is_input = port < graph.inputs.size();
    const std::size_t index = is_input ? port : port - graph.inputs.size();
    const std::string& name = (is_input ? graph.inputs : graph.outputs)[index].name;
    const Slot slot = (is_input ? graph.input_slots : graph.output_slots)[index];
    if (slots.emplace(name, slot).first->second != slot)
      fail_on_input("two inputs or outputs are named \"", name, "\"");
  }
}

Graph capture_for_any_size(CapturedFunction function, const std::vector<ValueType>& examples, Device device,
                           const CaptureRequest& request) {
  constexpr std::int64_t kHugeSize = 1031;
  const SaveModelOptions& options = request.options;
  if (request.opens_all_axes && examples.empty()) fail_on_input("a model that is written in C++ needs example inputs");
  const AsideScope aside;
  const ModeScope deferred(Mode::deferred);
  std::vector<ModelPort> inputs = plain_ports("input", examples.size());
  rename(inputs, "input", options.input_names);
  const bool chooses_axes = request.opens_all_axes && options.dynamic_axes.empty();
  std::vector<DynamicAxis> axes =
      chooses_axes && kSurvivesFailure ? batch_axis(examples) : declared_axes(inputs, examples, options);
  give_ranges(axes, options);

  std::optional<SizeProof> proof;
  const auto prove = [&] {
    proof.emplace(prove_sizes(function, examples, device, axes, chooses_axes, request.most_sizes));
  };
  const auto failure = chooses_axes && options.size_ranges.empty() && !axes.empty() ? failure_of(prove) : std::nullopt;
  const std::size_t batch_input = failure ? axes[0].places[0].first : 0;
  if (failure) axes.clear();
  if (!proof) prove();

  Graph graph = std::move(proof.value().graph);
  if (graph.output_slots.empty()) fail_on_input("the model has no output");
  for (std::size_t output = 0; output < graph.output_slots.size(); ++output) {
    if (graph.output_slots[output] == kNoSlot) fail_on_input("the model's output ", output, " is undefined");
  }
  graph.inputs = std::move(inputs);
  graph.outputs = plain_ports("output", graph.output_slots.size());
  rename_ports(graph, options);
  graph.finish();
  PortDescriber ports(graph, proof.value().tried);
  for (const DynamicAxis& axis : axes) {
    ports.declare(axis);
    ports.accepts_other_sizes(axis, {1, kHugeSize});
  }
  if (chooses_axes && (!proof.value().admits_other_axes || ports.open_other_axes())) {
    std::string taken;
    for (const ModelPort& input : graph.inputs) taken += text(taken.empty() ? "" : " and ", declared_shape_text(input));
    warn(text(ErrorSubject::prefix(), "forward() reads extents as plain numbers, so the file takes only ", taken,
              "; name more axes in save_model()'s dynamic_axes"));
  }
  if (failure && graph.inputs[batch_input].shape[0] != -1)
    warn(*failure + ". So the file takes the example's batch size alone");
  ports.describe_outputs();
  return graph;
}

}  // namespace torshq::detail
