// The way from a parsed model to an OnnxModel, pass by pass.
#pragma once
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.hpp"
#include "graph/node_call.hpp"
#include "onnx/onnx.hpp"
#include "onnx/proto/proto.hpp"

namespace torshq::detail::onnx {

// A file may have the first, and is raised if it has less than the second.
inline constexpr int kOldestOpset = 7, kOldestGraphOpset = 11;
inline bool is_standard_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

// Throws one error that lists everything in the model that cannot be run. Gives its opset.
int require_supported(const ModelProto& model);

// A graph while it is being made.
struct Translation {
  static constexpr std::size_t kNone = ~std::size_t{0};

  struct Entry {
    // An If is laid out as three markers, with its branches between them, and a loop as two.
    enum class Marker : std::uint8_t { none, then_branch, else_branch, body, end };

    Node step;
    const NodeProto* source = nullptr;  // null for one that the file does not have
    bool in_branch = false;
    Marker marker = Marker::none;
    bool folded = false;  // its outputs are constants
    bool dead = false;    // nothing reads its outputs

    bool is(const char* op) const { return step.is(op); }
    bool runs() const { return !folded && !dead; }
  };
  struct Named {
    std::string name;  // two branches may each have a value of one name
    std::size_t producer = kNone;
    std::size_t uses = 0;  // by entries that run, and as an output
    bool in_branch = false;
    bool replaceable = false;  // a default input, or its transpose
  };

  // Numbers the values of the graph, and folds what is constant. Large constants are left pending.
  void translate(const GraphProto& main);
  // Once the layers are known: computes at each run what was folded from a default, and drops the unread defaults.
  void release_defaults();
  // Marks what is dead, and counts the uses.
  void prune();

  // Null unless it is this op that gives the slot.
  const Entry* producer(Slot slot, const char* op) const;
  // The same, if the entry runs and has no other reader.
  const Entry* sole_producer(Slot slot, const char* op) const;
  bool is_constant(Slot slot) const { return graph.constants[slot].present(); }
  bool is_float_constant(Slot slot) const { return is_constant(slot) && is_floating(graph.constants[slot].dtype()); }
  Shape constant_shape(Slot slot) const { return graph.constants[slot].shape(); }
  Tensor constant(Slot slot) const { return tensor_on(Device::cpu(), graph.constants[slot]); }

  Graph& graph;
  std::vector<Entry> entries = {};
  std::vector<Named> values = {};  // for each slot
};

// Of a ":linear" node: whether its weight is [in, out].
inline bool is_transposed(const Node& node) { return node.integer_or("transposed", 0) != 0; }

// Replaces what exporters spell out: linear layers, GELU, SiLU, layer and group norm, log-softmax, attention.
void recognise_patterns(Translation& translation);
// Gives integer weights to the layers whose weights are dequantized constants.
void recognise_integer_layers(Translation& translation);

// Makes parameters and buffers of the weights, under PyTorch's names.
void register_weights(Translation& translation);

class Importer {
 public:
  // `path` is empty for a model that came from memory.
  static std::shared_ptr<OnnxModel> build(ModelProto model, const std::string& path);
};

// "Conv node '/conv1/Conv'".
std::string node_label(const NodeProto& node);
// `tensor` is of a type that has a holding_dtype(), and has its data.
GraphValue constant_value(const TensorProto& tensor);
// The path of the module that was running when the node was traced, or nothing.
std::string traced_module_path(const NodeProto& node);

}  // namespace torshq::detail::onnx
