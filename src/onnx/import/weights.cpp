// Which constants are weights, and what PyTorch called them.
#include <algorithm>
#include <map>
#include <set>

#include "onnx/import/importer.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "runtime/module.hpp"
#include "tensor/handle.hpp"

namespace torshq::detail::onnx {
namespace {

// What each input of an op is called when it is a weight.
struct WeightRoles {
  const char* op;
  const char* names[5];
};
constexpr WeightRoles kWeightRoles[] = {
    {":linear", {nullptr, "weight", "bias"}},
    {"Gemm", {nullptr, "weight", "bias"}},
    {"MatMul", {"weight", "weight"}},
    {"Conv", {nullptr, "weight", "bias"}},
    {"Gather", {"weight"}},
    {"RNN", {nullptr, "weight_ih", "weight_hh", "bias"}},
    {"GRU", {nullptr, "weight_ih", "weight_hh", "bias"}},
    {"LSTM", {nullptr, "weight_ih", "weight_hh", "bias"}},
    {"ConvTranspose", {nullptr, "weight", "bias"}},
    {"BatchNormalization", {nullptr, "weight", "bias", "running_mean", "running_var"}},
    {"LayerNormalization", {nullptr, "weight", "bias"}},
    {"GroupNormalization", {nullptr, "weight", "bias"}},
    {":grouped", {nullptr, "weight", "bias"}},
    {"RMSNormalization", {nullptr, "weight"}},
    {"InstanceNormalization", {nullptr, "weight", "bias"}},
    {"PRelu", {nullptr, "weight"}},
};

bool name_begins(std::string_view name, std::string_view start) { return name.substr(0, start.size()) == start; }
bool name_ends(std::string_view name, std::string_view end) {
  return name.size() >= end.size() && name.substr(name.size() - end.size()) == end;
}

// Made up by an exporter.
bool is_anonymous_name(const std::string& name) {
  return name.find_first_not_of("0123456789") == std::string::npos || name_begins(name, "onnx::") ||
         name_begins(name, "/") || name_begins(name, "val_") || name_ends(name, "weight_bias") || name.back() == '.' ||
         name[0] == '.';
}
bool is_module_path_name(const std::string& name) {
  return !is_anonymous_name(name) && name.find('.') != std::string::npos;
}
std::string path_part(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string::npos ? 0 : dot);
}
std::string own_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// A file does not say which of its other tensors were parameters, and which buffers such as masks and tables.
bool is_named_as_weight(const std::string& name) {
  const std::string own = own_part(name);
  for (const char* word : {"weight", "bias", "gamma", "beta", "token", "embed", "layer_scale"}) {
    if (own.find(word) != std::string::npos) return !is_anonymous_name(name);
  }
  return false;
}

class WeightRegistry {
 public:
  using Entry = Translation::Entry;

  explicit WeightRegistry(Translation& translation) : in_(translation), sources_(translation.values.size()) {
    for (Slot slot = 0; slot < sources_.size(); ++slot) sources_[slot] = source_name(slot);
  }

  void run() {
    unfold_uses_of_weights();
    merge_copies_in_branches();
    in_.prune();
    for (const Entry& entry : in_.entries) {
      if (entry.runs() && entry.is(":linear") && is_transposed(entry.step)) ++transposed_uses_[entry.step.inputs[1]];
    }
    for (Entry& entry : in_.entries) {
      if (entry.runs()) register_layer(entry);
    }
    for (const Slot slot : loose_weights_) {
      if (owners_.count(slot) == 0) register_state(slot, sources_[slot], false, nullptr);
    }
    // States and optimizers that format version 1 saved know only the weights so far, by their names and their order.
    earlier_modules_ = modules_;
    for (Entry& entry : in_.entries) {
      if (entry.runs()) register_layer(entry);
    }
    register_layers_of_views();
  }

 private:
  // Of the initializer from which a constant was folded. The TorchScript exporter keeps one of several equal
  // parameters, and gives the others as an Identity under their own names.
  std::string source_name(Slot slot) const {
    const Translation::Named& value = in_.values[slot];
    if (value.producer == Translation::kNone) return value.name;
    const Entry& entry = in_.entries[value.producer];
    if (entry.is("Identity") && is_module_path_name(value.name)) return value.name;
    return entry.folded ? sources_[entry.step.input(0)] : "";
  }

  bool can_be_state(Slot slot) const {
    const Translation::Named& value = in_.values[slot];
    return in_.is_float_constant(slot) && !value.name.empty() && (!value.in_branch || earlier_modules_);
  }

  // Null unless the entry has weights. A Gather has one only if it is an embedding.
  const WeightRoles* roles_of(const Entry& entry) const {
    static constexpr WeightRoles kEinsum = {"Einsum", {"weight", "weight"}};
    const Slot first = entry.step.input(0);
    if (!entry.step.layers.empty()) return nullptr;
    if (entry.is("Einsum")) {
      const auto is_new = [&](Slot slot) {
        return can_be_state(slot) && in_.constant_shape(slot).rank() > 1 &&
               (owners_.count(slot) == 0 || owners_.at(slot).op == entry.step.standard);
      };
      return earlier_modules_ && entry.step.inputs.size() == 2 && (is_new(first) || is_new(entry.step.inputs[1]))
                 ? &kEinsum
                 : nullptr;
    }
    if (entry.is("Gather") &&
        !(can_be_state(first) && in_.constant_shape(first).rank() == 2 && entry.step.integer_or("axis", 0) == 0)) {
      return nullptr;
    }
    for (const WeightRoles& roles : kWeightRoles) {
      if (entry.is(roles.op)) return &roles;
    }
    return nullptr;
  }
  static const char* role_at(const WeightRoles* roles, std::size_t position) {
    return roles != nullptr && position < std::size(roles->names) ? roles->names[position] : nullptr;
  }

  // What was folded from a weight, such as a slice of a position table, is computed at each run after all. Then the
  // weight keeps its name and shape, and trains.
  void unfold_uses_of_weights() {
    const auto quantizes = [](const Entry& entry) {
      return entry.is("QuantizeLinear") || entry.is("DequantizeLinear");
    };
    const auto is_own_weight = [&](Slot slot) {
      return can_be_state(slot) && sources_[slot] == in_.values[slot].name && is_named_as_weight(sources_[slot]);
    };
    std::vector<bool> from_weight(sources_.size()), wanted(sources_.size());
    for (Slot slot = 0; slot < sources_.size(); ++slot) {
      from_weight[slot] = is_own_weight(slot);
      if (!in_.is_float_constant(slot) || in_.values[slot].producer == Translation::kNone) continue;
      const Entry& entry = in_.entries[in_.values[slot].producer];
      for (const Slot input : entry.step.inputs)
        from_weight[slot] = from_weight[slot] || (from_weight[input] && !quantizes(entry));
    }
    for (auto entry = in_.entries.rbegin(); entry != in_.entries.rend(); ++entry) {
      const Node& step = entry->step;
      const bool unfolds = entry->folded && std::any_of(step.outputs.begin(), step.outputs.end(), [&](Slot slot) {
                             return (wanted[slot] || entry->in_branch) && from_weight[slot] && !is_own_weight(slot);
                           });
      if (unfolds) {
        entry->folded = entry->dead = false;
        for (const Slot slot : step.outputs) in_.graph.constants[slot] = {};
      }
      if (!entry->runs() || quantizes(*entry) || !step.layers.empty()) continue;
      const WeightRoles* roles = roles_of(*entry);
      for (std::size_t position = 0; position < step.inputs.size(); ++position) {
        if (role_at(roles, position) == nullptr) wanted[step.inputs[position]] = true;
      }
    }
    for (Slot slot = 0; slot < sources_.size(); ++slot) {
      if (wanted[slot] && is_own_weight(slot)) loose_weights_.push_back(slot);
    }
  }

  // Each branch of an If may work the same weight out for itself.
  void merge_copies_in_branches() {
    std::multimap<std::string, Slot> seen;
    for (Entry& entry : in_.entries) {
      for (Slot& slot : entry.step.inputs) {
        if (!entry.runs() || !in_.values[slot].in_branch || !in_.is_float_constant(slot) ||
            in_.constant_shape(slot).rank() < 2)
          continue;
        const auto [first, end] = seen.equal_range(sources_[slot]);
        const auto copy = std::find_if(first, end, [&](const auto& known) {
          const Tensor theirs = in_.constant(known.second), ours = in_.constant(slot);
          return known.second != slot && theirs.shape() == ours.shape() && theirs.dtype() == ours.dtype() &&
                 equal(theirs, ours);
        });
        slot = (copy != end ? copy : seen.emplace(sources_[slot], slot))->second;
      }
    }
  }

  // The full name of a layer's first weight, from the best evidence that there is.
  std::string lead_name(const Entry& entry, Slot slot, const char* role) const {
    const bool is_tied = owners_.count(slot) != 0;
    if (!is_tied && is_module_path_name(sources_[slot]) && !is_recurrent(entry)) return sources_[slot];
    const Slot bias = entry.step.input(2);
    const std::string& bias_name = sources_[bias];
    if (name_ends(bias_name, "bias") && !is_anonymous_name(bias_name) && in_.values[bias].uses == 1) {
      return bias_name.substr(0, bias_name.size() - 4) + "weight";
    }
    const NodeProto& node = *entry.source;
    if (const std::string path = traced_module_path(node); !path.empty()) return dotted(path, role);
    if (!is_tied && !is_anonymous_name(sources_[slot]) && !is_recurrent(entry)) return sources_[slot];
    return dotted(node.name.empty() ? node.op : node.name.substr(node.name[0] == '/' ? 1 : 0), role);
  }
  // Its gates are in another order than PyTorch's, so its weights do not take PyTorch's names.
  static bool is_recurrent(const Entry& entry) { return entry.is("RNN") || entry.is("GRU") || entry.is("LSTM"); }

  void register_layer(Entry& entry) {
    const WeightRoles* roles = roles_of(entry);
    Node& step = entry.step;
    std::string path = step.path.value_or("");
    for (std::size_t position = 0; position < step.inputs.size(); ++position) {
      const Slot slot = step.inputs[position];
      const char* role = role_at(roles, position);
      if (role == nullptr || !can_be_state(slot)) continue;
      const bool is_lead = !step.path;
      const auto owner = owners_.find(slot);
      if (owner != owners_.end() && (!is_lead || owner->second.op == step.standard)) {
        if (is_lead) path = owner->second.path;  // a layer that is called again
      } else {
        const bool keeps_name = !is_recurrent(entry) && !is_anonymous_name(sources_[slot]) &&
                                (path.empty() || is_module_path_name(sources_[slot]));
        const std::string name = is_lead      ? lead_name(entry, slot, role)
                                 : keeps_name ? sources_[slot]
                                              : dotted(path, role);
        const std::string given = register_state(slot, name, name_begins(role, "running"), &step);
        if (is_lead) path = given;
      }
      if (is_lead) step.path = path;
      if (is_lead && owners_.at(slot).turned && entry.is(":linear")) step.attributes[0].integers = {0};  // "transposed"
    }
  }

  // A weight that is cut out of a parameter by the inputs' shapes, as nn.MultiheadAttention cuts its projections for
  // cross-attention, cannot be folded. Its layer belongs to the parameter's module.
  void register_layers_of_views() {
    const auto is_among = [](const Entry& entry, Span<const char*> ops) {
      return std::any_of(ops.begin(), ops.end(), [&](const char* op) { return entry.is(op); });
    };
    std::vector<std::optional<std::string>> owner(sources_.size());
    std::vector<bool> follows_values(sources_.size());
    for (const auto& [slot, state] : owners_) owner[slot] = state.path;
    for (const Slot slot : in_.graph.input_slots) follows_values[slot] = true;
    for (Entry& entry : in_.entries) {
      Node& step = entry.step;
      if (!entry.runs() || entry.marker != Entry::Marker::none) continue;
      bool varies = entry.in_branch;
      for (const Slot slot : step.inputs) varies = varies || follows_values[slot];
      const bool views =
          is_among(entry, {"Slice", "Split", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity"});
      for (const Slot slot : step.outputs) {
        if (slot == kNoSlot) continue;
        follows_values[slot] = varies && !is_among(entry, {"Shape", "Size"});
        if (views && !varies) owner[slot] = owner[step.inputs[0]];
      }
      const bool is_product = is_among(entry, {"MatMul", "Gemm"});
      const bool has_weight =
          is_product || entry.is(":linear") || (entry.is("Conv") && step.find("kernel_shape") != nullptr);
      if (has_weight && !step.path && !entry.in_branch)
        step.path = owner[step.inputs[is_product && !owner[step.inputs[1]] ? 0 : 1]];
    }
  }

  // Gives the path of the module that has taken it. A second layer of one module gets a numbered name.
  std::string register_state(Slot slot, const std::string& wanted, bool is_buffer, const Node* user) {
    const bool is_apart =
        earlier_modules_ && (path_part(wanted).empty() || earlier_modules_->count(path_part(wanted)) != 0);
    std::string path = unused_name(is_apart ? wanted : path_part(wanted), true);
    const std::string name = own_part(unused_name(dotted(path, is_apart ? "weight" : own_part(wanted)), false));
    GraphValue& constant = in_.graph.constants[slot];
    const bool is_new = owners_.count(slot) == 0;
    // An exporter that has lost a linear layer's name has also transposed its weight.
    const bool turns = is_new && wanted != sources_[slot] && transposed_uses_[slot] == in_.values[slot].uses;
    Tensor initial = in_.constant(slot);
    if (is_new) initial = snapshot(turns ? contiguous(transpose(initial, 0, 1)) : initial);
    if (!path.empty()) modules_.insert(path);
    const Tensor state = is_new ? make_state(initial, is_buffer ? Role::buffer : Role::parameter) : initial;
    in_.graph.state.emplace_back(dotted(path, name), state);
    tensor_names_.insert(dotted(path, name));
    if (!is_new) return path;
    handle_of(state).may_be_unsaved = earlier_modules_.has_value();
    constant = {state};
    owners_[slot] = {path, user != nullptr ? user->standard : nullptr, turns};
    return path;
  }

  // No tensor shares its name with another, or with a module.
  std::string unused_name(const std::string& wanted, bool is_module) const {
    std::string name = wanted;
    for (int number = 1; tensor_names_.count(name) != 0 || (!is_module && modules_.count(name) != 0); ++number) {
      name = text(wanted, '_', number);
    }
    return name;
  }

  struct Owner {
    std::string path;
    const StandardOp* op;
    bool turned;
  };

  Translation& in_;
  std::vector<std::string> sources_;
  std::vector<Slot> loose_weights_;  // that belong to no layer
  std::map<Slot, std::size_t> transposed_uses_;
  std::map<Slot, Owner> owners_;
  std::set<std::string> modules_, tensor_names_;
  std::optional<std::set<std::string>> earlier_modules_;  // present in the second pass, for branches and Einsum
};

}  // namespace

std::string traced_module_path(const NodeProto& node) {
  // "['', 'layer1', 'layer1.0.conv1', 'conv2d']", from the exporter that is built on torch.export.
  if (const std::string* scopes = find_property(node.metadata, "pkg.torch.onnx.name_scopes")) {
    const std::size_t end = scopes->rfind("', '");
    const std::size_t quote = end == std::string::npos || end == 0 ? std::string::npos : scopes->rfind('\'', end - 1);
    return quote == std::string::npos ? "" : scopes->substr(quote + 1, end - quote - 1);
  }
  // "/layer1/layer1.0/conv1/Conv", from the TorchScript one. A numbered child repeats its parent's name.
  std::string path, last;
  for (std::size_t start = 1, end = 0; name_begins(node.name, "/"); start = end + 1) {
    end = node.name.find('/', start);
    if (end == std::string::npos) break;
    const std::string scope = node.name.substr(start, end - start);
    path = dotted(path, !last.empty() && name_begins(scope, last + '.') ? scope.substr(last.size() + 1) : scope);
    last = scope;
  }
  return path;
}

void register_weights(Translation& translation) { WeightRegistry(translation).run(); }

}  // namespace torshq::detail::onnx
