// Writing a graph: tensors for its constants and layers, and JSON for the rest.
#include <cmath>
#include <set>

#include "graph/model_file.hpp"
#include "graph/node_call.hpp"
#include "graph/op_table.hpp"

namespace torshq::detail {
namespace {

// JSON has no number for these four.
Json json_of_real(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value == 0 && std::signbit(value) ? Json("-0") : Json(value);
}

// Reals are wrapped, so that 1.0 does not come back as an integer.
Json json_of_attribute(const Attribute& attribute) {
  using Kind = Attribute::Kind;
  Json values = attribute.strings.empty() ? Json::array_of(attribute.integers) : Json::array_of(attribute.strings);
  for (const double value : attribute.reals) values.push(json_of_real(value));
  if (attribute.kind < Kind::reals) values = Json(values.as_array()[0]);
  return attribute.reals.empty() ? values : Json::object().add("real", std::move(values));
}

Json json_of_attributes(const Attributes& attributes) {
  Json members = Json::object();
  for (const Attribute& attribute : attributes) members.set(attribute.name, json_of_attribute(attribute));
  return members;
}

class GraphSaver {
 public:
  GraphSaver(const Graph& graph, FormWriter& forms, TensorFile& file) : graph_(graph), forms_(forms), file_(file) {
    numbers_[kNoSlot] = 0;
    for (const auto& [name, tensor] : graph.state) names_[TensorAccess::identity(tensor)].push_back(name);
    for (Slot slot = 0; slot < graph.constants.size(); ++slot)
      slot_of_[TensorAccess::identity(graph.constants[slot].tensor)] = slot;
  }

  Json description() {
    Json all = Json::object();
    all.add("format_version", kModelFormatVersion).add("opset", graph_.opset);
    all.add("inputs", ports(graph_.inputs, graph_.input_slots)).add("nodes", nodes(graph_.nodes));
    all.add("outputs", ports(graph_.outputs, graph_.output_slots));
    Json defaults = Json::array();
    for (const DefaultInput& input : graph_.defaults) {
      Json entry = ports({input.port}, {input.slot}).as_array()[0];
      if (input.transposed) entry.add("transposed", true);
      defaults.push(std::move(entry));
    }
    if (!graph_.defaults.empty()) all.add("defaults", std::move(defaults));
    Json metadata = Json::object();
    for (const auto& [key, value] : graph_.metadata) metadata.set(key, value);
    all.add("metadata", std::move(metadata)).add("constants", std::move(constants_)).add("layers", std::move(layers_));
    return all.add("values", numbers_.size());
  }

 private:
  // Values are numbered afresh, with no gaps. A constant is written when it is first read.
  std::size_t number_of(Slot slot) {
    const auto [entry, is_new] = numbers_.emplace(slot, numbers_.size());
    if (is_new && graph_.constants[slot].present()) constants_.push(constant(graph_.constants[slot], entry->second));
    return entry->second;
  }

  Json numbers_of(const std::vector<Slot>& slots) {
    Json list = Json::array();
    for (const Slot slot : slots) list.push(number_of(slot));
    return list;
  }

  Json ports(const std::vector<ModelPort>& given, const std::vector<Slot>& slots) {
    Json list = Json::array();
    for (std::size_t index = 0; index < given.size(); ++index) {
      const ModelPort& port = given[index];
      Json entry = Json::object();
      entry.add("name", port.name).add("dtype", dtype_name(port.dtype)).add("value", number_of(slots[index]));
      if (port.has_shape) entry.add("shape", Json::array_of(port.shape)).add("axes", Json::array_of(port.axis_names));
      list.push(std::move(entry));
    }
    return list;
  }

  Json constant(const GraphValue& value, std::size_t number) {
    Json entry = Json::object();
    entry.add("value", number).add("dtype", dtype_name(value.dtype())).add("shape", Json::array_of(value.shape()));
    if (value.four_bits) entry.add("four_bits", true);
    const auto named = names_.find(TensorAccess::identity(value.tensor));
    const bool has_tensor = value.tensor.defined();
    if (has_tensor && is_placeholder(value.tensor)) return entry;
    const bool is_dense = !has_tensor || value_of(value.tensor).layout.is_dense();
    if (value.known != nullptr || (named == names_.end() && is_dense && value.shape().numel() <= Numbers::kMost)) {
      Json numbers = Json::array();
      for (const Scalar element : value.known != nullptr ? value.known->values : read_numbers(value.tensor)) {
        numbers.push(is_floating(value.dtype()) ? json_of_real(element.real()) : Json(element.integer()));
      }
      return entry.add("numbers", std::move(numbers));
    }
    // The order in memory chooses among kernels, and so can change the last bit.
    Value stored = value_of(value.tensor);
    if (!is_dense) entry.add("strides", Json::array_of(stored.layout.strides));
    if (named != names_.end())
      entry.add(value.tensor.is_parameter() ? "parameter" : "buffer", Json::array_of(named->second));
    for (int axis = 0; named == names_.end() && axis < stored.rank(); ++axis) {
      if (stored.layout.strides[axis] == 0) stored.layout.shape[axis] = std::min<std::int64_t>(stored.shape()[axis], 1);
    }
    const std::string name = named != names_.end() ? named->second[0] : text(kGraphTensors, number);
    file_.tensors.emplace(name, TensorAccess::make(std::move(stored)));
    return entry.add("tensor", name);
  }

  std::size_t layer(const LayerUse& use) {
    const Slot weight = slot_of_.at(TensorAccess::identity(use.weight));
    const auto [known, is_new] = layer_numbers_.emplace(std::pair(use.form.get(), weight), layer_numbers_.size());
    if (!is_new) return known->second;
    Fields outline;
    FormOutline::of(*use.form).fields(outline);
    Json entry = Json::object();
    entry.add("name", use.name).add("weight", number_of(weight)).add("form", json_of_attributes(outline.attributes()));
    entry.add("strides", Json::array_of(use.view.strides)).add("offset", use.view.offset);
    entry.add("tensors", forms_.write(text(kGraphTensors, "layer", known->second, '/'), *use.form));
    if (use.form->weights != nullptr) entry.add("codes", forms_.prefix_of_codes(*use.form));
    layers_.push(std::move(entry));
    return known->second;
  }

  Json nodes(const std::vector<Node>& given) {
    Json list = Json::array();
    for (const Node& node : given) {
      Json entry = Json::object(), sizes = Json::array(), layers = Json::array(), branches = Json::array();
      entry.add("op", node.standard != nullptr ? node.standard->name : stored_name_of(*node.op));
      entry.add("inputs", numbers_of(node.inputs)).add("outputs", numbers_of(node.outputs));
      for (const SizeLink& link : node.sizes)
        sizes.push(Json::array().push(link.attribute).push(link.element).push(number_of(link.value)));
      for (const LayerUse& use : node.layers) layers.push(layer(use));
      for (const std::vector<Node>& branch : node.branches) branches.push(nodes(branch));
      if (!node.attributes.empty()) entry.add("attributes", json_of_attributes(node.attributes));
      if (!node.sizes.empty()) entry.add("sizes", std::move(sizes));
      if (!node.layers.empty()) entry.add("layers", std::move(layers));
      if (!node.branches.empty()) entry.add("branches", std::move(branches));
      if (!node.name.empty()) entry.add("name", node.name);
      if (node.path) entry.add("module", *node.path);
      list.push(std::move(entry));
    }
    return list;
  }

  const Graph& graph_;
  FormWriter& forms_;
  TensorFile& file_;
  std::map<Slot, std::size_t> numbers_;
  std::map<const Handle*, std::vector<std::string>> names_;
  std::map<const Handle*, Slot> slot_of_;
  std::map<std::pair<const IntegerForm*, Slot>, std::size_t> layer_numbers_;
  Json constants_ = Json::array(), layers_ = Json::array();
};

}  // namespace

void write_graph(const Graph& graph, FormWriter& forms, TensorFile& file) {
  std::set<std::string> refused;
  graph.visit_nodes([&](const Node& node) {
    if (node.op != nullptr && stored_name_of(*node.op) == nullptr) refused.insert(node.described());
  });
  std::string list;
  for (const std::string& node : refused) list += "\n  " + node;
  if (!list.empty())
    fail_on_input("a file cannot hold random ops, losses or custom ops, and the model has these:", list);
  const AsideScope aside;
  file.metadata[kGraphKey] = GraphSaver(graph, forms, file).description().dump();
}

}  // namespace torshq::detail
