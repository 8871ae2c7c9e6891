// Results go to standard output, and all else to standard error.
#pragma once
#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "command_line.hpp"

namespace cli {

using Table = std::vector<std::vector<std::string>>;
std::string aligned(const Table& rows, const std::string& indent = "");
std::string joined(const std::vector<std::string>& parts, const std::string& separator = ", ");
std::string figure(double value);            // four significant digits
std::string byte_size(std::uint64_t bytes);  // "12.4 KB"

// A JSON value, as its text.
struct Json {
  static Json string(const std::string& value);
  static Json real(double value);  // null unless it is finite
  template <class Integer>
  static Json integer(Integer value) {
    return {std::to_string(value)};
  }
  static Json array(const std::vector<Json>& values);
  static Json object(const std::vector<std::pair<std::string, Json>>& members);

  std::string text = "null";
};

// One or the other, as --json says.
void print_result(const Arguments& arguments, const std::string& text, const Json& json);
void print_warning(const std::string& message);  // each only once
// The library's message, with this program's options in place of the members of DataOptions.
std::string with_option_names(std::string message);

// On a terminal a stage has a bar with the time left. Elsewhere it has a line at its start, and one every few seconds.
class ProgressLog {
 public:
  explicit ProgressLog(const Arguments& arguments);
  ~ProgressLog() { end_line(); }
  ProgressLog(const ProgressLog&) = delete;
  ProgressLog& operator=(const ProgressLog&) = delete;

  void report(const std::string& stage, std::int64_t done = 0, std::int64_t total = 0);
  static void end_line();  // wipes the bar

 private:
  bool quiet_, terminal_;
  std::string stage_;
  std::int64_t first_done_ = 0, done_ = 0, total_ = 0;
  std::chrono::steady_clock::time_point started_, shown_;
};

// Fails now, not after the work, if the folder is missing, or the path is a folder or one of the files that are read.
void check_destination(const std::string& path, const std::vector<std::string>& sources);
bool holds_tensors(const std::string& path);  // by its extension
// In lower case, with the dot.
std::string extension_of(const std::string& path);

}  // namespace cli
