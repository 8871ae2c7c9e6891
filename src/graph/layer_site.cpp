#include "graph/layer_site.hpp"

#include "ops/layers/window_ops.hpp"

namespace torshq::detail {
namespace {

// Where `part` would lie if `whole` were dense, so that a layer is known however its parameter lies in memory.
std::optional<Layout> view_within(const Layout& part, const Layout& whole) {
  Layout view = without_idle_strides(part);
  view.offset -= whole.offset;
  if (whole.is_dense()) return view;

  const Shape order = whole.memory_order();
  const Shape dense_strides = Layout::dense(whole.shape).strides;
  const auto translated = [&](std::int64_t distance) {
    std::int64_t result = 0;
    for (const std::int64_t place : order) {
      const int axis = static_cast<int>(place);
      if (whole.shape[axis] == 1 || whole.strides[axis] == 0) continue;
      result += distance / whole.strides[axis] * dense_strides[axis];
      distance %= whole.strides[axis];
    }
    return result;
  };
  const std::int64_t last = translated(last_offset_of(view));
  view.offset = translated(view.offset);
  for (int axis = 0; axis < view.rank(); ++axis) view.strides[axis] = translated(view.strides[axis]);
  if (last_offset_of(view) != last) return std::nullopt;
  return view;
}

bool is_broadcast_view(const Layout& view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return true;
  }
  return false;
}

}  // namespace

Layout without_idle_strides(Layout layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] == 1) layout.strides[axis] = 0;
  }
  return layout;
}

std::int64_t last_offset_of(const Layout& layout) {
  std::int64_t offset = layout.offset;
  for (int axis = 0; axis < layout.rank(); ++axis) offset += (layout.shape[axis] - 1) * layout.strides[axis];
  return offset;
}

std::optional<Layout> weight_view(const Tensor& weight, const Tensor& whole) {
  const Value &part = value_of(weight), &all = value_of(whole);
  if (!is_floating(part.dtype) || part.buffer != all.buffer) return std::nullopt;
  if (&part == &all) return without_idle_strides(Layout::dense(all.shape()));
  const std::optional<Layout> view = view_within(part.layout, all.layout);
  return view && !is_broadcast_view(*view) ? view : std::nullopt;
}

std::optional<LayerKind> layer_kind_of(const Op& op) {
  if (op.as<LinearOp>() != nullptr) return LayerKind::linear;
  if (op.as<ConvOp>() != nullptr) return LayerKind::convolution;
  if (op.as<ConvTransposeOp>() != nullptr) return LayerKind::conv_transpose;
  if (op.as<EmbeddingOp>() != nullptr) return LayerKind::embedding;
  if (op.as<MatmulOp>() != nullptr) return LayerKind::matmul;
  return std::nullopt;
}

std::string use_name(const Node* node, std::size_t earlier_calls) {
  if (node == nullptr) return text("call ", earlier_calls + 1);
  return node->label.empty() ? text("the node of value ", node->outputs.empty() ? kNoSlot : node->outputs[0])
                             : node->label;
}

bool is_layer_of(const LayerUse& use, const Op& op, Span<Tensor> inputs) {
  const LayerGeometry& geometry = use.form->geometry;
  if (layer_kind_of(op) != (geometry.is_matmul() ? LayerKind::matmul : geometry.kind)) return false;
  return geometry.with_window_of(op).conv.groups == geometry.conv.groups && inputs[0].defined() &&
         inputs[1].defined() && weight_view(inputs[geometry.weight_position()], use.weight) == use.view;
}

Tensor run_layer_use(const LayerUse& use, const Op& op, Span<Tensor> inputs) {
  if (Tracer::active == nullptr) return run_layer(use.form, op, inputs);
  Lowering call(op.name(), inputs, false);
  Tracer::active->record_whole(op, call, [&] {
    Tracer::active->use_layer(use);
    call.results.push_back(run_layer(use.form, op, inputs));
  });
  return call.results[0];
}

}  // namespace torshq::detail
