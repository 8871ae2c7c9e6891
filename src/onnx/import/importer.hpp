// The way from a parsed model to an OnnxModel, pass by pass.
#pragma once
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "onnx/import/program.hpp"

namespace torshq::detail::onnx {

// Throws one error that lists everything in the model that cannot be run. Gives its opset.
int require_supported(const ModelProto& model);

// A program while it is being made.
struct Translation {
  static constexpr std::size_t kNone = Origin::kNone;

  struct Entry {
    Step step;
    std::size_t position = kNone, bias_position = kNone;  // of its nodes in the main graph
    bool folded = false;                                  // its outputs are constants
    bool dead = false;                                    // nothing reads its outputs

    bool is(const char* op) const { return step.op != nullptr && std::string_view(step.op->name) == op; }
    bool runs() const { return !folded && !dead; }
  };
  struct Named {
    std::string name;  // empty inside a branch
    std::size_t producer = kNone;
    std::size_t uses = 0;  // by entries that run, and as an output
  };

  // Numbers the values of the graph, and folds what is constant. Large constants are left pending.
  void translate(const GraphProto& graph);
  // Marks what is dead, and counts the uses.
  void prune();

  // Null unless it is this op that gives the slot.
  const Entry* producer(Slot slot, const char* op) const;
  // The same, if the entry runs and has no other reader.
  const Entry* sole_producer(Slot slot, const char* op) const;
  bool is_constant(Slot slot) const { return program.constants[slot].present(); }
  bool is_float_constant(Slot slot) const { return is_constant(slot) && is_floating(program.constants[slot].dtype()); }
  Shape constant_shape(Slot slot) const { return program.constants[slot].shape(); }
  Tensor constant(Slot slot) const { return tensor_on(Device::cpu(), program.constants[slot]); }

  Program& program;
  std::vector<Entry> entries = {};
  std::vector<Named> values = {};  // for each slot
};

// Replaces what exporters spell out: linear layers, GELU, SiLU, layer and group norm, log-softmax, attention.
void recognise_patterns(Translation& translation);
// Gives integer weights to the layers whose weights are dequantized constants.
void recognise_integer_layers(Translation& translation);

// What may change an OnnxModel as it is loaded.
class Importer {
 public:
  // `path` is empty for a model that came from memory.
  static std::shared_ptr<OnnxModel> build(ModelProto model, const std::string& path);

  static void adopt(OnnxModel& model, const std::string& name, std::shared_ptr<Module> child) {
    model.adopt(name, std::move(child));
  }
  static Tensor add_state(OnnxModel& model, const std::string& name, const Tensor& initial, bool is_buffer) {
    return is_buffer ? model.add_buffer(name, initial) : model.add_parameter(name, initial);
  }
};

// Makes parameters and buffers of the weights, under PyTorch's names, and notes them in the program's origin.
void register_weights(Translation& translation, OnnxModel& model);

}  // namespace torshq::detail::onnx
