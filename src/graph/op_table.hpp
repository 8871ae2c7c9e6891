// The library's ops by the names that they have in files.
#pragma once
#include "graph/graph.hpp"

namespace torshq::detail {

// Null for an op that cannot be saved: a random one, a loss, or the user's own.
const char* stored_name_of(const Op& op);
Attributes attributes_of(const Op& op);
// Gives the node the op of this name, from its attributes. Throws if they do not fit.
void restore_op(Node& node, const std::string& name);

}  // namespace torshq::detail
