// What has changed, from opset 11 to kOpset, in the ops that a graph can hold. Importing uses it too.
#include <algorithm>

#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

class OpsetRaiser {
 public:
  // Constants go into the main graph, which every graph within it can read.
  OpsetRaiser(GraphProto& main, std::int64_t from, std::int64_t to) : out_(main), from_(from), to_(to) {}

  void raise(std::vector<NodeProto>& nodes) {
    std::vector<NodeProto> raised;
    for (NodeProto& node : nodes) {
      for (AttributeProto& attribute : node.attributes) {
        if (attribute.graph == nullptr) continue;
        GraphProto inner = *attribute.graph;
        raise(inner.nodes);
        attribute = AttributeProto::of_graph(attribute.name, std::move(inner));
      }
      if (node.domain.empty()) move_attributes(node);
      if (from_ < 13 && flattens_its_input(node)) {
        append_flattened(std::move(node), raised);
      } else {
        raised.push_back(std::move(node));
      }
    }
    nodes = std::move(raised);
  }

 private:
  static AttributeProto take(NodeProto& node, const char* name) {
    const auto found = std::find_if(node.attributes.begin(), node.attributes.end(),
                                    [&](const AttributeProto& attribute) { return attribute.name == name; });
    if (found == node.attributes.end()) return {};
    AttributeProto taken = std::move(*found);
    node.attributes.erase(found);
    return taken;
  }

  void move_to_input(NodeProto& node, const char* name) {
    const AttributeProto list = take(node, name);
    if (!list.integers.empty()) node.inputs.emplace_back(out_.integers(list.integers).name);
  }

  void move_attributes(NodeProto& node) {
    const std::string& op = node.op;
    if (op == "Squeeze" || op == "Unsqueeze" || op == "ReduceSum" || (to_ >= 18 && op.rfind("Reduce", 0) == 0))
      move_to_input(node, "axes");
    if (op == "Split" && from_ < 18) {
      move_to_input(node, "split");
      if (to_ >= 18 && (node.inputs.size() == 1 || node.inputs[1].empty())) {
        node.attributes.push_back(
            AttributeProto::of_integer("num_outputs", static_cast<std::int64_t>(node.outputs.size())));
      }
    }
    if (op == "Dropout" && from_ < 12) take(node, "ratio");  // it does nothing outside training
    if (op == "Resize" && from_ < 13 && node.inputs.size() == 4 && !node.inputs[3].empty()) node.inputs[2].clear();
    if (op != "GroupNormalization" || to_ < kOpset) return;
    fail("save_onnx: node \"", node.name, "\" is a GroupNormalization from before opset 21, which gave it another ",
         "meaning and which quantized models need; export the float model at opset 21 or later");
  }

  static bool flattens_its_input(const NodeProto& node) {
    const AttributeProto* axis = node.find("axis");
    return (node.op == "Softmax" || node.op == "LogSoftmax") && (axis == nullptr || axis->integers[0] != -1);
  }

  // These went over all the axes from theirs on.
  void append_flattened(NodeProto node, std::vector<NodeProto>& raised) {
    const AttributeProto axis = take(node, "axis");
    const std::string x = node.inputs[0];
    const std::string y = node.outputs[0];
    const std::string shape = out_.fresh_name(y + "/shape");
    node.inputs[0] = out_.fresh_name(y + "/rows");
    node.outputs[0] = out_.fresh_name(y + "/flat");
    raised.push_back({"Shape", {x}, {shape}});
    raised.push_back({"Flatten",
                      {x},
                      node.inputs,
                      {AttributeProto::of_integer("axis", axis.integers.empty() ? 1 : axis.integers[0])}});
    raised.push_back(node);
    raised.push_back({"Reshape", {node.outputs[0], shape}, {y}});
  }

  Writer out_;
  std::int64_t from_, to_;
};

}  // namespace

std::int64_t opset_needed(const GraphProto& graph) {
  std::int64_t needed = 13;
  for (const TensorProto& tensor : graph.initializers) {
    if (element_bits(tensor.type) == 4) return kOpset;
  }
  for (const NodeProto& node : graph.nodes) {
    if (node.op == "DequantizeLinear" && node.find("block_size") != nullptr) return kOpset;
    const bool takes_axes = node.op.rfind("Reduce", 0) == 0 && node.op != "ReduceSum" && node.inputs.size() > 1;
    if (takes_axes || (node.op == "Shape" && !node.attributes.empty())) needed = std::max<std::int64_t>(needed, 18);
    for (const AttributeProto& attribute : node.attributes) {
      if (attribute.graph != nullptr) needed = std::max(needed, opset_needed(*attribute.graph));
    }
  }
  return needed;
}

void raise_opset(ModelProto& model, std::int64_t to) {
  if (to == kOpset) model.ir_version = std::max(model.ir_version, kIrVersion);
  for (Opset& opset : model.opsets) {
    if ((!opset.domain.empty() && opset.domain != "ai.onnx") || opset.version >= to) continue;
    OpsetRaiser(model.graph, opset.version, to).raise(model.graph.nodes);
    opset.version = to;
  }
}

}  // namespace torshq::detail::onnx::exporting
