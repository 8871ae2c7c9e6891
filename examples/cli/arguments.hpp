// The command line: what each command takes, and what was given.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace cli {

// The command line is wrong whatever the files hold. Exit status 2.
class Misuse : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Option {
  const char* name;
  const char* value;  // what the help calls it; null for a switch
  const char* help;
  bool required = false;
  const char* short_name = nullptr;
  bool repeats = false;
};

class Arguments;

struct Command {
  const char* name;
  std::vector<const char*> operands;
  const char* summary;
  const char* details;
  std::vector<Option> options;
  void (*run)(const Arguments& arguments);

  std::string usage() const;
  std::string help() const;
};

// The getters give nothing for an option that is absent, and throw Misuse for a value that is not of their kind.
class Arguments {
 public:
  Arguments(const Command& command, const std::vector<std::string>& words);

  const std::string& operand(std::size_t position) const { return operands_[position]; }
  bool has(const std::string& option) const { return values_.count(option) != 0; }
  std::optional<std::string> text(const std::string& option) const;
  std::vector<std::string> texts(const std::string& option) const;     // of one that repeats, in the order given
  std::optional<std::int64_t> count(const std::string& option) const;  // 1 or more
  std::optional<double> positive(const std::string& option) const;
  std::optional<double> share(const std::string& option) const;                // "0.005" or "0.5%"
  std::optional<std::size_t> bytes(const std::string& option) const;           // "250000", "250KB", "1.5MiB"
  std::map<std::string, std::int64_t> sizes(const std::string& option) const;  // "batch=8,sequence=64"
  [[noreturn]] void refuse(const std::string& option, const std::string& expected) const;

 private:
  std::vector<std::string> operands_;
  std::map<std::string, std::vector<std::string>> values_;
};

// "; did you mean X?" if one of them is close to `word`, and else nothing.
std::string suggestion(const std::string& word, const std::vector<std::string>& known);

}  // namespace cli
