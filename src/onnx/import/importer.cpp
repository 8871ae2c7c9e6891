#include "onnx/import/importer.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "io/file.hpp"
#include "io/inflate.hpp"
#include "io/safetensors.hpp"
#include "io/zip.hpp"
#include "onnx/import/rewrite/rewrite.hpp"
#include "runtime/graph_access.hpp"

namespace torshq {
namespace detail::onnx {
namespace {

class ExternalData {
 public:
  explicit ExternalData(const std::string& model_path) : model_path_(model_path) {}

  void read_into(GraphProto& graph) {
    for (TensorProto& tensor : graph.initializers) read_into(tensor);
    for (NodeProto& node : graph.nodes) {
      for (AttributeProto& attribute : node.attributes) {
        read_into_copy(attribute.tensor);
        read_into_copy(attribute.graph);
      }
    }
  }
  void release_pages() const {
    for (const auto& file : files_) release_mapped_pages(file.second);
  }

 private:
  template <class Message>
  void read_into_copy(std::shared_ptr<const Message>& shared) {
    if (shared == nullptr) return;
    const auto copy = std::make_shared<Message>(*shared);
    read_into(*copy);
    shared = copy;
  }

  static std::uint64_t byte_number(const Properties& entries, const char* key, std::uint64_t otherwise) {
    const std::string* digits = find_property(entries, key);
    if (digits == nullptr) return otherwise;
    if (digits->empty() || digits->size() > 18 || digits->find_first_not_of("0123456789") != std::string::npos) {
      fail_on_input("its ", key, " is ", excerpt(*digits), ", not a number of bytes");
    }
    std::uint64_t number = 0;
    for (const char digit : *digits) number = number * 10 + static_cast<std::uint64_t>(digit - '0');
    return number;
  }

  void read_into(TensorProto& tensor) {
    if (tensor.external.empty()) return;
    const ErrorSubject subject("tensor " + excerpt(tensor.name));
    const std::string* location = find_property(tensor.external, "location");
    if (location == nullptr) fail_on_input("its external data has no location");
    if (model_path_.empty()) fail_on_input("its data is in ", excerpt(*location), "; load the model from its path");
    const auto [file, is_new] = files_.emplace(*location, Bytes());
    if (is_new) file->second = map_file(file_beside(model_path_, *location));
    const Bytes& bytes = file->second;
    const std::uint64_t offset = byte_number(tensor.external, "offset", 0);
    // Without a length it takes what its shape needs. A shape that is too large is refused with the tensor.
    auto bits = static_cast<double>(element_bits(tensor.type));
    for (const std::int64_t extent : tensor.dims) bits = std::clamp(bits * static_cast<double>(extent), 0.0, 0x1p62);
    const std::uint64_t needed = (static_cast<std::uint64_t>(bits) + 7) / 8;
    tensor.data =
        bytes.slice(offset, byte_number(tensor.external, "length", needed), "its data in " + excerpt(*location));
    tensor.external.clear();
  }

  const std::string& model_path_;
  std::map<std::string, Bytes> files_;
};

// The entries that run, from `next` up to the end of a branch or of all.
std::vector<Node> nodes_from(std::vector<Translation::Entry>& entries, std::size_t& next) {
  using Marker = Translation::Entry::Marker;
  std::vector<Node> nodes;
  while (next < entries.size()) {
    Translation::Entry& entry = entries[next++];
    if (entry.marker == Marker::else_branch || entry.marker == Marker::end) break;
    if (!entry.runs()) continue;
    Node& node = nodes.emplace_back(std::move(entry.step));
    while (entry.marker == Marker::then_branch && node.branches.size() < 2)
      node.branches.push_back(nodes_from(entries, next));
    if (entry.marker == Marker::body) node.branches.push_back(nodes_from(entries, next));
  }
  return nodes;
}

// Before IR version 4 every initializer had to be listed as an input.
void drop_stored_inputs(GraphProto& graph) {
  std::set<std::string> stored;
  for (const TensorProto& tensor : graph.initializers) stored.insert(tensor.name);
  for (ValueInfo& input : std::exchange(graph.inputs, {})) {
    if (stored.count(input.name) == 0) graph.inputs.push_back(std::move(input));
  }
}

// A weight may be stored as its transpose, and a value that is supplied for it must then follow.
void register_weights_of_defaults(Translation& translation) {
  const auto transposed_weights = [&] {
    std::set<Slot> slots;
    for (const Translation::Entry& entry : translation.entries) {
      if (entry.runs() && entry.is(":linear") && is_transposed(entry.step)) slots.insert(entry.step.inputs[1]);
    }
    return slots;
  };
  const std::set<Slot> before = transposed_weights();
  register_weights(translation);
  const std::set<Slot> after = transposed_weights();
  for (DefaultInput& input : translation.graph.defaults)
    input.transposed = before.count(input.slot) > after.count(input.slot);
}

// Keeps the nodes that run, and computes the constants that they read.
void finish_graph(Translation& translation) {
  Graph& graph = translation.graph;
  std::size_t next = 0;
  graph.nodes = nodes_from(translation.entries, next);
  graph.finish();
  for (GraphValue& constant : graph.constants) {
    const Tensor& held = constant.tensor;
    if (!constant.present() ||
        (held.defined() && (TensorAccess::identity(held)->role != Role::result || is_placeholder(held))))
      continue;
    constant.tensor = snapshot(lasting(tensor_on(Device::cpu(), constant)));
  }
}

// None of these can begin a model.
void refuse_other_formats(const Bytes& bytes) {
  const char* advice = "; export the model with torch.onnx.export";
  if (is_zip(bytes)) fail_on_input("not an ONNX model, but a zip archive, as torch.save writes", advice);
  if (is_safetensors(bytes)) {
    fail_on_input(
        "not an ONNX model, but safetensors: one that torshq saved goes through load_model(), and any other has "
        "weights and no graph",
        advice);
  }
  if (is_gzip(bytes)) fail_on_input("it is gzipped; unpack it");
  refuse_lookalikes(bytes);
}

std::shared_ptr<OnnxModel> load_model_bytes(const Bytes& bytes, const std::string& path) {
  const ErrorSubject subject(path.empty() ? "load_onnx" : path);
  refuse_other_formats(bytes);
  std::shared_ptr<OnnxModel> model = Importer::build(parse(bytes), path);
  release_mapped_pages(bytes);
  return model;
}

}  // namespace

std::shared_ptr<OnnxModel> Importer::build(ModelProto model, const std::string& path) {
  Graph graph;
  graph.title = "OnnxModel";
  graph.metadata = model.metadata;
  if (model.ir_version < 4) drop_stored_inputs(model.graph);
  inline_functions(model);
  graph.opset = require_supported(model);
  ExternalData external(path);
  external.read_into(model.graph);
  if (expand_nodes(model, graph.opset)) graph.opset = require_supported(model);

  // Constants stay pending until it is known which of them are needed, so a dequantized weight is never computed.
  const AsideScope aside;
  const ModeScope deferred(Mode::deferred);
  Translation translation{graph};
  translation.translate(model.graph);
  for (const auto pass : {recognise_patterns, recognise_integer_layers}) {
    translation.prune();
    pass(translation);
  }
  translation.release_defaults();
  register_weights_of_defaults(translation);
  finish_graph(translation);
  external.release_pages();
  std::shared_ptr<OnnxModel> loaded(new OnnxModel);
  GraphAccess::install(*loaded, std::move(graph));
  return loaded;
}

}  // namespace detail::onnx

int OnnxModel::opset() const { return detail::graph_in(*this).opset; }

std::shared_ptr<OnnxModel> load_onnx(const std::string& path) {
  return detail::onnx::load_model_bytes(detail::map_file(path), path);
}

std::shared_ptr<OnnxModel> load_onnx(const void* bytes, std::size_t size) {
  if (bytes == nullptr && size > 0) detail::fail("load_onnx: the bytes are null");
  std::uint8_t* writable = nullptr;
  const detail::Bytes copy = detail::allocate_bytes(size, writable);
  if (size > 0) std::memcpy(writable, bytes, size);
  return detail::onnx::load_model_bytes(copy, "");
}

}  // namespace torshq
