// The nodes of a graph that are attention, and the bits that they run at.
#pragma once
#include "formats/integer_attention.hpp"
#include "graph/graph.hpp"

namespace torshq::detail {

bool is_attention(const Node& node);
AttentionBits attention_bits_of(const Node& node);  // none for any other node
void set_attention_bits(Node& node, AttentionBits bits);

}  // namespace torshq::detail
