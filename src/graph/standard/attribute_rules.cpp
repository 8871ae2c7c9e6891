// Checking a standard node's attributes against its row of the table.
#include <algorithm>

#include "base/bytes.hpp"
#include "graph/node_call.hpp"

namespace torshq::detail {
namespace {

// One word of StandardOp::attributes.
struct AttributeRule {
  explicit AttributeRule(std::string_view word) : required(word[0] == '!') {
    word.remove_prefix(required ? 1 : 0);
    const std::size_t end = word.find_first_of(":=");
    name = word.substr(0, end);
    if (end != std::string_view::npos) kind = word[end] == ':' ? word[end + 1] : '=';
    if (kind == '=') choices = word.substr(end + 1);
  }

  // Empty if it is accepted.
  std::string refusal(const Attribute& attribute) const {
    using Kind = Attribute::Kind;
    constexpr std::string_view kLetters = "?fistgFIS";  // in the order of Kind
    const bool is_number_choice = kind == '=' && choices[0] < 'A';
    const char letter = kind == 'W' ? 'I' : kind != '=' ? kind : is_number_choice ? 'i' : 's';
    const std::string label = "the attribute " + excerpt(name);
    const bool is_empty_list = attribute.kind == Kind::integers && attribute.integers.empty() && letter < 'a';
    if (attribute.kind != static_cast<Kind>(kLetters.find(letter)) && !is_empty_list)
      return label + " with a value of this type";
    if (kind == 'W' && attribute.integers.size() > 3) return text("a window of ", attribute.integers.size(), " axes");
    if (kind != '=') return {};
    const std::string value = is_number_choice ? text(attribute.integers[0]) : attribute.strings[0];
    const bool is_choice =
        value.find('|') == std::string::npos && ('|' + choices + '|').find('|' + value + '|') != std::string::npos;
    return is_choice ? "" : label + " = " + (is_number_choice ? value : excerpt(value));
  }

  bool required;
  std::string name, choices;
  char kind = 'i';
};

std::vector<AttributeRule> attribute_rules(std::string_view words) {
  std::vector<AttributeRule> rules;
  while (!words.empty()) {
    const std::size_t end = std::min(words.find(' '), words.size());
    rules.emplace_back(words.substr(0, end));
    words.remove_prefix(std::min(end + 1, words.size()));
  }
  return rules;
}

}  // namespace

bool takes_attribute(const StandardOp& op, const std::string& name) {
  const std::vector<AttributeRule> rules = attribute_rules(op.attributes);
  return std::any_of(rules.begin(), rules.end(), [&](const AttributeRule& rule) { return rule.name == name; });
}

std::vector<std::string> attribute_refusals(const Node& node) {
  const std::vector<AttributeRule> rules = attribute_rules(node.standard->attributes);
  std::vector<std::string> refusals;
  const auto note = [&](std::string what) {
    if (!what.empty()) refusals.push_back(std::move(what));
  };
  for (const AttributeRule& rule : rules) {
    if (rule.required && node.find(rule.name) == nullptr) note("leaving out " + excerpt(rule.name));
  }
  for (const Attribute& attribute : node.attributes) {
    const auto rule = std::find_if(rules.begin(), rules.end(),
                                   [&](const AttributeRule& candidate) { return candidate.name == attribute.name; });
    note(rule == rules.end() ? "the attribute " + excerpt(attribute.name) : rule->refusal(attribute));
  }
  if (refusals.empty() && node.standard->refusal != nullptr) note(node.standard->refusal(node));
  return refusals;
}

}  // namespace torshq::detail
