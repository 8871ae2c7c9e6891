#include "quant/targets/shared_inputs.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

namespace torshq::detail {
namespace {

bool is_addition(const Op& op) { return std::strcmp(op.name(), "add") == 0; }
bool is_addition(const Node& node) { return node.op != nullptr ? is_addition(*node.op) : node.is("Add"); }

}  // namespace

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
      return x.defined() && noted.buffer.lock() == value_of(x).buffer && noted.count == value_of(x).numel();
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
      const Slot scale = graph.add_slot({found->second.scale}), zero = graph.add_slot({found->second.zero});
      nodes.push_back(standard_node(":rounded", {operand, scale, zero}, {graph.add_slot()}));
      operand = nodes.back().outputs[0];
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  if (!grids.empty()) graph.finish();
}

}  // namespace torshq::detail
