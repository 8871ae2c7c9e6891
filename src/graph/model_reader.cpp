// Reading a graph, and checking all that running it would take on trust.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/model_file.hpp"
#include "graph/node_call.hpp"
#include "graph/op_table.hpp"
#include "io/tensor_file.hpp"
#include "ops/shape/creation.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

double real_from(const Json& json) {
  if (!json.is_string()) return json.as_double("a real number");
  const std::string& word = json.as_string();
  if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (word == "inf" || word == "-inf") return word == "inf" ? HUGE_VAL : -HUGE_VAL;
  if (word != "-0") fail_on_input(excerpt(word), " is not a number");
  return -0.0;
}

Attributes attributes_from(const Json& members) {
  using Kind = Attribute::Kind;
  Attributes attributes;
  for (const std::string& name : members.keys("attributes")) {
    const Json& member = members.values()[attributes.size()];
    const Json& value = member.is_object() ? member.at("real") : member;
    const Span<Json> elements = value.is_array() ? Span<Json>(value.as_array()) : Span<Json>(&value, 1);
    Attribute& attribute = attributes.emplace_back(Attribute{name, value.is_array() ? Kind::integers : Kind::integer});
    for (const Json& element : elements) {
      if (member.is_object()) {
        attribute.kind = value.is_array() ? Kind::reals : Kind::real;
        attribute.reals.push_back(real_from(element));
      } else if (elements[0].is_string()) {
        attribute.kind = value.is_array() ? Kind::strings : Kind::string;
        attribute.strings.push_back(element.as_string(name));
      } else {
        attribute.integers.push_back(element.as_int64(name));
      }
    }
  }
  return attributes;
}

class GraphLoader {
 public:
  GraphLoader(const TensorFile& file, FunctionRef<void()> consumed) : file_(file), consumed_(consumed) {}

  Graph load(const std::string& written) {
    const Json all = Json::parse(written, ErrorSubject::prefix() + "the graph");
    format_version_of(all);
    const std::uint64_t values = all.at("values").as_uint64("values");
    if (values < 1 || values > written.size()) fail_on_input("its graph cannot have ", values, " values");
    graph_.constants.resize(static_cast<std::size_t>(values));
    is_defined_.resize(graph_.constants.size());
    is_defined_[kNoSlot] = true;
    graph_.opset = all.at("opset").as_int("opset");
    const Json& metadata = all.at("metadata");
    for (const std::string& key : metadata.keys("metadata")) {
      graph_.metadata.emplace_back(key, metadata.values()[graph_.metadata.size()].as_string(key));
    }
    for (const Json& entry : list_member(all, "constants")) read_constant(entry);
    read_layers(list_member(all, "layers"));
    for (const Json& entry : list_member(all, "inputs")) {
      graph_.inputs.push_back(port_from(entry));
      graph_.input_slots.push_back(defined(entry.at("value"), true));
    }
    for (const Json& entry : list_member(all, "defaults"))
      graph_.defaults.push_back({port_from(entry), used(entry.at("value")), entry.find("transposed") != nullptr});
    graph_.nodes = nodes_from(list_member(all, "nodes"));
    for (const Json& entry : list_member(all, "outputs")) {
      graph_.outputs.push_back(port_from(entry));
      graph_.output_slots.push_back(used(entry.at("value")));
    }
    if (graph_.outputs.empty() || std::count(graph_.output_slots.begin(), graph_.output_slots.end(), kNoSlot) != 0) {
      fail_on_input("its graph lacks an output");
    }
    for (const DefaultInput& input : graph_.defaults) {
      if (!graph_.constants[input.slot].present()) fail_on_input(excerpt(input.port.name), " has no default");
    }
    graph_.finish();
    return std::move(graph_);
  }

 private:
  Slot slot_from(const Json& number) const {
    const std::uint64_t slot = number.as_uint64("a value's number");
    if (slot >= is_defined_.size()) fail_on_input("there is no value ", slot);
    return static_cast<Slot>(slot);
  }

  Slot used(const Json& number) const {
    const Slot slot = slot_from(number);
    if (!is_defined_[slot]) fail_on_input("value ", slot, " is read before anything gives it");
    return slot;
  }

  // The branches of an If give the same values, and so may a node, unless the value must be new.
  Slot defined(const Json& number, bool is_new) {
    const Slot slot = slot_from(number);
    if ((is_new && is_defined_[slot]) || graph_.constants[slot].present())
      fail_on_input("value ", slot, " is given twice");
    is_defined_[slot] = true;
    return slot;
  }

  static ModelPort port_from(const Json& entry) {
    ModelPort port{entry.at("name").as_string("name"), dtype_member(entry), entry.find("shape") != nullptr, {}, {}};
    for (const Json& extent : list_member(entry, "shape")) port.shape.push_back(extent.as_int64("an extent"));
    for (const Json& name : list_member(entry, "axes")) port.axis_names.push_back(name.as_string("an axis"));
    if (port.axis_names.size() != port.shape.size()) fail_on_input(excerpt(port.name), " needs a name for each axis");
    return port;
  }

  // A copy, in the order in memory that it had.
  Tensor stored_tensor(const Json& entry, const Shape& shape, DType dtype) const {
    const std::string& name = entry.at("tensor").as_string("tensor");
    if (file_.tensors.count(name) == 0) fail_on_input("a tensor is missing: ", excerpt(name));
    const Value& stored = value_of(file_.tensors.at(name));
    const Layout layout{
        shape, entry.find("strides") != nullptr ? shape_member(entry, "strides") : Layout::dense(shape).strides};
    bool fits = stored.dtype == dtype && stored.rank() == shape.rank() && layout.strides.rank() == shape.rank();
    for (int axis = 0; fits && axis < shape.rank(); ++axis) {
      fits = stored.shape()[axis] == shape[axis] || (stored.shape()[axis] == 1 && layout.strides[axis] == 0);
    }
    if (!fits)
      fail_on_input(excerpt(name), " is ", stored.dtype, ' ', stored.shape(), ", but ", dtype, ' ', shape,
                    " is expected");
    Value copy = value_of(from_memory(stored.buffer->data, stored.shape(), dtype));
    if (entry.find("strides") != nullptr) copy = copied(copy, dtype, layout.memory_order());
    if (copy.shape() != shape) copy.layout = copy.layout.broadcast_to(shape);
    const Tensor computed = lasting(TensorAccess::make(std::move(copy)));
    consumed_();
    return snapshot(computed);
  }

  void read_constant(const Json& entry) {
    const Slot slot = defined(entry.at("value"), true);
    const Shape shape = shape_member(entry, "shape");
    const DType dtype = dtype_member(entry);
    check_extents((ErrorSubject::prefix() + "a constant").c_str(), shape);
    GraphValue constant;
    if (entry.find("numbers") != nullptr) {
      Numbers numbers{dtype, shape, {}};
      for (const Json& element : list_member(entry, "numbers")) {
        numbers.values.push_back(
            held_as(dtype, is_floating(dtype) ? Scalar(real_from(element)) : Scalar(element.as_int64("a number"))));
      }
      if (static_cast<std::int64_t>(numbers.values.size()) != shape.numel())
        fail_on_input(numbers.values.size(), " numbers do not have shape ", shape);
      constant = known_value(std::move(numbers));
      constant.tensor = snapshot(lasting(tensor_on(Device::cpu(), constant)));
    } else if (entry.find("tensor") != nullptr) {
      constant.tensor = stored_tensor(entry, shape, dtype);
    } else {
      constant.tensor = TensorAccess::make(placeholder(shape, dtype, device_state(Device::cpu())));
    }
    constant.four_bits = entry.find("four_bits") != nullptr;
    const bool is_parameter = entry.find("parameter") != nullptr;
    const Span<Json> names = list_member(entry, is_parameter ? "parameter" : "buffer");
    if (!names.empty()) constant = {make_state(constant.tensor, is_parameter ? Role::parameter : Role::buffer)};
    for (const Json& name : names) graph_.state.emplace_back(name.as_string("a tensor's name"), constant.tensor);
    graph_.constants[slot] = std::move(constant);
  }

  // The largest first, while little else is in memory: for a moment its codes are there twice.
  void read_layers(Span<Json> entries) {
    std::vector<FormOutline> outlines(entries.size());
    std::multimap<std::int64_t, std::size_t> by_size;
    for (const Json& entry : entries) {
      const ErrorSubject subject("layer " + excerpt(entry.at("name").as_string("name")));
      Fields given(attributes_from(entry.at("form")));
      outlines[by_size.size()].fields(given);
      if (!given.attributes().empty())
        fail_on_input("the attribute ", excerpt(given.attributes()[0].name), " is not known");
      const Shape& shape = outlines[by_size.size()].geometry.weight_shape;
      const Tensor& weight = graph_.constants[used(entry.at("weight"))].tensor;
      if (!weight.defined()) fail_on_input("its weight is no constant");
      layers_.push_back({entry.at("name").as_string(),
                         weight,
                         {shape, shape_member(entry, "strides"), entry.at("offset").as_int64("offset")},
                         nullptr});
      by_size.emplace(-shape.numel(), by_size.size());
    }
    FormReader forms(file_.tensors, Device::cpu(), consumed_);
    for (const auto& [size, number] : by_size) {
      const ErrorSubject subject("layer " + excerpt(layers_[number].name));
      const Json& entry = entries[number];
      layers_[number].form = forms.read(outlines[number], entry.at("tensors").as_string("tensors"),
                                        outlines[number].bits != 0 ? entry.at("codes").as_string("codes") : "");
    }
  }

  SizeLink link_from(const Json& entry, const Node& node) const {
    const std::vector<Json>& parts = entry.as_array("a size");
    if (parts.size() != 3) fail_on_input("a size has 3 parts, not ", parts.size());
    const Attribute* attribute = node.find(parts[0].as_string("an attribute"));
    const std::uint64_t element = parts[1].as_uint64("an element");
    if (attribute == nullptr || node.op == nullptr || element >= attribute->integers.size() + attribute->reals.size()) {
      fail_on_input("it has no number ", element, " in ", excerpt(parts[0].as_string()));
    }
    return {attribute->name, static_cast<std::size_t>(element), used(parts[2])};
  }

  Node node_from(const Json& entry) {
    const std::string& op = entry.at("op").as_string("op");
    const ErrorSubject subject(excerpt(op) + " node");
    Node node{nullptr, find_standard_op(op)};
    for (const Json& number : list_member(entry, "inputs")) node.inputs.push_back(used(number));
    if (const Json* attributes = entry.find("attributes")) node.attributes = attributes_from(*attributes);
    if (node.standard == nullptr) {
      restore_op(node, op);
    } else if (const std::vector<std::string> refusals = attribute_refusals(node); !refusals.empty()) {
      fail_on_input(refusals[0], " is not supported");
    }
    for (const Json& link : list_member(entry, "sizes")) node.sizes.push_back(link_from(link, node));
    for (const Json& number : list_member(entry, "layers")) {
      if (number.as_uint64("a layer's number") >= layers_.size())
        fail_on_input("there is no layer ", number.as_uint64());
      node.layers.push_back(layers_[static_cast<std::size_t>(number.as_uint64())]);
    }
    for (const Json& branch : list_member(entry, "branches"))
      node.branches.push_back(nodes_from(branch.as_array("a branch")));
    for (const Json& number : list_member(entry, "outputs")) node.outputs.push_back(defined(number, false));
    if (node.outputs.empty() != (node.is(":guard") || node.is(":results")))
      fail_on_input("it cannot have ", node.outputs.size(), " outputs");
    if (const Json* name = entry.find("name")) node.name = name->as_string("name");
    if (const Json* path = entry.find("module")) node.path = path->as_string("module");
    return node;
  }

  std::vector<Node> nodes_from(Span<Json> entries) {
    std::vector<Node> nodes;
    for (const Json& entry : entries) nodes.push_back(node_from(entry));
    return nodes;
  }

  const TensorFile& file_;
  FunctionRef<void()> consumed_;
  Graph graph_;
  std::vector<bool> is_defined_;
  std::vector<LayerUse> layers_;
};

}  // namespace

Shape shape_member(const Json& entry, const char* key) {
  const std::vector<Json>& extents = entry.at(key).as_array(key);
  if (extents.size() > Shape::kMaxRank) fail_on_input(key, " has too many axes");
  Shape shape;
  for (const Json& extent : extents) shape.push_back(extent.as_int64(key));
  return shape;
}

DType dtype_member(const Json& entry) {
  DType dtype = DType::f32;
  Fields({Attribute::of_string("dtype", entry.at("dtype").as_string("dtype"))})("dtype", dtype);
  return dtype;
}

Span<Json> list_member(const Json& entry, const char* key) {
  const Json* member = entry.find(key);
  return member != nullptr ? Span<Json>(member->as_array(key)) : Span<Json>();
}

int format_version_of(const Json& description) {
  const int version = description.at("format_version").as_int("format_version");
  if (version > kModelFormatVersion) {
    fail_on_input("it has format version ", version, ", from a newer torshq; this one reads up to version ",
                  kModelFormatVersion);
  }
  if (version < 1) fail_on_input("its format version ", version, " does not exist");
  return version;
}

TensorFile open_model_file(const Bytes& bytes) {
  if (!is_safetensors(bytes) && bytes.size > 8 && bytes.data[0] == 8 && bytes.data[1] < 32 && bytes.data[2] != 0) {
    fail_on_input("it is damaged, or it is an ONNX model, which goes through load_onnx()");
  }
  TensorFile file = tensor_file_on(read_safetensors(bytes));
  const auto manifest = file.metadata.find(kManifestKey);
  if (file.metadata.count(kChecksumKey) != 0 || file.metadata.count(kGraphKey) != 0 ||
      (manifest != file.metadata.end() &&
       format_version_of(Json::parse(manifest->second, ErrorSubject::prefix() + "the manifest")) > 1)) {
    require_intact(bytes);
  }
  return file;
}

Graph read_graph(const TensorFile& file, FunctionRef<void()> consumed) {
  if (const auto why = file.metadata.find(kWhyNoGraphKey); why != file.metadata.end()) {
    fail_on_input("it loads only with QuantizedModel::load(), as it was saved without a graph: ", why->second);
  }
  if (file.metadata.count(kGraphKey) == 0) {
    fail_on_input(file.metadata.count(kManifestKey) != 0
                      ? "it holds a quantized model's weights, but not its graph; load it with QuantizedModel::load(), "
                        "and save it with save_model()"
                      : "it holds tensors, but not a model; float weights go through load_tensors() and load_state()");
  }
  const AsideScope aside;
  return GraphLoader(file, consumed).load(file.metadata.at(kGraphKey));
}

}  // namespace torshq::detail
