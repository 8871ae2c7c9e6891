// An Einsum with a quantized weight, spelled out as it is run: a matrix product between two rearrangements.
#include "graph/layer_site.hpp"
#include "graph/standard/einsum.hpp"
#include "onnx/export/translation.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

struct EinsumLayer {
  EinsumLayer(const Node& node, const LayerUse& use)
      : on_right(use.form->geometry.kind == LayerKind::matmul),
        terms(node.find("equation")->strings[0],
              {on_right ? -1 : use.weight.rank(), on_right ? use.weight.rank() : -1}),
        x{{}, terms.operands[on_right ? 0 : 1]},
        weight{use.weight, terms.operands[on_right ? 1 : 0]},
        plan(on_right ? x : weight, on_right ? weight : x, terms.result) {}

  std::string down() const { return on_right ? plan.summed : plan.rows; }
  std::string across() const { return on_right ? plan.columns : plan.summed; }
  Integers extents(const std::string& letters) const {
    Integers found;
    for (const char letter : letters)
      found.push_back(weight.values.size(static_cast<int>(weight.letters.find(letter))));
    return found;
  }

  bool on_right;
  EinsumTerms terms;
  Lettered x, weight;
  Contraction plan;
};

Wire rearranged(Writer& out, const Wire& x, const std::string& from, const std::string& to) {
  std::string equation;
  for (const char letter : from + "->" + to) equation += letter == '0' ? "..." : std::string(1, letter);
  return from == to ? x
                    : out.append({"Einsum", {}, {}, {Attribute::of_string("equation", equation)}}, {x}, {x.type})[0];
}

}  // namespace

bool is_einsum_layer(const Graph& graph, const Node& node, const LayerUse& use) {
  const LayerGeometry& geometry = use.form->geometry;
  if (node.inputs.size() != 2 || !geometry.is_matmul()) return false;
  if (!graph.constants[node.inputs[geometry.weight_position()]].tensor.is_same(use.weight)) return false;
  const EinsumLayer layer(node, use);
  const std::string kept = layer.plan.stack + layer.down() + layer.across();
  return kept.size() == layer.weight.letters.size() && kept.find_first_of("01234567") == std::string::npos &&
         weight_view(layer.weight.as_matrices(layer.plan.stack, layer.down(), layer.across()), use.weight) == use.view;
}

Wire translate_einsum_layer(GraphExport& whole, const Node& node, const LayerUse& use) {
  Writer& out = whole.out;
  const LayerGeometry& geometry = use.form->geometry;
  const EinsumLayer layer(node, use);
  const Contraction& plan = layer.plan;
  const std::string &samples = layer.on_right ? plan.rows : plan.columns,
                    &own = layer.on_right ? plan.columns : plan.rows;
  // x becomes [samples, stack..., summed], and `order` takes that to where the product has them.
  std::string inner;
  Integers flat = {-1};
  Shape order;
  for (const char letter : plan.stack) {
    const bool has_it = layer.x.letters.find(letter) != std::string::npos;
    inner.append(has_it ? 1 : 0, letter);
    flat.push_back(has_it ? layer.extents({letter})[0] : 1);
    order.push_back(order.rank() + 1);
  }
  inner += plan.summed;
  flat.push_back(geometry.depth());
  const std::int64_t last = order.rank() + 1;
  order = joined(order, layer.on_right ? Shape{0, last} : Shape{last, 0});

  const Wire x = rearranged(out, whole.wire(node.inputs[geometry.input_position()]), layer.x.letters, samples + inner);
  const Wire floats = rearranged(out, whole.wire(node.inputs[geometry.weight_position()]), layer.weight.letters,
                                 plan.stack + layer.down() + layer.across());
  const Wire y = whole.qdq.product(use, out.transpose(out.reshape(x, flat), order), order.rank(),
                                   out.reshape(floats, dims_of(geometry.weight_shape)));
  const Wire leading =
      inner.empty() ? out.node("Shape", {x}) : out.node("Shape", {x}, {{"end", -static_cast<int>(inner.size())}});
  const Wire shape = out.node("Concat", {leading, out.integers(layer.extents(plan.stack + own))}, {{"axis", 0}});
  return rearranged(out, out.node("Reshape", {out.transpose(y, inverse_order(order)), shape}),
                    samples + plan.stack + own, layer.terms.result);
}

}  // namespace torshq::detail::onnx::exporting
