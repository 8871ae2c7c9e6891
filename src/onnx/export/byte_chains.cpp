// ONNX Runtime fuses whatever stands between a DequantizeLinear and a QuantizeLinear. This pass gives it those patterns
// where it should, and takes them away where it would round a weight by itself. No value changes.
#include <cstring>

#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

class ByteChains {
 public:
  ByteChains(GraphProto& main, const std::set<std::string>& integer_weights)
      : names_(main), integer_weights_(integer_weights) {
    constexpr std::int64_t kPixelAxes[] = {2, 3};
    for (const TensorProto& tensor : main.initializers) {
      if (tensor.dims.size() == 4) of_four_axes_.insert(tensor.name);
      if (tensor.type == Element::i64 && tensor.data.size == sizeof kPixelAxes &&
          std::memcmp(tensor.data.data, kPixelAxes, sizeof kPixelAxes) == 0)
        pixel_axes_.insert(tensor.name);
      if (tensor.type == Element::u8 && tensor.data.size == 1) numbers_[tensor.name] = tensor.data.data[0];
      if (tensor.type == Element::f32 && tensor.data.size == 4)
        std::memcpy(&numbers_[tensor.name], tensor.data.data, 4);
    }
  }

  void rewrite(GraphProto& graph) {
    for (const NodeProto& node : graph.nodes) {
      if (node.op != "QuantizeLinear") read_as_float_.insert(node.inputs.begin(), node.inputs.end());
    }
    for (NodeProto& node : std::exchange(graph.nodes, {})) {
      for (std::string& input : node.inputs) {
        if (const auto found = same_as_.find(input); found != same_as_.end()) input = found->second;
      }
      change_subgraphs(node, [&](GraphProto& inner) { rewrite(inner); });
      if (node.inputs.empty() || node.outputs.empty()) {
        graph.nodes.push_back(std::move(node));
      } else if (!is_idle(node)) {
        make_pool_of_mean(node);
        add(std::move(node), graph.nodes);
      }
    }
  }

 private:
  using Operands = std::vector<std::string>;  // of a DequantizeLinear: codes, scale, zero point

  float number(const NodeProto& node, std::size_t position, float if_absent) const {
    if (position >= node.inputs.size() || node.inputs[position].empty()) return if_absent;
    const auto found = numbers_.find(node.inputs[position]);
    return found != numbers_.end() ? found->second : std::numeric_limits<float>::quiet_NaN();
  }

  // Rounding again on the same grid, and clipping what that grid has clipped.
  bool is_idle(const NodeProto& node) {
    const auto found = bytes_.find(node.inputs[0]);
    if (found == bytes_.end()) return false;
    const Operands& source = found->second;
    if (node.op == "QuantizeLinear") {
      if (node.inputs.size() != 3 || node.inputs[1] != source[1] || node.inputs[2] != source[2]) return false;
      same_as_[node.outputs[0]] = source[0];
      return true;
    }
    if (!is_one_of(node.op, {"Relu", "Clip"})) return false;
    constexpr float kRoundOff = 1 - 0x1p-22F, kEndless = std::numeric_limits<float>::infinity();
    const float scale = numbers_.at(source[1]) * kRoundOff, zero = numbers_.at(source[2]);
    if (!(-zero * scale >= number(node, 1, node.op == "Relu" ? 0 : -kEndless) &&
          (255 - zero) * scale <= number(node, 2, kEndless)))
      return false;
    same_as_[node.outputs[0]] = node.inputs[0];
    return true;
  }

  static bool picks_values(const NodeProto& node) {
    const AttributeProto *mode = node.find("mode"), *outside = node.find("coordinate_transformation_mode");
    return node.op == "MaxPool" || (node.op == "Resize" && (mode == nullptr || mode->strings[0] == "nearest") &&
                                    (outside == nullptr || outside->strings[0] != "tf_crop_and_resize"));
  }

  // Only the pool has a kernel for bytes.
  void make_pool_of_mean(NodeProto& node) {
    const auto has_four_axes = [&](std::size_t input) { return of_four_axes_.count(node.inputs[input]) != 0; };
    if ((node.op == "Conv" && has_four_axes(1)) ||
        (is_one_of(node.op, {"Cast", "QuantizeLinear", "DequantizeLinear"}) && has_four_axes(0)))
      of_four_axes_.insert(node.outputs[0]);
    if (node.op != "ReduceMean" || !has_four_axes(0) || bytes_.count(node.inputs[0]) == 0) return;
    const AttributeProto *axes = node.find("axes"), *keeps = node.find("keepdims");
    const bool is_over_pixels = axes != nullptr ? axes->integers == std::vector<std::int64_t>{2, 3}
                                                : pixel_axes_.count(node.inputs.back()) != 0;
    if (is_over_pixels && (keeps == nullptr || keeps->integers[0] != 0))
      node = {"GlobalAveragePool", {node.inputs[0]}, node.outputs, {}, node.name};
  }

  std::string append(const char* op, Operands inputs, std::vector<NodeProto>& nodes) {
    const std::string& name = names_.fresh_name(inputs[0] + '/' + op);
    nodes.push_back({op, std::move(inputs), {name}, {}, name});
    return name;
  }

  static std::string grid_of(const NodeProto& node) {
    return node.inputs[1] + ' ' + (node.inputs.size() > 2 ? node.inputs[2] : "");
  }

  bool would_be_misfused(const NodeProto& node) const {
    // It takes an activation into the product's pattern, and then fuses neither unless bytes come out.
    const bool stays_float = node.op == "Clip" || (node.op == "Relu" && read_as_float_.count(node.outputs[0]) != 0);
    if (stays_float && products_.count(node.inputs[0]) != 0) return true;
    const auto source = dequantized_.find(node.inputs[0]);
    if (source == dequantized_.end()) return false;
    // It would merge two roundings into one, or quantize float weights.
    if (node.op == "QuantizeLinear") return source->second != grid_of(node);
    return is_one_of(node.op, {"Conv", "ConvTranspose", "Gemm", "MatMul"}) &&
           integer_weights_.count(node.inputs[1]) == 0;
  }

  void note_result(const NodeProto& node) {
    const std::string& result = node.outputs[0];
    if (is_one_of(node.op, {"Gemm", "MatMul"}) && integer_weights_.count(node.inputs[1]) != 0) products_.insert(result);
    if (const auto source = dequantized_.find(node.inputs[0]);
        source != dequantized_.end() &&
        is_one_of(node.op, {"MaxPool", "Resize", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice",
                            "Gather", "Identity", "Dropout", "Expand", "Cast", "Pad", "Relu", "Clip"}))
      dequantized_[result] = source->second;
    if (node.op != "DequantizeLinear") return;
    dequantized_[result] = grid_of(node);
    if (node.inputs.size() == 3 && numbers_.count(node.inputs[1]) != 0 && numbers_.count(node.inputs[2]) != 0)
      bytes_[result] = node.inputs;
  }

  void add(NodeProto node, std::vector<NodeProto>& nodes) {
    // A sum of one value is the one copy that no optimizer removes.
    if (would_be_misfused(node)) node.inputs[0] = append("Sum", {node.inputs[0]}, nodes);
    note_result(node);
    const auto source = node.outputs.size() == 1 && picks_values(node) ? bytes_.find(node.inputs[0]) : bytes_.end();
    nodes.push_back(std::move(node));
    if (source == bytes_.end()) return;
    Operands operands = source->second;
    const std::string picked = operands[0] = nodes.back().outputs[0];
    operands[0] = append("QuantizeLinear", operands, nodes);
    same_as_[picked] = append("DequantizeLinear", operands, nodes);
    note_result(nodes.back());
  }

  Writer names_;
  const std::set<std::string>& integer_weights_;
  std::map<std::string, float> numbers_;
  std::map<std::string, std::string> same_as_;
  std::set<std::string> products_, read_as_float_, of_four_axes_, pixel_axes_;
  std::map<std::string, Operands> bytes_;           // the values that come straight from uint8 on one grid
  std::map<std::string, std::string> dequantized_;  // those that the runtime can trace back to codes, with their grid
};

}  // namespace

void chain_bytes(GraphProto& graph, const std::set<std::string>& integer_weights) {
  ByteChains(graph, integer_weights).rewrite(graph);
  remove_unused(graph);
}

}  // namespace torshq::detail::onnx::exporting
