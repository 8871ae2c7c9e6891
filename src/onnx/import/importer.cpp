#include "onnx/import/importer.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "io/file.hpp"
#include "io/inflate.hpp"
#include "io/safetensors.hpp"
#include "io/zip.hpp"
#include "quant/layer_index.hpp"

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
    const std::uint64_t rest = bytes.size - std::min<std::uint64_t>(offset, bytes.size);
    tensor.data =
        bytes.slice(offset, byte_number(tensor.external, "length", rest), "its data in " + excerpt(*location));
    tensor.external.clear();
  }

  const std::string& model_path_;
  std::map<std::string, Bytes> files_;
};

// Keeps the steps that run, and computes the constants that they read.
void finish_program(Translation& translation) {
  Program& program = translation.program;
  std::vector<std::size_t> steps_before;
  for (Translation::Entry& entry : translation.entries) {
    steps_before.push_back(program.steps.size());
    if (entry.runs()) program.steps.push_back(std::move(entry.step));
  }
  steps_before.push_back(program.steps.size());

  std::vector<bool> is_read_later(program.constants.size());
  is_read_later[kNoSlot] = true;
  for (const Slot slot : program.output_slots) is_read_later[slot] = true;
  for (auto step = program.steps.rbegin(); step != program.steps.rend(); ++step) {
    step->target = steps_before[step->target];
    step->node.metadata = {};
    for (const std::vector<Slot>* touched : {&step->inputs, &step->outputs}) {
      for (const Slot slot : *touched) {
        if (!is_read_later[slot] && !translation.is_constant(slot)) step->last_uses.push_back(slot);
        is_read_later[slot] = true;
      }
    }
  }

  for (Slot slot = 0; slot < program.constants.size(); ++slot) {
    if (!is_read_later[slot]) program.constants[slot] = {};
  }
  for (Operand& constant : program.constants) {
    const bool is_state = constant.tensor.defined() && TensorAccess::identity(constant.tensor)->role != Role::result;
    if (constant.present() && !is_state) constant.tensor = snapshot(lasting(tensor_on(Device::cpu(), constant)));
  }
}

void note_names_read(const NodeProto& node, std::set<std::string>& names) {
  names.insert(node.inputs.begin(), node.inputs.end());
  for (const AttributeProto& attribute : node.attributes) {
    if (attribute.graph == nullptr) continue;
    for (const NodeProto& inner : attribute.graph->nodes) note_names_read(inner, names);
    for (const ValueInfo& output : attribute.graph->outputs) names.insert(output.name);
  }
}

// Makes each parameter and buffer an initializer without data, also if nodes computed it, and drops what is then
// unread.
void describe_state(Origin& origin) {
  GraphProto& graph = origin.model.graph;
  std::set<std::string> state, read, stored;
  for (const Origin::State& entry : origin.state) state.insert(entry.initializer);
  for (const ValueInfo& output : graph.outputs) read.insert(output.name);

  std::vector<NodeProto> kept;  // last first
  std::vector<std::size_t> kept_after(graph.nodes.size());
  for (std::size_t position = graph.nodes.size(); position-- > 0;) {
    NodeProto& node = graph.nodes[position];
    bool is_read = false;
    for (std::string& output : node.outputs) {
      if (state.count(output) != 0) output += ":folded";
      is_read = is_read || (!output.empty() && read.count(output) != 0);
    }
    kept_after[position] = kept.size();
    if (!is_read) continue;
    note_names_read(node, read);
    kept.push_back(std::move(node));
  }
  graph.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
  for (Origin::Site& site : origin.sites) {
    for (std::size_t* position : {&site.node, &site.bias_node}) {
      if (*position != Origin::kNone) *position = kept.size() - 1 - kept_after[*position];
    }
  }

  std::vector<TensorProto> initializers;
  for (TensorProto& tensor : graph.initializers) {
    stored.insert(tensor.name);
    if (read.count(tensor.name) != 0 && state.count(tensor.name) == 0) initializers.push_back(std::move(tensor));
  }
  for (const Origin::State& entry : origin.state) {
    const Shape shape = entry.tensor.shape();
    TensorProto& tensor = initializers.emplace_back(
        TensorProto{entry.initializer, element_of_dtype(entry.tensor.dtype()), {shape.begin(), shape.end()}});
    if (entry.transposed) std::swap(tensor.dims[0], tensor.dims[1]);
  }
  graph.initializers = std::move(initializers);
  const auto is_stored = [&](const ValueInfo& input) { return stored.count(input.name) != 0; };
  graph.inputs.erase(std::remove_if(graph.inputs.begin(), graph.inputs.end(), is_stored), graph.inputs.end());
}

// None of these can begin a model.
void refuse_other_formats(const Bytes& bytes) {
  const char* advice = "; export the model with torch.onnx.export";
  if (is_zip(bytes)) fail_on_input("not an ONNX model, but a zip archive, as torch.save writes", advice);
  if (is_safetensors(bytes))
    fail_on_input("not an ONNX model, but safetensors, which has weights and no graph", advice);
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
  std::shared_ptr<OnnxModel> loaded(new OnnxModel);
  Program& program = *loaded->program_;
  program.opset = require_supported(model);
  ExternalData external(path);
  external.read_into(model.graph);

  // Constants stay pending until it is known which of them are needed, so a dequantized weight is never computed.
  const AsideScope aside;
  const ModeScope deferred(Mode::deferred);
  Translation translation{program};
  translation.translate(model.graph);
  for (const auto pass : {recognise_patterns, recognise_integer_layers}) {
    translation.prune();
    pass(translation);
  }
  translation.prune();
  register_weights(translation, *loaded);
  finish_program(translation);

  program.origin.model = std::move(model);
  describe_state(program.origin);
  external.release_pages();
  loaded->eval();
  return loaded;
}

}  // namespace detail::onnx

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
