#include "onnx/proto/proto.hpp"

#include <cstring>

#include "base/half.hpp"
#include "base/scoped.hpp"
#include "base/span.hpp"

namespace torshq::detail::onnx {
namespace {

constexpr unsigned kWireVarint = 0, kWireFixed64 = 1, kWireSized = 2, kWireFixed32 = 5;

// Steps through the fields of one message.
class FieldReader {
 public:
  FieldReader(Bytes message, std::size_t& entries) : bytes_(std::move(message)), entries_(entries) {
    if (bytes_.size / 2 > kMaxEntries) FieldReader(*this).refuse_too_many_fields();
  }

  bool next() {
    if (at_ == bytes_.size) return false;
    const std::uint64_t tag = varint(at_, bytes_.size);
    number = tag >> 3U;
    wire_ = static_cast<unsigned>(tag & 7U);
    if (number == 0) fail_on_input("not an ONNX model: a field has the number 0");
    start_ = at_;
    std::uint64_t length = 0;
    switch (wire_) {
      case kWireVarint: varint(at_, bytes_.size); break;
      case kWireFixed64: length = 8; break;
      case kWireFixed32: length = 4; break;
      case kWireSized:
        length = varint(at_, bytes_.size);
        start_ = at_;
        break;
      default: fail_on_input("not an ONNX model: field ", number, " has the unknown wire type ", wire_);
    }
    if (length > bytes_.size - at_) {
      fail_on_input("truncated, or not an ONNX model: field ", number, " needs ", length, " bytes, and ",
                    bytes_.size - at_, " are left");
    }
    at_ += static_cast<std::size_t>(length);
    return true;
  }

  std::int64_t integer() const {
    expect(kWireVarint);
    std::size_t at = start_;
    return static_cast<std::int64_t>(varint(at, at_));
  }
  Bytes bytes() const {
    expect(kWireSized);
    count_entries(1);
    return payload();
  }
  std::string string() const { return std::string(bytes().view()); }
  FieldReader message() const { return {bytes(), entries_}; }

  // A repeated number comes one to a field, or packed.
  void each_integer(FunctionRef<void(std::uint64_t)> take) const {
    if (wire_ != kWireSized) expect(kWireVarint);
    for (std::size_t at = start_; at < at_;) take(varint(at, at_));
  }
  std::string_view fixed(std::size_t width) const {
    if (wire_ != kWireSized) expect(width == 4 ? kWireFixed32 : kWireFixed64);
    if ((at_ - start_) % width != 0) fail_on_input("field ", number, " ends inside a number");
    return bytes_.view().substr(start_, at_ - start_);
  }
  void append_integers(std::vector<std::int64_t>& values) const {
    each_integer([&](std::uint64_t value) {
      count_entries(1);
      values.push_back(static_cast<std::int64_t>(value));
    });
  }
  void append_reals(std::vector<double>& values) const {
    const Bytes numbers = Bytes::borrowed(bytes_.data + start_, fixed(4).size());
    for (std::size_t at = 0; at < numbers.size; at += 4) {
      values.push_back(bit_cast<float>(static_cast<std::uint32_t>(numbers.little_endian(at, 4, "a float"))));
    }
  }

  std::uint64_t number = 0;

 private:
  // Counts without building anything, as a node takes a hundred times the room in memory that it can take in a file.
  void refuse_too_many_fields() {
    const Override uncounted(entries_, std::size_t{entries_});
    while (next()) count_entries(wire_ == kWireSized ? 1 : 0);
  }
  Bytes payload() const { return bytes_.slice(start_, at_ - start_, "a field"); }
  void expect(unsigned wire) const {
    if (wire_ != wire) fail_on_input("not an ONNX model: field ", number, " has wire type ", wire_, ", not ", wire);
  }
  void count_entries(std::size_t count) const {
    entries_ += count;
    if (entries_ > kMaxEntries) fail_on_input("more than ", kMaxEntries, " nodes, attributes and names");
  }
  std::uint64_t varint(std::size_t& at, std::size_t end) const {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && at < end; shift += 7) {
      const std::uint8_t byte = bytes_.data[at++];
      value |= static_cast<std::uint64_t>(byte & 0x7FU) << shift;
      if (byte < 0x80U) return value;
    }
    fail_on_input("truncated, or not an ONNX model: a number does not end");
  }

  Bytes bytes_;
  std::size_t& entries_;
  std::size_t at_ = 0, start_ = 0;
  unsigned wire_ = 0;
};

Bytes owned_copy(const void* data, std::size_t size) {
  std::uint8_t* writable = nullptr;
  Bytes copy = allocate_bytes(size, writable);
  if (size != 0) std::memcpy(writable, data, size);
  return copy;
}

Element read_element(const FieldReader& field) {
  const std::int64_t number = field.integer();
  if (number < 0 || number > 255) fail_on_input("there is no element type ", number);
  return static_cast<Element>(number);
}

void read_property(FieldReader field, Properties& properties) {
  auto& [key, value] = properties.emplace_back();
  while (field.next()) {
    if (field.number == 1) key = field.string();
    if (field.number == 2) value = field.string();
  }
}

// The fields that list the elements one by one. They can be read only once the element type is known.
Bytes read_listed_elements(FieldReader field, Element type) {
  const auto width = static_cast<std::size_t>(element_bits(type) + 7) / 8;
  std::string elements;
  while (field.next()) {
    if (field.number == 4) elements += field.fixed(4);
    if (field.number == 10) elements += field.fixed(8);
    if (field.number == 5 || field.number == 7 || field.number == 11) {
      field.each_integer([&](std::uint64_t value) { append_little_endian(elements, value, width); });
    }
  }
  return owned_copy(elements.data(), elements.size());
}

TensorProto read_tensor_proto(const FieldReader& start) {
  TensorProto tensor;
  bool raw = false, external = false;
  for (FieldReader field = start; field.next();) {
    switch (field.number) {
      case 1: field.append_integers(tensor.dims); break;
      case 2: tensor.type = read_element(field); break;
      case 3: fail_on_input("tensors in segments are not supported");
      case 8: tensor.name = field.string(); break;
      case 9:
        tensor.data = field.bytes();
        raw = true;
        break;
      case 13: read_property(field.message(), tensor.external); break;
      case 14: external = field.integer() == 1; break;
      default: break;
    }
  }
  if (!external) tensor.external.clear();
  // A small tensor does not keep the whole file alive.
  if (raw && tensor.data.size < 4096) tensor.data = owned_copy(tensor.data.data, tensor.data.size);
  if (!raw && !external) tensor.data = read_listed_elements(start, tensor.type);
  return tensor;
}

GraphProto read_graph(FieldReader field, int depth);

template <class T>
void keep_last(std::vector<T>& values) {
  values = {values.empty() ? T() : values.back()};
}

AttributeProto read_attribute(FieldReader field, int depth) {
  using Kind = AttributeProto::Kind;
  AttributeProto attribute;
  while (field.next()) {
    switch (field.number) {
      case 1: attribute.name = field.string(); break;
      case 2:
      case 7: field.append_reals(attribute.reals); break;
      case 3:
      case 8: field.append_integers(attribute.integers); break;
      case 4:
      case 9: attribute.strings.push_back(field.string()); break;
      case 5: attribute.tensor = std::make_shared<TensorProto>(read_tensor_proto(field.message())); break;
      case 6: attribute.graph = std::make_shared<GraphProto>(read_graph(field.message(), depth + 1)); break;
      case 20: attribute.kind = static_cast<Kind>(field.integer() & 0xFF); break;
      case 21: attribute.reference = field.string(); break;
      default: break;
    }
  }
  if (!attribute.reference.empty()) return attribute;
  // A writer may leave out a value that is the default.
  if (attribute.kind == Kind::real) keep_last(attribute.reals);
  if (attribute.kind == Kind::integer) keep_last(attribute.integers);
  if (attribute.kind == Kind::string) keep_last(attribute.strings);
  if ((attribute.kind == Kind::tensor && !attribute.tensor) || (attribute.kind == Kind::graph && !attribute.graph)) {
    fail_on_input("the attribute ", excerpt(attribute.name), " has no value");
  }
  return attribute;
}

NodeProto read_node(FieldReader field, int depth) {
  NodeProto node;
  while (field.next()) {
    switch (field.number) {
      case 1: node.inputs.push_back(field.string()); break;
      case 2: node.outputs.push_back(field.string()); break;
      case 3: node.name = field.string(); break;
      case 4: node.op = field.string(); break;
      case 5: node.attributes.push_back(read_attribute(field.message(), depth)); break;
      case 7: node.domain = field.string(); break;
      case 8: node.overload = field.string(); break;
      case 9: read_property(field.message(), node.metadata); break;
      default: break;
    }
  }
  return node;
}

Dimension read_dimension(FieldReader field) {
  Dimension dimension;
  while (field.next()) {
    if (field.number == 1) dimension.extent = field.integer();
    if (field.number == 2) dimension.name = field.string();
  }
  if (dimension.extent < 0) dimension.extent = -1;
  return dimension;
}

void read_tensor_type(FieldReader field, ValueInfo& value) {
  while (field.next()) {
    if (field.number == 1) value.type = read_element(field);
    if (field.number != 2) continue;
    value.has_shape = true;
    for (FieldReader axis = field.message(); axis.next();) {
      if (axis.number == 1) value.shape.push_back(read_dimension(axis.message()));
    }
  }
}

ValueInfo read_value_info(FieldReader field) {
  ValueInfo value;
  while (field.next()) {
    if (field.number == 1) value.name = field.string();
    if (field.number != 2) continue;
    for (FieldReader type = field.message(); type.next();) {
      if (type.number == 1) read_tensor_type(type.message(), value);
    }
  }
  return value;
}

GraphProto read_graph(FieldReader field, int depth) {
  if (depth > kMaxGraphNesting) fail_on_input("graphs are nested more than ", kMaxGraphNesting, " deep");
  GraphProto graph;
  while (field.next()) {
    switch (field.number) {
      case 1: graph.nodes.push_back(read_node(field.message(), depth)); break;
      case 2: graph.name = field.string(); break;
      case 5: graph.initializers.push_back(read_tensor_proto(field.message())); break;
      case 11: graph.inputs.push_back(read_value_info(field.message())); break;
      case 12: graph.outputs.push_back(read_value_info(field.message())); break;
      case 15: fail_on_input("sparse initializers are not supported");
      default: break;
    }
  }
  return graph;
}

Opset read_opset(FieldReader field) {
  Opset opset;
  while (field.next()) {
    if (field.number == 1) opset.domain = field.string();
    if (field.number == 2) opset.version = field.integer();
  }
  return opset;
}

FunctionProto read_function(FieldReader field) {
  FunctionProto function;
  while (field.next()) {
    switch (field.number) {
      case 1: function.name = field.string(); break;
      case 4: function.inputs.push_back(field.string()); break;
      case 5: function.outputs.push_back(field.string()); break;
      case 7: function.nodes.push_back(read_node(field.message(), 0)); break;
      case 9: function.opsets.push_back(read_opset(field.message())); break;
      case 10: function.domain = field.string(); break;
      case 11: function.defaults.push_back(read_attribute(field.message(), 0)); break;
      case 13: function.overload = field.string(); break;
      default: break;
    }
  }
  return function;
}

// A message as pieces, so that tensor data is never copied on its way into the enclosing messages.
class FieldWriter {
 public:
  void integer(unsigned number, std::int64_t value) {
    varint(number << 3U | kWireVarint);
    varint(static_cast<std::uint64_t>(value));
  }
  void real(unsigned number, float value) {
    varint(number << 3U | kWireFixed32);
    append_little_endian(pieces_.back().own, bit_cast<std::uint32_t>(value), 4);
  }
  void string(unsigned number, const std::string& value) {
    begin_sized(number, value.size());
    pieces_.back().own += value;
  }
  void string_unless_empty(unsigned number, const std::string& value) {
    if (!value.empty()) string(number, value);
  }
  void data(unsigned number, const Bytes& value) {
    begin_sized(number, value.size);
    borrow(value.view());
  }
  void message(unsigned number, const FieldWriter& inner) {
    begin_sized(number, inner.size());
    for (const Part& piece : inner.pieces_) {
      pieces_.back().own += piece.own;
      borrow(piece.borrowed);
    }
  }
  void properties(unsigned number, const Properties& entries) {
    for (const auto& [key, value] : entries) {
      FieldWriter entry;
      entry.string(1, key);
      entry.string(2, value);
      message(number, entry);
    }
  }

  std::uint64_t size() const {
    std::uint64_t total = 0;
    for (const Part& piece : pieces_) total += piece.own.size() + piece.borrowed.size();
    return total;
  }
  void write(ByteSink& sink) const {
    for (const Part& piece : pieces_) {
      sink.put(piece.own);
      if (!piece.borrowed.empty()) sink.put(piece.borrowed);
    }
  }

 private:
  struct Part {
    std::string own;
    std::string_view borrowed;  // follows it
  };
  void borrow(std::string_view bytes) {
    if (bytes.empty()) return;
    pieces_.back().borrowed = bytes;
    pieces_.emplace_back();
  }
  void begin_sized(unsigned number, std::uint64_t size) {
    varint(number << 3U | kWireSized);
    varint(size);
  }
  void varint(std::uint64_t value) {
    for (; value >= 0x80U; value >>= 7U) pieces_.back().own += static_cast<char>(value | 0x80U);
    pieces_.back().own += static_cast<char>(value);
  }

  std::vector<Part> pieces_ = std::vector<Part>(1);
};

FieldWriter encoded(const GraphProto& graph);

FieldWriter encoded(const TensorProto& tensor) {
  FieldWriter out;
  for (const std::int64_t extent : tensor.dims) out.integer(1, extent);
  out.integer(2, static_cast<std::int64_t>(tensor.type));
  out.string_unless_empty(8, tensor.name);
  if (tensor.external.empty()) {
    out.data(9, tensor.data);
  } else {
    out.properties(13, tensor.external);
    out.integer(14, 1);
  }
  return out;
}

FieldWriter encoded(const AttributeProto& attribute) {
  using Kind = AttributeProto::Kind;
  FieldWriter out;
  out.string(1, attribute.name);
  for (const double value : attribute.reals) out.real(attribute.kind == Kind::real ? 2 : 7, static_cast<float>(value));
  for (const std::int64_t value : attribute.integers) out.integer(attribute.kind == Kind::integer ? 3 : 8, value);
  for (const std::string& value : attribute.strings) out.string(attribute.kind == Kind::string ? 4 : 9, value);
  if (attribute.tensor) out.message(5, encoded(*attribute.tensor));
  if (attribute.graph) out.message(6, encoded(*attribute.graph));
  out.integer(20, static_cast<std::int64_t>(attribute.kind));
  out.string_unless_empty(21, attribute.reference);
  return out;
}

FieldWriter encoded(const NodeProto& node) {
  FieldWriter out;
  for (const std::string& input : node.inputs) out.string(1, input);
  for (const std::string& output : node.outputs) out.string(2, output);
  out.string_unless_empty(3, node.name);
  out.string(4, node.op);
  for (const AttributeProto& attribute : node.attributes) out.message(5, encoded(attribute));
  out.string_unless_empty(7, node.domain);
  out.string_unless_empty(8, node.overload);
  out.properties(9, node.metadata);
  return out;
}

FieldWriter encoded(const ValueInfo& value) {
  FieldWriter shape, tensor_type, type, out;
  for (const Dimension& dimension : value.shape) {
    FieldWriter axis;
    if (dimension.extent >= 0) {
      axis.integer(1, dimension.extent);
    } else {
      axis.string_unless_empty(2, dimension.name);
    }
    shape.message(1, axis);
  }
  tensor_type.integer(1, static_cast<std::int64_t>(value.type));
  if (value.has_shape) tensor_type.message(2, shape);
  type.message(1, tensor_type);
  out.string(1, value.name);
  if (value.type != Element::undefined) out.message(2, type);
  return out;
}

FieldWriter encoded(const GraphProto& graph) {
  FieldWriter out;
  for (const NodeProto& node : graph.nodes) out.message(1, encoded(node));
  out.string(2, graph.name);
  for (const TensorProto& tensor : graph.initializers) out.message(5, encoded(tensor));
  for (const ValueInfo& input : graph.inputs) out.message(11, encoded(input));
  for (const ValueInfo& output : graph.outputs) out.message(12, encoded(output));
  return out;
}

FieldWriter encoded(const Opset& opset) {
  FieldWriter out;
  out.string(1, opset.domain);
  out.integer(2, opset.version);
  return out;
}

FieldWriter encoded(const FunctionProto& function) {
  FieldWriter out;
  out.string(1, function.name);
  for (const std::string& input : function.inputs) out.string(4, input);
  for (const std::string& output : function.outputs) out.string(5, output);
  for (const NodeProto& node : function.nodes) out.message(7, encoded(node));
  for (const Opset& opset : function.opsets) out.message(9, encoded(opset));
  out.string(10, function.domain);
  for (const AttributeProto& attribute : function.defaults) out.message(11, encoded(attribute));
  out.string_unless_empty(13, function.overload);
  return out;
}

}  // namespace

const std::string* find_property(const Properties& properties, const std::string& key) {
  for (const auto& entry : properties) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

TensorProto make_tensor(std::string name, Element type, std::vector<std::int64_t> dims, const void* data,
                        std::size_t bytes) {
  return {std::move(name), type, std::move(dims), owned_copy(data, bytes)};
}

AttributeProto AttributeProto::of_graph(std::string name, GraphProto value) {
  AttributeProto attribute({std::move(name), Kind::graph});
  attribute.graph = std::make_shared<GraphProto>(std::move(value));
  return attribute;
}

const AttributeProto* NodeProto::find(const std::string& attribute) const {
  for (const AttributeProto& candidate : attributes) {
    if (candidate.name == attribute) return &candidate;
  }
  return nullptr;
}

void change_subgraphs(NodeProto& node, FunctionRef<void(GraphProto&)> change) {
  for (AttributeProto& attribute : node.attributes) {
    if (attribute.graph == nullptr) continue;
    const auto copy = std::make_shared<GraphProto>(*attribute.graph);
    change(*copy);
    attribute.graph = copy;
  }
}

ModelProto parse(const Bytes& bytes) {
  ModelProto model;
  bool has_graph = false;
  std::size_t entries = 0;
  for (FieldReader field(bytes, entries); field.next();) {
    switch (field.number) {
      case 1: model.ir_version = field.integer(); break;
      case 2: model.producer = field.string(); break;
      case 3: model.producer_version = field.string(); break;
      case 7:
        if (std::exchange(has_graph, true)) fail_on_input("the model has two graphs");
        model.graph = read_graph(field.message(), 0);
        break;
      case 8: model.opsets.push_back(read_opset(field.message())); break;
      case 14: read_property(field.message(), model.metadata); break;
      case 25: model.functions.push_back(read_function(field.message())); break;
      default: break;
    }
  }
  if (!has_graph) fail_on_input("not an ONNX model: it has no graph");
  return model;
}

void serialize(const ModelProto& model, ByteSink& sink) {
  FieldWriter out;
  out.integer(1, model.ir_version);
  out.string_unless_empty(2, model.producer);
  out.string_unless_empty(3, model.producer_version);
  out.message(7, encoded(model.graph));
  for (const Opset& opset : model.opsets) out.message(8, encoded(opset));
  out.properties(14, model.metadata);
  for (const FunctionProto& function : model.functions) out.message(25, encoded(function));
  if (out.size() > 0x7FFFFFFFU) fail("an ONNX file holds at most 2 GB, and this model takes ", byte_count(out.size()));
  out.write(sink);
}

std::string serialize(const ModelProto& model) {
  StringSink sink;
  serialize(model, sink);
  return std::move(sink.bytes);
}

}  // namespace torshq::detail::onnx
