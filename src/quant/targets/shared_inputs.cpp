#include "quant/targets/shared_inputs.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "ops/layers/normalization_ops.hpp"
#include "quant/passes/dataflow.hpp"

namespace torshq::detail {
namespace {

bool is_addition(const Op& op) { return std::strcmp(op.name(), "add") == 0; }
bool is_addition(const Node& node) { return node.op != nullptr ? is_addition(*node.op) : node.is("Add"); }

// The result of the activation that reads this node's, past a folded norm. Else kNoSlot.
Slot activated_result(const Graph& graph, const Node* layer) {
  Slot value = layer->outputs[0];
  for (const Node* node = layer + 1; node != graph.nodes.data() + graph.nodes.size(); ++node) {
    if (node->input(0) != value || node->is("Shape")) continue;
    if (node->op != nullptr ? is_smooth_activation(*node->op)
                            : node->is("Swish") || node->is("HardSwish") || node->is("Gelu"))
      return node->outputs[0];
    const bool passes = node->op != nullptr
                            ? is_named(*node->op, {"identity"}) || node->op->as<BatchNormOp>() != nullptr
                            : node->is("Identity") || node->is("BatchNormalization");
    if (!passes) break;
    value = node->outputs[0];
  }
  return kNoSlot;
}

Node rounding_node(Graph& graph, Slot values, const Grid& grid, Slot rounded) {
  const Slot scale = graph.add_slot({grid.scale}), zero = graph.add_slot({grid.zero});
  return standard_node(":rounded", {values, scale, zero}, {rounded});
}

}  // namespace

bool is_smooth_activation(const Op& op) { return is_named(op, {"silu", "hardswish", "gelu", "gelu_tanh"}); }

// A branch may not run.
const Node* SharedInputs::main_node() const {
  const Node *node = op_hooks().node, *first = graph_->nodes.data();
  return !std::less<>()(node, first) && std::less<>()(node, first + graph_->nodes.size()) ? node : nullptr;
}

void SharedInputs::note(const Tensor& x, const Grid& grid) {
  if (graph_ != nullptr && main_node() == nullptr) return;
  const Value& value = value_of(x);
  entries_.push_back({value.buffer, value.numel(), graph_ != nullptr ? main_node()->input(0) : kNoSlot, grid});
}

void SharedInputs::note_result(const Tensor& y, const Grid& grid) {
  if (graph_ != nullptr && main_node() == nullptr) return;
  const Value& value = value_of(y);
  results_.push_back(
      {value.buffer, value.numel(), graph_ != nullptr ? activated_result(*graph_, main_node()) : kNoSlot, grid});
}

Tensor SharedInputs::rounded(const Op& op, Span<Tensor> inputs) const {
  if (results_.empty() || !is_smooth_activation(op) || !inputs[0].defined()) return sum_of(op, inputs);
  for (const Entry& noted : results_) {
    if (graph_ != nullptr ? main_node() != nullptr && main_node()->outputs[0] == noted.slot : noted.is_of(inputs[0]))
      return through_bytes(apply_one(op, inputs), noted.grid);
  }
  return {};
}

Tensor SharedInputs::sum_of(const Op& op, Span<Tensor> inputs) const {
  if (entries_.empty() || !is_addition(op)) return {};
  const Node* node = graph_ != nullptr ? main_node() : nullptr;
  if (graph_ != nullptr && (node == nullptr || !is_addition(*node))) return {};
  Tensors operands(inputs.begin(), inputs.end());
  bool is_shared = false;
  for (std::size_t position = 0; position < operands.size(); ++position) {
    Tensor& x = operands[position];
    const auto entry = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& noted) {
      if (node != nullptr) return x.defined() && noted.slot == node->input(position);
      return x.defined() && noted.is_of(x);
    });
    if (entry == entries_.end()) continue;
    x = through_bytes(x, entry->grid);
    is_shared = true;
  }
  return is_shared ? apply_one(op, operands) : Tensor();
}

void share_inputs(Graph& graph, FunctionRef<bool(const LayerUse&)> shares) {
  std::map<Slot, Grid> grids;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    for (const LayerUse& use : node.layers) {
      if (use.form->reads_bytes() && shares(use)) grids.emplace(node.input(0), use.form->input.grid);
    }
    for (Slot& operand : node.inputs) {
      const auto found = grids.find(operand);
      if (found == grids.end() || !is_addition(node)) continue;
      nodes.push_back(rounding_node(graph, operand, found->second, graph.add_slot()));
      operand = nodes.back().outputs[0];
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  if (!grids.empty()) graph.finish();
}

void round_activations(Graph& graph, FunctionRef<Grid(const LayerUse&)> grid_of) {
  std::map<Slot, Grid> grids;
  for (const Node& node : graph.nodes) {
    const Grid grid = node.layers.empty() ? Grid() : grid_of(node.layers[0]);
    if (grid.scale.defined()) grids.emplace(activated_result(graph, &node), grid);
  }
  grids.erase(kNoSlot);
  if (grids.empty()) return;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    nodes.push_back(std::move(node));
    const auto found = nodes.back().outputs.empty() ? grids.end() : grids.find(nodes.back().outputs[0]);
    if (found == grids.end()) continue;
    const Slot values = nodes.back().outputs[0] = graph.add_slot();
    nodes.push_back(rounding_node(graph, values, found->second, found->first));
  }
  graph.nodes = std::move(nodes);
  graph.finish();
}

}  // namespace torshq::detail
