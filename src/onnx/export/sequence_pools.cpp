// After an integer convolution over one axis, OpenVINO 2026.5 reduces that axis wrongly for a batch of more than one.
// With an axis of extent 1 before it, the same reduction is right.
#include <cstring>

#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

class SequencePools {
 public:
  explicit SequencePools(GraphProto& main) : out_(main) {
    for (const TensorProto& tensor : main.initializers) {
      if (tensor.dims.size() == 3) filters_.insert(tensor.name);
      if (tensor.type == Element::i64 && tensor.data.size == 8) std::memcpy(&axes_[tensor.name], tensor.data.data, 8);
    }
  }

  void lift(std::vector<NodeProto>& nodes) {
    for (NodeProto& node : std::exchange(nodes, {})) {
      change_subgraphs(node, [&](GraphProto& inner) { lift(inner.nodes); });
      if (!node.inputs.empty() && sequences_.count(node.inputs[0]) != 0 && moves_reduced_axis(node)) {
        const std::string axis(out_.integers({2}).name), result = node.outputs[0];
        nodes.push_back({"Unsqueeze", {node.inputs[0], axis}, {out_.fresh_name(result + "/rows")}});
        node.inputs[0] = nodes.back().outputs[0];
        node.outputs[0] = out_.fresh_name(result + "/pooled");
        nodes.push_back(node);
        nodes.push_back({"Squeeze", {node.outputs[0], axis}, {result}});
      } else {
        follow(node);
        nodes.push_back(std::move(node));
      }
    }
  }

 private:
  // Through the ops that keep a layout. None lowers the rank, and lifting is right from 3 up.
  void follow(const NodeProto& node) {
    if (node.outputs.empty()) return;
    if ((node.op == "Cast" || node.op == "DequantizeLinear") && filters_.count(node.inputs[0]) != 0)
      filters_.insert(node.outputs[0]);
    const bool slides = node.op == "Conv" || node.op == "ConvTranspose";
    bool is_sequence = slides && filters_.count(node.inputs[1]) != 0;
    const bool keeps_layout = is_one_of(
        node.op, {"Add",         "Sub",    "Mul",       "Div",    "Relu",    "LeakyRelu",          "PRelu",
                  "Clip",        "Elu",    "Gelu",      "Erf",    "Sigmoid", "HardSigmoid",        "HardSwish",
                  "Tanh",        "Abs",    "Pow",       "Sqrt",   "Exp",     "BatchNormalization", "MaxPool",
                  "AveragePool", "Concat", "Transpose", "Resize", "Cast",    "QuantizeLinear",     "DequantizeLinear"});
    for (const std::string& input : node.inputs)
      is_sequence = is_sequence || (sequences_.count(input) != 0 && keeps_layout);
    if (is_sequence) sequences_.insert(node.outputs[0]);
  }

  bool moves_reduced_axis(NodeProto& node) {
    if (node.op == "GlobalAveragePool" || node.op == "GlobalMaxPool") return true;
    if (node.op.rfind("Reduce", 0) != 0) return false;
    for (AttributeProto& axes : node.attributes) {
      if (axes.name != "axes" || axes.integers.size() != 1) continue;
      if (axes.integers[0] == 2)
        axes.integers[0] = 3;
      else if (axes.integers[0] != -1)
        return false;
      return true;
    }
    const auto axis = axes_.find(node.inputs.back());
    if (axis == axes_.end() || (axis->second != 2 && axis->second != -1)) return false;
    if (axis->second == 2) node.inputs.back() = out_.integers({3}).name;
    return true;
  }

  Writer out_;
  std::map<std::string, std::int64_t> axes_;
  std::set<std::string> filters_, sequences_;
};

}  // namespace

void lift_sequence_pools(GraphProto& graph) { SequencePools(graph).lift(graph.nodes); }

}  // namespace torshq::detail::onnx::exporting
