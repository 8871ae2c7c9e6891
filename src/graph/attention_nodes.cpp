#include "graph/attention_nodes.hpp"

#include "graph/op_table.hpp"

namespace torshq::detail {

// With a cap, or with its scores as an output, the standard op runs step by step.
bool is_attention(const Node& node) {
  if (node.op != nullptr)
    return float_attention_in(*node.op) != nullptr || node.op->as<IntegerAttentionOp>() != nullptr;
  if (!node.is("Attention")) return node.is(":attention");
  return !(node.real_or("softcap", 0) > 0) && (node.outputs.size() < 4 || node.outputs[3] == kNoSlot);
}

AttentionBits attention_bits_of(const Node& node) {
  if (!is_attention(node)) return {};
  if (node.op != nullptr) {
    const auto* integer = node.op->as<IntegerAttentionOp>();
    return integer != nullptr ? integer->bits : AttentionBits();
  }
  return {static_cast<std::int32_t>(node.integer_or("key_bits", 0)),
          static_cast<std::int32_t>(node.integer_or("value_bits", 0))};
}

void set_attention_bits(Node& node, AttentionBits bits) {
  if (node.op == nullptr) {
    node.attributes.push_back(Attribute::of_integer("key_bits", bits.keys));
    node.attributes.push_back(Attribute::of_integer("value_bits", bits.values));
    return;
  }
  node.op = on_integers(*float_attention_in(*node.op), bits).clone();
  node.inputs.resize(4, kNoSlot);
  node.attributes = attributes_of(*node.op);
}

}  // namespace torshq::detail
