#include "quant/graph_layers.hpp"

#include <algorithm>
#include <set>

#include "base/host.hpp"
#include "base/out_of_memory.hpp"
#include "graph/node_call.hpp"
#include "ops/shape/creation.hpp"
#include "quant/layer_index.hpp"

namespace torshq {
namespace detail {
namespace {

// The extents that the weight gives to the other operand's letters.
Shape einsum_operand_shape(std::string equation, std::size_t weight_position, const Shape& weight) {
  equation.erase(std::remove_if(equation.begin(), equation.end(), [](char c) { return c == ' ' || c == '.'; }),
                 equation.end());
  const std::size_t comma = equation.find(',');
  const std::string terms[] = {equation.substr(0, comma), equation.substr(comma + 1, equation.find('-') - comma - 1)};
  Shape shape;
  for (const char letter : terms[1 - weight_position]) {
    const std::size_t axis = terms[weight_position].find(letter);
    shape.push_back(axis < weight.size() ? weight[static_cast<int>(axis)] : 1);
  }
  return shape;
}

// Of an input that suits the weight. Empty for a node that is no layer.
std::optional<Shape> stand_in_shape(const Node& node, std::size_t weight_position, const Shape& weight) {
  if (weight.rank() < 2) return node.is("MatMul") ? std::optional(weight) : std::nullopt;
  if (node.is("Einsum") && node.inputs.size() == 2)
    return einsum_operand_shape(node.find("equation")->strings[0], weight_position, weight);
  const int last = weight.rank() - 1;
  if (node.is("MatMul") || node.is("Gemm") || node.is(":linear")) {
    const bool is_turned = node.is(":linear") ? node.integer_or("transposed", 0) == 0
                                              : node.integer_or(weight_position == 0 ? "transA" : "transB", 0) != 0;
    const std::int64_t depth = weight[is_turned == (weight_position == 1) ? last : last - 1];
    return Shape{depth, depth};  // whichever way it is read
  }
  if (weight_position == 0) return node.is("Gather") ? std::optional(Shape{1}) : std::nullopt;
  if (node.is("RNN") || node.is("GRU") || node.is("LSTM")) return Shape{1, 1, weight[last]};
  if (!node.is("Conv") && !node.is("ConvTranspose")) return std::nullopt;
  Shape shape = {1, node.is("Conv") ? weight[1] * node.integer_or("group", 1) : weight[0]};
  const Attribute* dilations = node.find("dilations");
  for (std::size_t axis = 0; axis + 2 < weight.size(); ++axis) {
    const bool is_dilated = dilations != nullptr && axis < dilations->integers.size();
    shape.push_back(weight[static_cast<int>(axis) + 2] * (is_dilated ? dilations->integers[axis] : 1));
  }
  return shape;
}

// Issues each node that reads a weight by itself, so that the index knows and names it as it would in a run.
class GraphWalk {
 public:
  GraphWalk(GraphModel& model, LayerIndex& index, FunctionRef<bool(const Node&)> is_wanted)
      : graph_(graph_in(model)), device_(model.device()), values_(graph_.constants), index_(index) {
    const AsideScope aside;
    const ModeScope never_computed(Mode::deferred);
    const auto leave_alone = [](const LayerCall&) { return Tensor(); };
    const LayerScope scope(index_, leave_alone);
    graph_.visit_nodes([&](const Node& node) {
      if (!is_wanted(node) || !node.branches.empty() || !node.layers.empty() ||
          !(is_weight(node.input(0)) || is_weight(node.input(1))))
        return;
      const std::optional<std::string> failure = failure_of([&] { visit(node); });
      if (failure) warn("a layer of the graph may have been missed: " + *failure);
    });
  }

 private:
  bool is_weight(Slot slot) const {
    return values_[slot].tensor.defined() && parameter_behind(values_[slot].tensor).defined();
  }

  void visit(const Node& node) {
    const auto is_known = [&](Slot slot) { return slot == kNoSlot || values_[slot].present(); };
    if (std::all_of(node.inputs.begin(), node.inputs.end(), is_known) && node.sizes.empty())
      return NodeCall(graph_, node, values_, device_).run();
    if (node.is("Slice")) values_[node.outputs[0]] = values_[node.input(0)];
    if (node.op != nullptr) {
      Tensors inputs;
      for (const Slot slot : node.inputs) inputs.push_back(values_[slot].tensor);
      index_.discover(*node.op, inputs, node.module);
      return;
    }
    const std::size_t position = is_weight(node.input(1)) ? 1 : 0;
    const Tensor weight = values_[node.input(position)].tensor;
    const std::optional<Shape> shape = stand_in_shape(node, position, weight.shape());
    if (!shape) return;
    Node alone = node;
    for (std::size_t input = 2; input < alone.inputs.size(); ++input) {
      if (!is_known(alone.inputs[input])) alone.inputs[input] = kNoSlot;
    }
    const AtExit forget([&, before = values_.size()] {
      values_.resize(before);
      for (const Slot slot : node.outputs) values_[slot] = {};
    });
    alone.inputs[1 - position] = values_.size();
    values_.push_back({full(*shape, 0, node.is("Gather") ? DType::i64 : weight.dtype(), device_)});
    NodeCall(graph_, alone, values_, device_).run();
  }

  const Graph& graph_;
  Device device_;
  std::vector<GraphValue> values_;
  LayerIndex& index_;
};

}  // namespace

void add_untaken_layers(LayerIndex& index, Module& model) {
  GraphModel* loaded = module_as<GraphModel>(model);
  if (loaded == nullptr) return;
  const Graph& graph = graph_in(*loaded);
  const auto identity_of = [](const Tensor& tensor) { return tensor.defined() ? &handle_of(tensor) : nullptr; };
  std::set<const Handle*> unread;
  for (const LayerIndex::Parameter& parameter : index.parameters()) {
    if (parameter.layers.empty() && !parameter.other_use) unread.insert(identity_of(parameter.tensor));
  }
  // A node without a module is no layer, and may want the floats.
  graph.visit_nodes([&](const Node& node) {
    for (const Slot slot : node.inputs)
      unread.erase(node.module == nullptr ? identity_of(graph.constants[slot].tensor) : nullptr);
  });
  const std::size_t first = index.size();
  const GraphWalk walk(*loaded, index, [&](const Node& node) {
    return unread.count(identity_of(graph.constants[node.input(0)].tensor)) +
               unread.count(identity_of(graph.constants[node.input(1)].tensor)) !=
           0;
  });
  for (std::size_t layer = first; layer < index.size(); ++layer) index.set_untaken(layer, true);
}

}  // namespace detail

std::vector<QuantizedLayerInfo> graph_layers(GraphModel& model) {
  detail::LayerIndex index(model);
  const detail::GraphWalk walk(model, index, [](const detail::Node&) { return true; });
  std::vector<QuantizedLayerInfo> layers;
  for (std::size_t number = 0; number < index.size(); ++number) {
    const detail::Layer& layer = index[number];
    QuantizedLayerInfo& info = layers.emplace_back();
    info.name = layer.name;
    info.precision = Precision::float32();
    info.weight_shape = layer.view.shape;
    info.bytes = static_cast<std::size_t>(layer.view.numel()) * dtype_size(layer.source.dtype());
  }
  return layers;
}

}  // namespace torshq
