// Local functions.
#include <algorithm>
#include <tuple>

#include "onnx/import/rewrite/rewrite.hpp"

namespace torshq::detail::onnx {
namespace {

class FunctionInliner {
 public:
  explicit FunctionInliner(const ModelProto& model) {
    for (const FunctionProto& function : model.functions)
      functions_[{function.domain, function.name, function.overload}] = &function;
  }

  std::vector<NodeProto> inlined(std::vector<NodeProto> nodes, int depth) {
    if (depth > 4 * kMaxGraphNesting) fail_on_input("a function calls itself, or functions are nested too deep");
    std::vector<NodeProto> all;
    for (NodeProto& node : nodes) {
      const auto found = functions_.find({node.domain, node.op, node.overload});
      if (found == functions_.end()) {
        change_subgraphs(node, [&](GraphProto& graph) { graph.nodes = inlined(std::move(graph.nodes), depth + 4); });
        all.push_back(std::move(node));
        continue;
      }
      const FunctionProto& function = *found->second;
      if (node.inputs.size() > function.inputs.size() || node.outputs.size() > function.outputs.size())
        fail_on_input(node_label(node), ": it has more inputs or outputs than its function");
      Call call{node, function, text("/call:", calls_++, '/')};
      for (std::size_t at = 0; at < node.outputs.size(); ++at) {
        if (!node.outputs[at].empty()) call.names[function.outputs[at]] = node.outputs[at];
      }
      node.inputs.resize(function.inputs.size());
      for (std::size_t at = 0; at < node.inputs.size(); ++at) call.names[function.inputs[at]] = node.inputs[at];
      spend(call.names.size());
      std::vector<NodeProto> body = function.nodes;
      bind(body, call);
      for (NodeProto& inner : inlined(std::move(body), depth + 1)) all.push_back(std::move(inner));
    }
    return all;
  }

 private:
  struct Call {
    const NodeProto& node;
    const FunctionProto& function;
    std::string prefix;  // of the names that are the body's own
    std::map<std::string, std::string> names = {{"", ""}};
  };

  // Functions that each call the next one twice would fill any memory.
  void spend(std::size_t entries, std::size_t bytes = 0) {
    entries_ += entries + bytes / 64;
    if (entries_ > kMaxEntries)
      fail_on_input("its functions make more than ", kMaxEntries, " nodes, attributes and names");
  }
  void spend_on(const NodeProto& node) {
    spend(1 + node.inputs.size() + node.outputs.size(), node.name.size() + node.op.size() + node.domain.size());
    for (const auto& [key, value] : node.metadata) spend(1, key.size() + value.size());
    for (const AttributeProto& attribute : node.attributes) {
      spend(1 + attribute.integers.size() + attribute.reals.size(), attribute.name.size());
      for (const std::string& value : attribute.strings) spend(1, value.size());
      if (attribute.graph == nullptr) continue;
      spend(attribute.graph->initializers.size() + attribute.graph->inputs.size() + attribute.graph->outputs.size());
      for (const NodeProto& inner : attribute.graph->nodes) spend_on(inner);
    }
  }

  void bind(std::string& name, const Call& call) {
    const auto found = call.names.find(name);
    name = found != call.names.end() ? found->second : call.prefix + name;
    spend(0, name.size());
  }

  void bind(std::vector<NodeProto>& nodes, const Call& call) {
    for (NodeProto& node : nodes) {
      for (std::string& name : node.inputs) bind(name, call);
      for (std::string& name : node.outputs) bind(name, call);
      // The call's name and metadata tell which module it was.
      if (node.name.empty() || node.name[0] != '/') node.name = call.node.name;
      if (node.metadata.empty()) node.metadata = call.node.metadata;
      change_subgraphs(node, [&](GraphProto& graph) {
        for (ValueInfo& input : graph.inputs) bind(input.name, call);
        for (ValueInfo& output : graph.outputs) bind(output.name, call);
        for (TensorProto& tensor : graph.initializers) bind(tensor.name, call);
        bind(graph.nodes, call);
      });
      for (AttributeProto& attribute : std::exchange(node.attributes, {})) {
        const AttributeProto* given = attribute.reference.empty() ? &attribute : call.node.find(attribute.reference);
        for (const AttributeProto& usual : call.function.defaults)
          given = given == nullptr && usual.name == attribute.reference ? &usual : given;
        if (given != nullptr) node.attributes.emplace_back(*given).name = attribute.name;
      }
      spend_on(node);
    }
  }

  std::map<std::tuple<std::string, std::string, std::string>, const FunctionProto*> functions_;
  std::size_t calls_ = 0, entries_ = 0;
};

}  // namespace

void inline_functions(ModelProto& model) {
  if (model.functions.empty()) return;
  model.graph.nodes = FunctionInliner(model).inlined(std::move(model.graph.nodes), 0);
  // The model's own come last, and count.
  for (const FunctionProto& function : std::exchange(model.functions, {}))
    model.opsets.insert(model.opsets.begin(), function.opsets.begin(), function.opsets.end());
}

}  // namespace torshq::detail::onnx
