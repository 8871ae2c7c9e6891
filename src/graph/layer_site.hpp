// Telling which layer an op is.
#pragma once
#include <optional>

#include "graph/graph.hpp"

namespace torshq::detail {

// The stride of an axis of extent 1 means nothing, and must not tell two views apart.
Layout without_idle_strides(Layout layout);
std::int64_t last_offset_of(const Layout& layout);
// Where `weight` lies in `whole` laid out densely, if it is a view of that and repeats no element.
std::optional<Layout> weight_view(const Tensor& weight, const Tensor& whole);
// The kind of layer that the op would be, with a weight as its second input.
std::optional<LayerKind> layer_kind_of(const Op& op);

// A graph's uses of a weight are its nodes. Those of a forward() can only be counted, from 0.
std::string use_name(const Node* node, std::size_t earlier_calls = 0);
inline bool is_counted_use(const std::string& use) { return use.rfind("call ", 0) == 0; }

bool is_layer_of(const LayerUse& use, const Op& op, Span<Tensor> inputs);
// Runs the layer's form in place of its op. A graph that is being captured keeps the op, with this use.
Tensor run_layer_use(const LayerUse& use, const Op& op, Span<Tensor> inputs);

}  // namespace torshq::detail
