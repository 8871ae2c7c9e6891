#include "graph/state_links.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "io/json.hpp"

namespace torshq::detail {
namespace {

constexpr char kStateLinksKey[] = "torshq.state";

bool declares_state(const std::pair<std::string, std::string>& entry) { return entry.first == kStateLinksKey; }

std::size_t state_port(const std::vector<ModelPort>& ports, const std::string& name, const char* kind) {
  const auto found = std::find_if(ports.begin(), ports.end(), [&](const ModelPort& port) { return port.name == name; });
  if (found == ports.end()) fail_on_input("the state names the ", kind, ' ', excerpt(name), ", which the model lacks");
  return static_cast<std::size_t>(found - ports.begin());
}

}  // namespace

PlacedLinks place_state_links(const Graph& graph, const NamedLinks& links) {
  PlacedLinks placed;
  for (const auto& [output, input] : links) {
    const std::pair link(state_port(graph.outputs, output, "output"), state_port(graph.inputs, input, "input"));
    for (const auto& other : placed) {
      if (other.first == link.first || other.second == link.second)
        fail_on_input("the state names ", excerpt(other.first == link.first ? output : input), " twice");
    }
    placed.push_back(link);
  }
  return placed;
}

PlacedLinks state_links_of(const Graph& graph) {
  const auto entry = std::find_if(graph.metadata.begin(), graph.metadata.end(), declares_state);
  if (entry == graph.metadata.end()) return {};
  const Json declared = Json::parse(entry->second, text("the metadata ", kStateLinksKey));
  NamedLinks links;
  for (const std::string& output : declared.keys(kStateLinksKey))
    links.emplace_back(output, declared.at(output).as_string(output));
  return place_state_links(graph, links);
}

void set_state_links(Graph& graph, const PlacedLinks& links) {
  graph.metadata.erase(std::remove_if(graph.metadata.begin(), graph.metadata.end(), declares_state),
                       graph.metadata.end());
  Json declared = Json::object();
  for (const auto& [output, input] : links) declared.set(graph.outputs[output].name, graph.inputs[input].name);
  if (!links.empty()) graph.metadata.emplace_back(kStateLinksKey, declared.dump());
}

}  // namespace torshq::detail
