// Attention's products by name, and the bits that a recipe gives them.
#pragma once
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graph/attention_nodes.hpp"
#include "quant/recipe.hpp"

namespace torshq::detail {

inline constexpr const char *kScoresSuffix = ":scores", *kValuesSuffix = ":values";

using ProductPrecisions = std::vector<std::pair<std::string, Precision>>;

// A site is where attention is issued, and names its products. It is the issuing module's path. A graph's node that has
// no module goes by the part of the path that the layers before and after it share.
class AttentionIndex {
 public:
  void add_graph(const Module& model, const std::string& path, const Graph& graph);
  // `path` is the module's, and the node may be null.
  const std::string& site_of(const Module* module, const std::string& path, const Node* node) const;

  void note(const std::string& product);
  const std::vector<std::string>& products() const { return products_; }  // in the order in which they first ran
  // Of those, and then of the products of a graph that came quantized, which stay as they are.
  ProductPrecisions precisions(const Recipe& recipe) const;
  // Throws for a name in the recipe that is no product's.
  void require_products(const Recipe& recipe, const char* asker) const;
  bool quantizes_any(const Recipe& recipe) const;  // before any has run, the recipe alone answers

 private:
  std::map<std::pair<const Module*, Slot>, std::string> node_sites_;
  std::vector<std::string> products_;
  ProductPrecisions given_;
};

AttentionBits attention_bits_at(const Recipe& recipe, const std::string& site);
// As it runs, whatever it says of `dynamic` and `pair_safe`.
Precision attention_precision(const Precision& given);
// Throws for a precision that attention cannot have.
void require_runnable_attention(const Recipe& recipe, const std::string& asker);
// The products that are on integers in the graph.
std::vector<std::string> integer_products_in(const Graph& graph);

}  // namespace torshq::detail
