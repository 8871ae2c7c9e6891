// The messages of an ONNX file as plain structs, and their protocol-buffer encoding.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.hpp"
#include "base/span.hpp"
#include "graph/standard/element.hpp"
#include "tensor/fields.hpp"

namespace torshq::detail::onnx {

inline constexpr int kMaxGraphNesting = 16;
// Nodes, attributes, names and the like in one file. It bounds the memory that a small file can ask for.
inline constexpr std::size_t kMaxEntries = 2'000'000;

using Properties = std::vector<std::pair<std::string, std::string>>;
const std::string* find_property(const Properties& properties, const std::string& key);

struct TensorProto {
  std::string name;
  Element type = Element::undefined;
  std::vector<std::int64_t> dims = {};
  // Little-endian and row-major, whichever field of the file held it. 4-bit elements are paired, the first one low.
  Bytes data = {};
  Properties external = {};  // location, offset and length, when the data is in another file
};
// Copies the elements.
TensorProto make_tensor(std::string name, Element type, std::vector<std::int64_t> dims, const void* data,
                        std::size_t bytes);

struct GraphProto;

struct AttributeProto : Attribute {
  AttributeProto(Attribute plain = {}) : Attribute(std::move(plain)) {}
  static AttributeProto of_graph(std::string name, GraphProto value);

  std::shared_ptr<const TensorProto> tensor;
  std::shared_ptr<const GraphProto> graph;
  std::string reference;  // in a function: the attribute of the call that gives the value
};

struct NodeProto {
  std::string op;
  std::vector<std::string> inputs = {}, outputs = {};  // an empty name is an optional one that is left out
  std::vector<AttributeProto> attributes = {};
  std::string name = {}, domain = {};
  Properties metadata = {};
  std::string overload = {};  // tells apart functions of one name

  const AttributeProto* find(const std::string& attribute) const;
};

struct Dimension {
  std::int64_t extent = -1;  // -1: dynamic
  std::string name = {};
};

struct ValueInfo {
  std::string name;
  Element type = Element::undefined;  // also for a sequence, a map or anything else that is not a tensor
  bool has_shape = false;
  std::vector<Dimension> shape = {};
};

// Documentation strings, and the declared types of intermediate values, are not kept.
struct GraphProto {
  std::string name;
  std::vector<NodeProto> nodes = {};
  std::vector<TensorProto> initializers = {};
  std::vector<ValueInfo> inputs = {}, outputs = {};
};

struct Opset {
  std::string domain;  // empty for ONNX's own ops
  std::int64_t version = 0;
};

struct FunctionProto {
  std::string name, domain, overload;
  std::vector<std::string> inputs, outputs;
  std::vector<AttributeProto> defaults;
  std::vector<NodeProto> nodes;
  std::vector<Opset> opsets;
};

struct ModelProto {
  std::int64_t ir_version = 0;
  std::vector<Opset> opsets = {};
  std::string producer = {}, producer_version = {};
  Properties metadata = {};
  GraphProto graph = {};
  std::vector<FunctionProto> functions = {};
};

// Each is copied first, since other nodes may share it.
void change_subgraphs(NodeProto& node, FunctionRef<void(GraphProto&)> change);

// The data of large tensors refers to `bytes`. Errors come from fail_on_input().
ModelProto parse(const Bytes& bytes);
// Throws, having written nothing, for a model that is too large for the format (2 GB).
void serialize(const ModelProto& model, ByteSink& sink);
std::string serialize(const ModelProto& model);

}  // namespace torshq::detail::onnx
