#include "train/port_roles.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace torshq::detail {
namespace {

bool holds_any_word(const std::string& name, std::initializer_list<const char*> words) {
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return name.find(word) != std::string::npos; });
}

bool names_state(const std::string& port_name) {
  const std::string name = lower_case(port_name), stem = name.substr(0, name.find_first_of("0123456789_.:"));
  return stem == "h" || stem == "c" || stem == "hx" || stem == "cx" ||
         holds_any_word(name, {"state", "hidden", "cell", "cache", "past", "mem", "prev", "initial"});
}

}  // namespace

std::size_t position_of(const PortId& id, const std::vector<ModelPort>* ports, const char* kind) {
  if (id.position && (ports == nullptr || *id.position < ports->size())) return *id.position;
  if (ports == nullptr)
    fail("Dataset: only a loaded model's ", kind, "s have names; give the position of ", excerpt(id.name));
  std::string names;
  for (std::size_t index = 0; index < ports->size(); ++index) {
    if (!id.position && (*ports)[index].name == id.name) return index;
    names += (index == 0 ? "" : ", ") + excerpt((*ports)[index].name);
  }
  fail("the model has no ", kind, ' ', id.position ? text(*id.position) : excerpt(id.name), "; it has ", names);
}

bool names_samples(const std::string& axis_name) {
  const std::string name = lower_case(axis_name);
  const bool is_formula = name.find_first_of("*+/(") != std::string::npos;  // "batch*heads"
  return name == "n" || name == "b" || name == "bs" || name == "bsz" ||
         (name.find("batch") != std::string::npos && !is_formula);
}

bool names_time(const std::string& axis_name) {
  const std::string name = lower_case(axis_name);
  return !names_samples(name) && !is_anonymous(name) &&
         (name == "t" || holds_any_word(name, {"time", "seq", "step", "frame", "len", "token"}));
}

bool is_anonymous(const std::string& axis_name) {
  const std::string name = lower_case(axis_name);
  const std::string stem = name.substr(0, name.find_last_not_of("0123456789_") + 1);
  return stem.empty() || stem == "?" || stem == "unk" || stem == "none" || (stem == "s" && name != stem) ||
         name.find("dynamic") != std::string::npos || name.find("dim_") != std::string::npos;
}

std::optional<int> named_sample_axis(const ModelPort& port) {
  // "N" counts tokens or points where another axis is "B" or "batch".
  std::optional<int> found;
  for (std::size_t axis = 0; axis < port.axis_names.size(); ++axis) {
    if (!names_samples(port.axis_names[axis])) continue;
    if (lower_case(port.axis_names[axis]) != "n") return static_cast<int>(axis);
    if (!found && (axis == 0 || port.shape[0] > 0)) found = static_cast<int>(axis);
  }
  return found;
}

bool marks_padding(const ModelPort& input) {
  return lower_case(input.name).find("key_padding_mask") != std::string::npos;
}

std::optional<std::size_t> usual_mask_among(const std::vector<ModelPort>& inputs) {
  // Not "padding_mask", which is 1 at the padding more often than not.
  for (const char* usual : {"attention_mask", "input_mask", "attn_mask", "input_masks", "attention_masks"}) {
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const std::string name = lower_case(inputs[index].name);
      if (name.substr(0, name.find_first_of(":.")) == usual) return index;  // exporters append ":0" or ".1"
    }
  }
  const auto found = std::find_if(inputs.begin(), inputs.end(), marks_padding);
  return found != inputs.end() ? std::optional(static_cast<std::size_t>(found - inputs.begin())) : std::nullopt;
}

bool could_be_same_shape(const ModelPort& a, const ModelPort& b) {
  const auto agree = [](std::int64_t x, std::int64_t y) { return x == y || x < 0 || y < 0; };
  return is_floating(a.dtype) == is_floating(b.dtype) &&
         std::equal(a.shape.begin(), a.shape.end(), b.shape.begin(), b.shape.end(), agree);
}

std::vector<std::pair<std::string, std::string>> likely_state(const std::vector<ModelPort>& inputs,
                                                              std::vector<ModelPort> outputs) {
  std::vector<std::pair<std::string, std::string>> links;
  // From the end, as a model's results come before its state, and some input is not state.
  for (auto input = inputs.rbegin(); input != inputs.rend() && links.size() + 1 < inputs.size(); ++input) {
    if (!is_floating(input->dtype) || input->shape.empty() || !names_state(input->name)) continue;
    const auto output = std::find_if(outputs.rbegin(), outputs.rend(),
                                     [&](const ModelPort& port) { return could_be_same_shape(port, *input); });
    if (output == outputs.rend() || outputs.size() == 1) continue;
    links.insert(links.begin(), {output->name, input->name});
    outputs.erase(output.base() - 1);
  }
  return links;
}

}  // namespace torshq::detail
