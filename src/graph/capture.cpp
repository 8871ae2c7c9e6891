#include "graph/capture.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "graph/layer_site.hpp"
#include "graph/op_table.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq::detail {
namespace {

class GraphTracer final : Tracer {
 public:
  // Without `extents`, the sizes are fixed.
  GraphTracer(Graph& graph, std::vector<Trace::Extent>* extents)
      : Tracer(extents == nullptr), graph_(graph), extents_(extents) {}

  void run(CapturedFunction function, const Tensors& inputs,
           const std::vector<std::pair<std::size_t, int>>& of_inputs) {
    Tensors distinct;  // one tensor may be given twice
    for (const Tensor& input : inputs) {
      distinct.push_back(input.defined() ? snapshot(input) : input);
      graph_.input_slots.push_back(input.defined() ? add(distinct.back(), true) : kNoSlot);
      if (!input.defined()) continue;
      graph_.device = input.device();
      if (!fixes_sizes_) note_made(value_of(input), {}, graph_.input_slots.back());
    }
    for (const auto& [input, axis] : of_inputs) extent_of(distinct[input], axis);
    const Override installed(active, static_cast<Tracer*>(this));
    for (const Tensor& output : function(distinct)) graph_.output_slots.push_back(slot_of(output));
  }

 private:
  bool sees_extents() const { return !fixes_sizes_ && !in_whole_ && !op_hooks().in_lowering; }

  void record(const Op& op, const Lowering& call) override {
    if (in_whole_) return;
    Node node{op.clone()};
    node.module = op_hooks().module;
    if (fixes_sizes_ && op_hooks().node != nullptr && layer_kind_of(op)) node.label = use_name(op_hooks().node);
    if (!fixes_sizes_) {
      if (op.as<TransferOp>() != nullptr) node.op = IdentityOp().clone();  // a graph runs on one device
      node.attributes = attributes_of(op);
      node.sizes = std::exchange(links_, {});
      node.layers = std::exchange(layers_, {});
    }
    bool varies = !node.sizes.empty();
    for (const Tensor& input : call.inputs) {
      node.inputs.push_back(slot_of(input));
      varies = varies || varies_[node.inputs.back()];
    }
    for (const Tensor& result : call.results) {
      node.outputs.push_back(add(result, varies));
      note_made(value_of(result), call.inputs, node.outputs.back());
      // What is made to a carried size has no values that could be trusted at another.
      if (varies && node.inputs.empty()) value_of(result).buffer->symbolic = true;
    }
    graph_.nodes.push_back(std::move(node));
  }

  void read_extent(const Tensor& x, int axis) override {
    if (!sees_extents() || !varies_[known_slot_of(x)]) return;
    const std::size_t extent = extent_of(x, axis);
    (*extents_)[extent].was_read = true;
  }

  void carry_extent(const char* attribute, int element, const Tensor& x, int axis) override {
    if (!sees_extents() || !varies_[known_slot_of(x)]) return;
    const std::size_t extent = extent_of(x, axis);
    links_.push_back({attribute, static_cast<std::size_t>(element), graph_.nodes[(*extents_)[extent].node].outputs[0]});
  }

  void use_layer(const LayerUse& use) override {
    const auto is_it = [&](const LayerUse& known) { return known.form == use.form; };
    if (!fixes_sizes_ && std::none_of(layers_.begin(), layers_.end(), is_it)) layers_.push_back(use);
  }

  std::size_t extent_of(const Tensor& x, int axis) {
    const Slot slot = slot_of(x);
    const auto [known, is_new] = extent_numbers_.emplace(std::pair(slot, axis), extents_->size());
    if (!is_new) return known->second;
    extents_->push_back({graph_.nodes.size(), peek_shape(x)[axis], false});
    graph_.nodes.push_back(
        standard_node("Shape", {slot}, {graph_.add_slot()},
                      {Attribute::of_integer("start", axis), Attribute::of_integer("end", axis + 1)}));
    graph_.nodes.back().module = op_hooks().module;
    varies_.push_back(false);
    return known->second;
  }

  Slot add(const Tensor& tensor, bool varies) {
    varies_.push_back(varies);
    return slots_[handle_of(tensor).id] = graph_.add_slot();
  }

  Slot known_slot_of(const Tensor& tensor) const {
    const auto known = slots_.find(handle_of(tensor).id);
    if (known != slots_.end() && handle_of(tensor).role != Role::buffer) return known->second;
    // assign() is no op, so what was assigned a result is known only by its value.
    if (const Made* made = made_as(value_of(tensor))) return made->number;
    return known != slots_.end() ? known->second : kNoSlot;
  }

  Slot slot_of(const Tensor& tensor) {
    if (!tensor.defined()) return kNoSlot;
    if (const Slot known = known_slot_of(tensor); known != kNoSlot) return known;
    const Slot slot = add(tensor, false);
    Tensor& constant = graph_.constants[slot].tensor;
    constant = handle_of(tensor).role == Role::result ? snapshot(tensor) : substituted(tensor);
    if (handle_of(tensor).role == Role::result) TensorAccess::identity(constant)->view_of = handle_of(tensor).view_of;
    return slot;
  }

  struct Made {
    std::weak_ptr<Buffer> buffer;
    Layout layout;
    Slot number;
  };

  // A view of an input or of a constant is left out: a constant could have that very value.
  void note_made(const Value& value, Span<Tensor> inputs, Slot number) {
    const auto [first, end] = made_.equal_range(value.buffer.get());
    const bool of_result = std::any_of(first, end, [](const auto& entry) { return !entry.second.buffer.expired(); });
    const bool is_view = std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
      return input.defined() && value_of(input).buffer == value.buffer;
    });
    if (!of_result) made_.erase(first, end);
    if (of_result || !is_view) made_.emplace(value.buffer.get(), Made{value.buffer, value.layout, number});
  }

  const Made* made_as(const Value& value) const {
    const Made* earliest = nullptr;
    for (auto [entry, end] = made_.equal_range(value.buffer.get()); entry != end; ++entry) {
      const Made& made = entry->second;
      if (made.buffer.expired() || !(made.layout == value.layout)) continue;
      if (earliest == nullptr || made.number < earliest->number) earliest = &made;
    }
    return earliest;
  }

  Graph& graph_;
  std::vector<Trace::Extent>* extents_;
  std::vector<bool> varies_ = {false};  // for each slot: whether it depends on the inputs
  std::vector<SizeLink> links_;         // for the next node
  std::vector<LayerUse> layers_;        // likewise
  std::unordered_multimap<const Buffer*, Made> made_;
  std::unordered_map<std::uint64_t, Slot> slots_;
  std::map<std::pair<Slot, int>, std::size_t> extent_numbers_;
};

}  // namespace

Graph capture(CapturedFunction function, const Tensors& inputs) {
  Graph graph;
  GraphTracer(graph, nullptr).run(function, inputs, {});
  for (const Tensor& input : inputs) {
    ModelPort& port = graph.inputs.emplace_back(ModelPort{text(graph.inputs.size()), DType::f32, true, {}, {}});
    if (!input.defined()) continue;
    port.dtype = input.dtype();
    port.shape.assign(peek_shape(input).begin(), peek_shape(input).end());
    port.axis_names.resize(port.shape.size());
  }
  return graph;
}

Trace::Trace(CapturedFunction function, const Tensors& inputs,
             const std::vector<std::pair<std::size_t, int>>& of_inputs) {
  GraphTracer(graph, &extents).run(function, inputs, of_inputs);
}

}  // namespace torshq::detail
