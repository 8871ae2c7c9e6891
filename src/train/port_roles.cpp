#include "train/port_roles.hpp"

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace torshq::detail {
namespace {

std::string in_lower_case(std::string name) {
  for (char& letter : name) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return name;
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
  const std::string name = in_lower_case(axis_name);
  const bool is_formula = name.find_first_of("*+/(") != std::string::npos;  // "batch*heads"
  return name == "n" || name == "b" || name == "bs" || name == "bsz" ||
         (name.find("batch") != std::string::npos && !is_formula);
}

bool is_anonymous(const std::string& axis_name) {
  const std::string name = in_lower_case(axis_name);
  const std::string stem = name.substr(0, name.find_last_not_of("0123456789_") + 1);
  return stem.empty() || stem == "?" || stem == "unk" || stem == "none" || (stem == "s" && name != stem) ||
         name.find("dynamic") != std::string::npos || name.find("dim_") != std::string::npos;
}

std::optional<int> named_sample_axis(const ModelPort& port) {
  // "N" counts tokens or points where another axis is "B" or "batch".
  std::optional<int> found;
  for (std::size_t axis = 0; axis < port.axis_names.size(); ++axis) {
    if (!names_samples(port.axis_names[axis])) continue;
    if (in_lower_case(port.axis_names[axis]) != "n") return static_cast<int>(axis);
    if (!found && (axis == 0 || port.shape[0] > 0)) found = static_cast<int>(axis);
  }
  return found;
}

std::optional<std::size_t> usual_mask_among(const std::vector<ModelPort>& inputs) {
  // Not "padding_mask", which is 1 at the padding more often than not.
  for (const char* usual : {"attention_mask", "input_mask", "attn_mask", "input_masks", "attention_masks"}) {
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const std::string name = in_lower_case(inputs[index].name);
      if (name.substr(0, name.find_first_of(":.")) == usual) return index;  // exporters append ":0" or ".1"
    }
  }
  return std::nullopt;
}

}  // namespace torshq::detail
