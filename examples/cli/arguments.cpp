#include "arguments.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <sstream>

#include "output.hpp"

namespace cli {
namespace {

const Option kCommonOptions[] = {
    {"--json", nullptr, "print the result as one JSON object"},
    {"--device", "DEVICE", "cpu (the default), cuda or cuda:N"},
    {"--precision", "TYPE", "what a GPU's float products round to: f32 (the default), tf32, bf16 or f16"},
    {"--threads", "N", "CPU threads; default: TORSHQ_THREADS, else every core"},
    {"--quiet", nullptr, "print no progress", false, "-q"},
    {"--help", nullptr, "print this help", false, "-h"},
};

std::vector<Option> options_of(const Command& command) {
  std::vector<Option> all = command.options;
  all.insert(all.end(), std::begin(kCommonOptions), std::end(kCommonOptions));
  return all;
}

Option find_option(const Command& command, const std::string& word) {
  std::vector<std::string> names;
  for (const Option& option : options_of(command)) {
    if (word == option.name || (option.short_name != nullptr && word == option.short_name)) return option;
    names.emplace_back(option.name);
  }
  throw Misuse("there is no option " + word + suggestion(word, names));
}

std::string as_typed(const Option& option) {
  return std::string(option.short_name != nullptr ? option.short_name : option.name) + ' ' + option.value;
}

std::size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t replaced = diagonal + (letter == b[column - 1] ? 0U : 1U);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

// A finite number of 0 or more, times its unit. The units are in lower case.
std::optional<double> quantity(const std::string& word, const std::map<std::string, double>& units = {{"", 1}}) {
  char* end = nullptr;
  const double value = std::strtod(word.c_str(), &end);
  std::string unit = end;
  for (char& letter : unit) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (end == word.c_str() || !std::isfinite(value) || value < 0 || units.count(unit) == 0) return std::nullopt;
  return value * units.at(unit);
}

std::optional<std::int64_t> whole_number(const std::string& word) {
  const std::optional<double> value = quantity(word);
  if (!value || *value < 1 || *value > 1e9 || *value != std::floor(*value)) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

}  // namespace

std::string suggestion(const std::string& word, const std::vector<std::string>& known) {
  std::string best;
  std::size_t least = 3;
  for (const std::string& name : known) {
    const std::size_t distance = word.size() > 3 && name.rfind(word, 0) == 0 ? 2 : edit_distance(word, name);
    if (distance >= least) continue;
    least = distance;
    best = name;
  }
  return best.empty() ? "" : "; did you mean " + best + "?";
}

std::string Command::usage() const {
  std::string line = std::string("torshq ") + name;
  for (const char* operand : operands) line += std::string(" ") + operand;
  for (const Option& option : options) {
    if (option.required) line += ' ' + as_typed(option);
  }
  return line + " [options]";
}

std::string Command::help() const {
  Table rows;
  for (const Option& option : options_of(*this)) {
    const std::string brief = option.short_name != nullptr ? std::string(option.short_name) + ", " : "    ";
    rows.push_back(
        {brief + option.name + (option.value != nullptr ? std::string(" ") + option.value : ""), option.help});
  }
  return "Usage: " + usage() + "\n\n" + summary + ".\n" + details + "\n\nOptions:\n" + aligned(rows, "  ");
}

Arguments::Arguments(const Command& command, const std::vector<std::string>& words) {
  bool options_ended = false;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (options_ended || word->size() < 2 || (*word)[0] != '-') {
      if (operands_.size() == command.operands.size()) throw Misuse("\"" + *word + "\" is one argument too many");
      operands_.push_back(*word);
      continue;
    }
    options_ended = *word == "--";
    if (options_ended) continue;
    const std::size_t equals = word->find('=');
    const Option option = find_option(command, word->substr(0, equals));
    const std::string name = option.name;
    std::string value = equals == std::string::npos ? "" : word->substr(equals + 1);
    if (option.value == nullptr && equals != std::string::npos) throw Misuse(name + " takes no value");
    if (option.value != nullptr && equals == std::string::npos && word + 1 != words.end() &&
        word[1].rfind("--", 0) != 0) {
      value = *++word;
    }
    if (option.value != nullptr && value.empty()) throw Misuse(name + " needs a value: " + as_typed(option));
    if (has(name) && !option.repeats) throw Misuse(name + " is given twice");
    values_[name].push_back(value);
  }
  if (operands_.size() < command.operands.size())
    throw Misuse(std::string(command.operands[operands_.size()]) + " is missing");
  for (const Option& option : command.options) {
    if (option.required && !has(option.name)) throw Misuse(as_typed(option) + " is missing");
  }
}

void Arguments::refuse(const std::string& option, const std::string& expected) const {
  throw Misuse(option + " takes " + expected + ", not \"" + joined(values_.at(option), ",") + "\"");
}

std::optional<std::string> Arguments::text(const std::string& option) const {
  return has(option) ? std::optional(values_.at(option)[0]) : std::nullopt;
}

std::vector<std::string> Arguments::texts(const std::string& option) const {
  return has(option) ? values_.at(option) : std::vector<std::string>();
}

std::optional<std::int64_t> Arguments::count(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  const std::optional<std::int64_t> value = whole_number(values_.at(option)[0]);
  if (!value) refuse(option, "a whole number of 1 or more");
  return value;
}

std::optional<double> Arguments::positive(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  const std::optional<double> value = quantity(values_.at(option)[0]);
  if (!value || *value == 0) refuse(option, "a number above 0");
  return value;
}

std::optional<double> Arguments::share(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  const std::optional<double> value = quantity(values_.at(option)[0], {{"", 1}, {"%", 0.01}});
  if (!value) refuse(option, "a number of 0 or more, such as 0.005 or 0.5%");
  return value;
}

std::optional<std::size_t> Arguments::bytes(const std::string& option) const {
  if (!has(option)) return std::nullopt;
  const std::optional<double> value = quantity(
      values_.at(option)[0],
      {{"", 1}, {"b", 1}, {"kb", 1e3}, {"mb", 1e6}, {"gb", 1e9}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}});
  if (!value || *value < 1) refuse(option, "a size such as 250000, 250KB or 1.5MiB");
  return static_cast<std::size_t>(std::min(*value, 4e9));  // twice what an ONNX file can hold
}

std::map<std::string, std::int64_t> Arguments::sizes(const std::string& option) const {
  std::map<std::string, std::int64_t> all;
  std::istringstream list(text(option).value_or(""));
  for (std::string entry; std::getline(list, entry, ',');) {
    const std::size_t equals = entry.rfind('=');
    const std::optional<std::int64_t> size =
        equals == std::string::npos ? std::nullopt : whole_number(entry.substr(equals + 1));
    if (!size || !all.emplace(entry.substr(0, equals), *size).second)
      refuse(option, "sizes such as batch=8,sequence=64");
  }
  return all;
}

}  // namespace cli
