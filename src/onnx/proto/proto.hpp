// The messages of an ONNX file as plain structs, and their protocol-buffer encoding.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.hpp"

namespace torshq::detail::onnx {

inline constexpr int kMaxGraphNesting = 16;
// Nodes, attributes, names and the like in one file. It bounds the memory that a small file can ask for.
inline constexpr std::size_t kMaxEntries = 2'000'000;

// With the numbers that the format gives them. A file may hold others.
// clang-format off
enum class Element : std::int32_t {
  undefined = 0, f32 = 1, u8 = 2, i8 = 3, u16 = 4, i16 = 5, i32 = 6, i64 = 7, string = 8, boolean = 9, f16 = 10,
  f64 = 11, u32 = 12, u64 = 13, bf16 = 16, u4 = 21, i4 = 22
};
// clang-format on
std::string element_name(Element type);  // as ONNX spells it: "float16"
int element_bits(Element type);          // 0 for one that has no enumerator, and for strings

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

struct AttributeProto {
  // clang-format off
  enum class Kind : std::int32_t {
    undefined = 0, real = 1, integer = 2, string = 3, tensor = 4, graph = 5, reals = 6, integers = 7, strings = 8
  };
  // clang-format on

  static AttributeProto of_real(std::string name, float value);
  static AttributeProto of_integer(std::string name, std::int64_t value);
  static AttributeProto of_string(std::string name, std::string value);
  static AttributeProto of_graph(std::string name, GraphProto value);
  static AttributeProto of_integers(std::string name, std::vector<std::int64_t> values);

  std::string name;
  Kind kind = Kind::undefined;
  // A single real, integer or string is a list of one.
  std::vector<float> reals = {};
  std::vector<std::int64_t> integers = {};
  std::vector<std::string> strings = {};
  std::shared_ptr<const TensorProto> tensor = {};
  std::shared_ptr<const GraphProto> graph = {};
};

struct NodeProto {
  std::string op;
  std::vector<std::string> inputs = {}, outputs = {};  // an empty name is an optional one that is left out
  std::vector<AttributeProto> attributes = {};
  std::string name = {}, domain = {};
  Properties metadata = {};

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

struct ModelProto {
  std::int64_t ir_version = 0;
  std::vector<Opset> opsets = {};
  std::string producer = {}, producer_version = {};
  Properties metadata = {};
  GraphProto graph = {};
};

// The data of large tensors refers to `bytes`. Errors come from fail_on_input().
ModelProto parse(const Bytes& bytes);
// Throws, having written nothing, for a model that is too large for the format (2 GB).
void serialize(const ModelProto& model, ByteSink& sink);
std::string serialize(const ModelProto& model);

}  // namespace torshq::detail::onnx
