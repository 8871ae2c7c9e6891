#include "quant/attention_index.hpp"

#include <algorithm>
#include <set>

#include "base/bytes.hpp"
#include "runtime/module.hpp"

namespace torshq::detail {
namespace {

// "a.b" for "a.b.c" and "a.b.d".
std::string shared_path(const std::string& first, const std::string& second) {
  const std::string a = first + '.', b = second + '.';
  const std::string shared(a.begin(), std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first);
  const std::size_t dot = shared.rfind('.');
  return dot == std::string::npos ? "" : shared.substr(0, dot);
}

// The names are those of users' recipes, so the rule stays.
std::vector<std::pair<const Node*, std::string>> attention_sites_in(const Graph& graph) {
  std::vector<std::pair<const Node*, std::string>> sites;
  std::string before;
  std::size_t settled = 0;
  graph.visit_nodes([&](const Node& node) {
    if (is_attention(node)) return void(sites.emplace_back(&node, node.path.value_or(before)));
    if (!node.path) return;
    before = *node.path;
    for (; settled < sites.size(); ++settled) {
      if (!sites[settled].first->path) sites[settled].second = shared_path(sites[settled].second, before);
    }
  });
  std::set<std::string> taken;
  for (auto& [node, name] : sites) {
    const std::string plain = name.empty() ? "attention" : name;
    if (node->path) continue;
    name = plain;
    for (int repeat = 2; !taken.insert(name).second; ++repeat) name = text(plain, '#', repeat);
  }
  return sites;
}

void note_integer_products(const Node& node, const std::string& site, ProductPrecisions& products) {
  const AttentionBits bits = attention_bits_of(node);
  for (const auto& [suffix, width] : {std::pair{kScoresSuffix, bits.keys}, {kValuesSuffix, bits.values}}) {
    if (width == 0) continue;
    const std::pair product(site + suffix, attention_precision({Scheme::per_channel_symmetric(width)}));
    if (std::find(products.begin(), products.end(), product) == products.end()) products.push_back(product);
  }
}

Slot first_output_of(const Node& node) { return node.outputs.empty() ? kNoSlot : node.outputs[0]; }

}  // namespace

void AttentionIndex::add_graph(const Module& model, const std::string& path, const Graph& graph) {
  for (const auto& [node, name] : attention_sites_in(graph)) {
    if (!node->path) node_sites_.emplace(std::pair(&model, first_output_of(*node)), dotted(path, name));
    note_integer_products(*node, dotted(path, name), given_);
  }
}

const std::string& AttentionIndex::site_of(const Module* module, const std::string& path, const Node* node) const {
  const auto found = node != nullptr ? node_sites_.find({module, first_output_of(*node)}) : node_sites_.end();
  return found != node_sites_.end() ? found->second : path;
}

void AttentionIndex::note(const std::string& product) {
  if (std::find(products_.begin(), products_.end(), product) == products_.end()) products_.push_back(product);
}

ProductPrecisions AttentionIndex::precisions(const Recipe& recipe) const {
  ProductPrecisions all;
  for (const std::string& product : products_)
    all.emplace_back(product, attention_precision(recipe.attention_of(product)));
  all.insert(all.end(), given_.begin(), given_.end());
  return all;
}

void AttentionIndex::require_products(const Recipe& recipe, const char* asker) const {
  for (const auto& entry : recipe.attention) {
    const auto matches = [&](const std::string& product) { return name_matches(entry.first, product); };
    if (std::any_of(products_.begin(), products_.end(), matches)) continue;
    fail(asker, ": the model has no attention product \"", entry.first, "\"; ",
         products_.empty() ? "no float attention was recognised in what it ran. That is scaled_dot_product_attention, "
                             "or in an ONNX file an Attention op, or these in a row with no other reader: MatMul or "
                             "Einsum, a constant scale, "
                             "added biases or Where with a very negative constant, Softmax, and MatMul or Einsum"
                           : "its products are " + quoted_list(products_));
  }
}

bool AttentionIndex::quantizes_any(const Recipe& recipe) const {
  if (recipe.attention.empty()) return false;
  return products_.empty() || std::any_of(products_.begin(), products_.end(), [&](const std::string& product) {
           return !recipe.attention_of(product).is_float();
         });
}

AttentionBits attention_bits_at(const Recipe& recipe, const std::string& site) {
  const auto bits_of = [&](const char* suffix) {
    const Precision precision = recipe.attention_of(site + suffix);
    return precision.is_float() ? 0 : precision.weights.bits();
  };
  return {bits_of(kScoresSuffix), bits_of(kValuesSuffix)};
}

Precision attention_precision(const Precision& given) {
  return given.is_float() ? Precision::float32() : Precision{given.weights, given.activations, true};
}

void require_runnable_attention(const Recipe& recipe, const std::string& asker) {
  for (const auto& [name, precision] : recipe.attention) {
    const int bits = precision.weights.bits();
    if (precision.is_float() || (bits >= 2 && bits <= 8 && precision.weights == Scheme::per_channel_symmetric(bits) &&
                                 precision.activations == Scheme::per_tensor_affine())) {
      continue;
    }
    fail(asker, ": attention \"", name, "\" cannot have the weights ", precision.weights.name(),
         " and the activations ", precision.activations.name(),
         "; unless both are float32, its keys or values take per_channel_symmetric of 2 to 8 bits, and its queries or "
         "probabilities per_tensor_affine(8)");
  }
}

std::vector<std::string> integer_products_in(const Graph& graph) {
  ProductPrecisions products;
  for (const auto& [node, site] : attention_sites_in(graph)) note_integer_products(*node, site, products);
  std::vector<std::string> names;
  for (const auto& product : products) names.push_back(product.first);
  return names;
}

}  // namespace torshq::detail
