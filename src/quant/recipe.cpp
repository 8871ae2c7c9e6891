#include "quant/recipe.hpp"

#include <algorithm>
#include <tuple>

#include "formats/number_format.hpp"
#include "io/file.hpp"
#include "quant/recipe_json.hpp"

namespace torshq {
namespace detail {
namespace {

struct RepairField {
  const char* name;
  bool Repairs::*flag;
};
constexpr RepairField kRepairFields[] = {{"rounding", &Repairs::rounding},   {"refit", &Repairs::refit},
                                         {"smoothing", &Repairs::smoothing}, {"equalization", &Repairs::equalization},
                                         {"following", &Repairs::following}, {"rotation", &Repairs::rotation}};

std::string short_weight_name(const Scheme& scheme) {
  if (scheme.is_float()) return "float weights";
  const NumberFormat& format = NumberFormat::of(scheme);
  if (*format.word != 0) return format.word;
  return text("w", scheme.bits(), " ", format.label, format.has_groups() ? text(" ", scheme.group_size()) : "");
}

// `members` is a whole one, whose keys are all that are allowed.
void require_known_members(const Json& json, const Json& members, const char* what) {
  for (const std::string& key : json.keys(what)) {
    if (members.find(key) != nullptr) continue;
    std::string known;
    for (const std::string& name : members.keys()) known += (known.empty() ? "" : ", ") + name;
    fail_on_input(what, " has no member ", excerpt(key), "; its members are ", known);
  }
}

Precision precision_from(const Json& json) {
  if (json.is_string() && json.as_string() == "float32") return Precision::float32();
  Precision precision;
  require_known_members(json, json_of(precision), "a precision");
  if (const Json* value = json.find("weights")) precision.weights = Scheme::parse(value->as_string("weights"));
  if (const Json* value = json.find("activations")) {
    precision.activations = Scheme::parse(value->as_string("activations"));
  }
  if (const Json* value = json.find("dynamic")) precision.dynamic = value->as_bool("dynamic");
  if (const Json* value = json.find("pair_safe")) precision.pair_safe = value->as_bool("pair_safe");
  return precision;
}

Repairs repairs_from(const Json& json) {
  Repairs repairs;
  for (const Json& entry : json.as_array("repairs")) {
    const std::string& name = entry.as_string("a repair");
    const auto* field = std::find_if(std::begin(kRepairFields), std::end(kRepairFields),
                                     [&](const RepairField& known) { return name == known.name; });
    if (field == std::end(kRepairFields)) {
      fail_on_input(excerpt(name), " is not a repair; those are ", Repairs::all().name(), ", following, rotation");
    }
    repairs.*field->flag = true;
  }
  return repairs;
}

template <class Entry>
Json json_by_layer(const std::map<std::string, Entry>& entries) {
  Json json = Json::object();
  for (const auto& [layer, entry] : entries) json.add(layer, json_of(entry));
  return json;
}

template <class Entry>
std::map<std::string, Entry> by_layer_from(const Json& json, const char* what, Entry (*read)(const Json&)) {
  std::map<std::string, Entry> entries;
  for (std::size_t index = 0; index < json.keys(what).size(); ++index) {
    const ErrorSubject subject((std::string(what) == "attention" ? "attention " : "layer ") +
                               excerpt(json.keys()[index]));
    entries[json.keys()[index]] = read(json.values()[index]);
  }
  return entries;
}

Recipe parse_recipe(const std::string& json_text, const std::string& source) {
  const Json json = Json::parse(json_text, source);
  const ErrorSubject subject(source);
  return recipe_from(json);
}

// Null if no key matches.
template <class Entry>
const Entry* entry_for(const std::map<std::string, Entry>& entries, const std::string& layer) {
  if (const auto exact = entries.find(layer); exact != entries.end()) return &exact->second;
  const std::pair<const std::string, Entry>*best = nullptr, *rival = nullptr;
  std::ptrdiff_t most = -1;
  for (const auto& entry : entries) {
    if (!name_matches(entry.first, layer)) continue;
    const auto literal =
        std::count_if(entry.first.begin(), entry.first.end(), [](char c) { return c != '*' && c != '?'; });
    if (literal == most && entry.second != best->second) rival = &entry;
    if (literal > most) std::tie(most, best, rival) = std::tuple(literal, &entry, nullptr);
  }
  if (rival != nullptr) {
    fail("Recipe: \"", best->first, "\" and \"", rival->first, "\" say different things of layer \"", layer,
         "\", and neither is the more specific; name that layer, or lengthen one of them");
  }
  return best != nullptr ? &best->second : nullptr;
}

}  // namespace

// After a mismatch, the last star takes one more character.
bool name_matches(const std::string& pattern, const std::string& name) {
  std::size_t at = 0, after_star = std::string::npos, taken = 0;
  for (std::size_t next = 0; next < name.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at;
      taken = next;
    } else if (at < pattern.size() && (pattern[at] == '?' || pattern[at] == name[next])) {
      ++at;
      ++next;
    } else if (after_star != std::string::npos) {
      at = after_star;
      next = ++taken;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string::npos;
}

bool gives_precision(const Recipe& recipe, const std::string& layer) {
  return entry_for(recipe.layers, layer) != nullptr;
}

bool gives_attention(const Recipe& recipe, const std::string& product) {
  return entry_for(recipe.attention, product) != nullptr;
}

Json json_of(const Precision& precision) {
  Json json = Json::object();
  json.add("weights", precision.weights.name()).add("activations", precision.activations.name());
  return json.add("dynamic", precision.dynamic).add("pair_safe", precision.pair_safe);
}

Json json_of(const Repairs& repairs) {
  Json json = Json::array();
  for (const RepairField& field : kRepairFields) {
    if (repairs.*field.flag) json.push(field.name);
  }
  return json;
}

Json json_of(const Recipe& recipe) {
  Json json = Json::object();
  if (recipe.target) json.add("target", target_name(*recipe.target));
  json.add("others", json_of(recipe.others)).add("layers", json_by_layer(recipe.layers));
  json.add("weight_range", range_name(recipe.weight_range));
  json.add("activation_range", range_name(recipe.activation_range)).add("percentile", recipe.percentile);
  if (recipe.byte_activations) json.add("byte_activations", true);
  if (!recipe.attention.empty()) json.add("attention", json_by_layer(recipe.attention));
  return json.add("repairs", json_of(recipe.repairs)).add("layer_repairs", json_by_layer(recipe.layer_repairs));
}

Recipe recipe_from(const Json& json) {
  Recipe recipe;
  require_known_members(
      json, json_of(recipe).add("attention", Json()).add("target", Json()).add("byte_activations", Json()), "a recipe");
  if (const Json* value = json.find("byte_activations")) recipe.byte_activations = value->as_bool("byte_activations");
  if (const Json* value = json.find("attention")) recipe.attention = by_layer_from(*value, "attention", precision_from);
  if (const Json* value = json.find("target")) recipe.target = parse_target(value->as_string("target"));
  if (const Json* value = json.find("others")) recipe.others = precision_from(*value);
  if (const Json* value = json.find("layers")) recipe.layers = by_layer_from(*value, "layers", precision_from);
  if (const Json* value = json.find("weight_range"))
    recipe.weight_range = parse_range(value->as_string("weight_range"));
  if (const Json* value = json.find("activation_range")) {
    recipe.activation_range = parse_range(value->as_string("activation_range"));
  }
  if (const Json* value = json.find("percentile")) recipe.percentile = value->as_float("percentile");
  if (const Json* value = json.find("repairs")) recipe.repairs = repairs_from(*value);
  if (const Json* value = json.find("layer_repairs")) {
    recipe.layer_repairs = by_layer_from(*value, "layer_repairs", repairs_from);
  }
  return recipe;
}

}  // namespace detail

Precision Precision::float32() { return weight_only(Scheme::float32()); }
Precision Precision::weight_only(Scheme weights) { return {weights, Scheme::float32()}; }

std::string Precision::name() const {
  if (is_float()) return "float32";
  std::string words = detail::short_weight_name(weights);
  if (!pair_safe && detail::can_be_pair_safe(weights)) words += " full range";
  if (activations.is_float()) return words;
  return detail::text(words, ", a", activations.bits(),
                      detail::NumberFormat::of(activations).scales.zero_points ? "" : " symmetric",
                      dynamic ? " dynamic" : "");
}

bool Precision::operator==(const Precision& other) const {
  return weights == other.weights && activations == other.activations && dynamic == other.dynamic &&
         pair_safe == other.pair_safe;
}

std::string Repairs::name() const {
  std::string words;
  for (const detail::RepairField& field : detail::kRepairFields) {
    if (this->*field.flag) words += detail::text(words.empty() ? "" : ", ", field.name);
  }
  return words.empty() ? "none" : words;
}

bool Repairs::operator==(const Repairs& other) const {
  return rounding == other.rounding && refit == other.refit && smoothing == other.smoothing &&
         equalization == other.equalization && following == other.following && rotation == other.rotation;
}

const Precision& Recipe::precision_of(const std::string& layer) const {
  const Precision* found = detail::entry_for(layers, layer);
  return found != nullptr ? *found : others;
}

const Repairs& Recipe::repairs_of(const std::string& layer) const {
  const Repairs* found = detail::entry_for(layer_repairs, layer);
  return found != nullptr ? *found : repairs;
}

Precision Recipe::attention_of(const std::string& product) const {
  const Precision* found = detail::entry_for(attention, product);
  return found != nullptr ? *found : Precision::float32();
}

std::string Recipe::json() const { return detail::json_of(*this).dump(2) + "\n"; }
Recipe Recipe::from_json(const std::string& text) { return detail::parse_recipe(text, "the recipe"); }
void Recipe::save(const std::string& path) const { detail::write_file(path, json()); }
Recipe Recipe::load(const std::string& path) { return detail::parse_recipe(detail::read_file(path), path); }

bool Recipe::operator==(const Recipe& other) const {
  return others == other.others && layers == other.layers && weight_range == other.weight_range &&
         activation_range == other.activation_range && percentile == other.percentile && repairs == other.repairs &&
         layer_repairs == other.layer_repairs && attention == other.attention && target == other.target &&
         byte_activations == other.byte_activations;
}

}  // namespace torshq
