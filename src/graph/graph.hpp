// A model as a value: nodes over numbered slots. Capturing a module, importing ONNX and loading a file all build one,
// quantizing rewrites it, and running, saving and exporting read it.
#pragma once
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/integer_layer.hpp"
#include "graph/port.hpp"

namespace torshq::detail {

using Integers = std::vector<std::int64_t>;
using Slot = std::size_t;
inline constexpr Slot kNoSlot = 0;  // an optional input or output that is left out

// The elements of a small tensor, on the host. Shapes and the arithmetic on them travel this way.
struct Numbers {
  static constexpr std::int64_t kMost = 32;

  DType dtype = DType::i64;
  Shape shape;
  std::vector<Scalar> values;
};
// As an element of this dtype holds it. It is for f32, i32, i64 and boolean.
Scalar held_as(DType dtype, Scalar value);

// A small constant has both a tensor and numbers, and any other value has one of them.
struct GraphValue {
  Tensor tensor = {};
  std::shared_ptr<const Numbers> known = {};
  bool four_bits = false;                                     // int4 or uint4, held as i8 or u8
  std::shared_ptr<const std::vector<GraphValue>> items = {};  // of a sequence, which has nothing else

  bool present() const { return known != nullptr || tensor.defined() || items != nullptr; }
  Shape shape() const { return known != nullptr ? known->shape : tensor.shape(); }
  DType dtype() const { return known != nullptr ? known->dtype : tensor.dtype(); }
};
GraphValue known_value(Numbers numbers);
Tensor tensor_on(Device device, const GraphValue& operand);
std::vector<Scalar> read_numbers(const Tensor& tensor);
inline bool is_scalar_switch(const Value& input) {
  return input.rank() == 0 && (in_integer_lane(input.dtype) || input.dtype == DType::boolean);
}

// One use of a quantized weight. Where its node issues the layer's op on this view of the weight, `form` runs instead,
// so the weight need have a shape alone.
struct LayerUse {
  std::string name;
  Tensor weight;  // a constant of the graph
  Layout view;    // within the weight laid out densely
  std::shared_ptr<const IntegerForm> form;
};

// An element of an attribute that is taken, at each run, from a known number.
struct SizeLink {
  std::string attribute;
  std::size_t element = 0;
  Slot value = kNoSlot;
};

struct StandardOp;

// One of the library's ops, or a standard op: one that has ONNX's meaning, and chooses the library's ops as it runs.
struct Node {
  std::shared_ptr<const Op> op;
  const StandardOp* standard = nullptr;
  std::vector<Slot> inputs = {}, outputs = {};
  Attributes attributes = {};
  std::vector<SizeLink> sizes = {};
  std::vector<LayerUse> layers = {};
  // An If has two, and each ends by giving the outputs. A loop has one, its body, which begins with an ":arguments"
  // node and ends with a ":results" node. Both read the values around them.
  std::vector<std::vector<Node>> branches = {};
  std::string name = {}, label = {};     // the label is for messages, where it says more than the name
  const Module* module = nullptr;        // that issues it, or owns its weights
  std::optional<std::string> path = {};  // of that module
  std::vector<Slot> last_uses = {};

  bool is(const char* standard_name) const;
  bool has_body() const;
  // The number of its results follows an extent, and the forward() may have used that number alone.
  bool counts_pieces() const;
  std::string described() const;  // "Conv node '/conv1/Conv'"
  Slot input(std::size_t position) const { return position < inputs.size() ? inputs[position] : kNoSlot; }
  const Attribute* find(const std::string& attribute) const;
  std::int64_t integer_or(const char* attribute, std::int64_t otherwise) const;
  float real_or(const char* attribute, float otherwise) const;
};

Node standard_node(const char* name, std::vector<Slot> inputs, std::vector<Slot> outputs, Attributes attributes = {});

std::string declared_shape_text(const ModelPort& info);  // "[batch, 3]"

struct ValueType {
  Shape shape;
  DType dtype = DType::f32;
};
std::vector<ValueType> types_of(const Tensors& tensors);  // none if any is undefined
// Tensors that can be computed with, and not read.
Tensors symbolic_tensors(const std::vector<ValueType>& types, Device device);

// A constant that the caller may replace.
struct DefaultInput {
  ModelPort port;
  Slot slot = kNoSlot;
  bool transposed = false;  // the constant is held as the transpose of what the port declares
};

struct Graph {
  static constexpr int kOwnOpset = 21;  // of the standard ops in a captured graph

  Graph();
  Graph(const Graph& other);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  Slot add_slot(GraphValue constant = {});
  Slot add_number(std::int64_t value);
  // Drops the nodes and the constants that no output or guard needs, and notes where each value is last read.
  void finish();
  // The state follows its module, and is left alone.
  void move_to(Device target);
  // Those in branches too, in order.
  void visit_nodes(FunctionRef<void(Node&)> visit);
  void visit_nodes(FunctionRef<void(const Node&)> visit) const;
  // Each layer once, in the order in which they first run.
  std::vector<const LayerUse*> layers() const;

  // Checks the inputs against their ports. Errors begin with `title`. After the inputs may come one tensor for each
  // of the defaults, which is undefined to keep it. With `knows_scalars`, inputs that are one integer are read at
  // once, so that nothing is computed to branch on them.
  Tensors run(const Tensors& given, bool knows_scalars = false) const;
  // The type of each slot for these inputs. It computes only what a node reads.
  std::vector<ValueType> types_for(const Tensors& given) const;

  const char* title = "GraphModel";
  int opset = kOwnOpset;
  std::vector<ModelPort> inputs, outputs;
  std::vector<Slot> input_slots, output_slots;
  std::vector<DefaultInput> defaults;
  std::vector<GraphValue> constants;                  // for each slot; absent for one that is computed
  std::vector<std::pair<std::string, Tensor>> state;  // the names of parameters and buffers; a tied one has several
  std::vector<Node> nodes;
  std::vector<std::pair<std::string, std::string>> metadata;
  Device device = Device::cpu();
};

}  // namespace torshq::detail
