#include "output.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <set>

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

namespace cli {
namespace {

namespace fs = std::filesystem;

std::size_t open_line_width = 0;  // on standard error; 0 when no line is open

bool errors_go_to_a_terminal() {
#ifdef _WIN32
  return _isatty(2) != 0;
#else
  return isatty(2) != 0;
#endif
}

std::string with_digits(double value, int digits) {
  char buffer[32];
  std::snprintf(buffer, sizeof buffer, "%.*g", digits, value);
  return buffer;
}

// "0:07", "1:02:03"
std::string clock_time(double seconds) {
  const long long whole = std::llround(std::ceil(seconds));
  const auto two_digits = [](long long part) { return (part < 10 ? ":0" : ":") + std::to_string(part); };
  const std::string lead =
      whole < 3600 ? std::to_string(whole / 60) : std::to_string(whole / 3600) + two_digits(whole / 60 % 60);
  return lead + two_digits(whole % 60);
}

std::string bar(std::int64_t done, std::int64_t total) {
  constexpr std::int64_t kWidth = 20;
  std::string filled =
      std::string(static_cast<std::size_t>(std::clamp<std::int64_t>(done * kWidth / total, 0, kWidth)), '=') + '>';
  filled.resize(kWidth, ' ');
  return " [" + filled + "] ";
}

// Of the UTF-8 sequence that begins here, or 0 if none does.
std::size_t sequence_length(const std::string& text, std::size_t start) {
  const auto byte = [&](std::size_t index) {
    return index < text.size() ? static_cast<unsigned char>(text[index]) : 0;
  };
  const int first = byte(start);
  if (first < 0x80) return 1;
  if (first < 0xC2 || first > 0xF4) return 0;
  const int second = byte(start + 1);
  if (second < (first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80)) return 0;
  if (second > (first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF)) return 0;
  const std::size_t length = first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
  for (std::size_t index = 2; index < length; ++index) {
    if ((byte(start + index) & 0xC0) != 0x80) return 0;
  }
  return length;
}

}  // namespace

std::string aligned(const Table& rows, const std::string& indent) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += indent;
    for (std::size_t column = 0; column < row.size(); ++column) {
      text += row[column];
      if (column + 1 < row.size()) text.append(widths[column] - row[column].size() + 2, ' ');
    }
    text += '\n';
  }
  return text;
}

std::string joined(const std::vector<std::string>& parts, const std::string& separator) {
  std::string text;
  for (std::size_t index = 0; index < parts.size(); ++index) text += (index == 0 ? "" : separator) + parts[index];
  return text;
}

std::string figure(double value) { return with_digits(value, std::abs(value) < 9999.5 ? 4 : 9); }

std::string byte_size(std::uint64_t bytes) {
  const char* const units[] = {" B", " KB", " MB", " GB", " TB", " PB", " EB"};
  auto size = static_cast<double>(bytes);
  int unit = 0;
  for (; size >= 999.5; ++unit) size /= 1000;
  return with_digits(size, 3) + units[unit];
}

Json Json::string(const std::string& value) {
  std::string text = "\"";
  for (std::size_t index = 0; index < value.size();) {
    const std::size_t length = sequence_length(value, index);
    const auto byte = static_cast<unsigned char>(value[index]);
    if (length == 0 || byte < ' ') {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", length == 0 ? 0xFFFDU : byte);
      text += escape;
    } else {
      text += (byte == '"' || byte == '\\' ? "\\" : "") + value.substr(index, length);
    }
    index += std::max<std::size_t>(length, 1);
  }
  return {text + '"'};
}

Json Json::real(double value) { return std::isfinite(value) ? Json{with_digits(value, 9)} : Json{}; }

Json Json::array(const std::vector<Json>& values) {
  std::vector<std::string> parts;
  for (const Json& value : values) parts.push_back(value.text);
  return {'[' + joined(parts) + ']'};
}

Json Json::object(const std::vector<std::pair<std::string, Json>>& members) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : members) parts.push_back(string(key).text + ": " + value.text);
  return {'{' + joined(parts) + '}'};
}

void print_result(const Arguments& arguments, const std::string& text, const Json& json) {
  ProgressLog::end_line();
  std::string result = arguments.has("--json") ? json.text : text;
  if (result.empty() || result.back() != '\n') result += '\n';
  if (std::fputs(result.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw std::runtime_error("standard output cannot be written");
  }
}

void print_warning(const std::string& message) {
  static std::set<std::string> printed;  // a job measures several times, and finds the same each time
  if (!printed.insert(message).second) return;
  ProgressLog::end_line();
  std::fprintf(stderr, "torshq: warning: %s\n", with_option_names(message).c_str());
}

std::string with_option_names(std::string message) {
  const std::pair<std::string, const char*> names[] = {{"batch_size", "--batch-size"}, {"sample_axes", "--sample-axis"},
                                                       {"state", "--state"},           {"steps parts", "--steps files"},
                                                       {"steps", "--steps"},           {"mask", "--mask"}};
  for (const auto& [member, option] : names) {
    const std::string spelled = "DataOptions::" + member;
    for (std::size_t at = message.find(spelled); at != std::string::npos; at = message.find(spelled))
      message.replace(at, spelled.size(), option);
  }
  return message;
}

ProgressLog::ProgressLog(const Arguments& arguments)
    : quiet_(arguments.has("--quiet")), terminal_(errors_go_to_a_terminal()) {}

void ProgressLog::report(const std::string& stage, std::int64_t done, std::int64_t total) {
  using Seconds = std::chrono::duration<double>;
  const auto now = std::chrono::steady_clock::now();
  const bool is_new = stage != stage_;
  if (is_new || done < done_ || total != total_) {  // a stage may go through its data more than once
    started_ = now;
    first_done_ = done;
  }
  done_ = done;
  total_ = total;
  const bool is_due = Seconds(now - shown_).count() >= (terminal_ ? 0.1 : 10) || (terminal_ && done == total);
  if (quiet_ || (!is_new && !is_due)) return;
  stage_ = stage;
  shown_ = now;
  std::string line = stage;
  if (total > 0 && (terminal_ || !is_new)) {
    line += (terminal_ ? bar(done, total) : ": ") + std::to_string(done) + " of " + std::to_string(total);
    if (done > first_done_ && done < total) {
      const double each = Seconds(now - started_).count() / static_cast<double>(done - first_done_);
      line += ", " + clock_time(each * static_cast<double>(total - done)) + " left";
    }
  }
  if (terminal_) {
    open_line_width = std::max(open_line_width, line.size());
    line.resize(open_line_width, ' ');
  }
  std::fprintf(stderr, terminal_ ? "\r%s" : "%s\n", line.c_str());
}

void ProgressLog::end_line() {
  if (open_line_width > 0) std::fprintf(stderr, "\r%s\r", std::string(std::exchange(open_line_width, 0), ' ').c_str());
}

void check_destination(const std::string& path, const std::vector<std::string>& sources) {
  std::error_code ignored;
  const fs::path file = path_from(path), folder = file.parent_path();
  for (const std::string& source : sources) {
    if (fs::equivalent(fs::absolute(file, ignored).parent_path(), path_from(source), ignored) && holds_tensors(path)) {
      throw Misuse(path + " lies in the folder " + source + ", where it would be taken for data; write it elsewhere");
    }
    if (fs::equivalent(file, path_from(source), ignored) || path == source) {
      throw Misuse(path + " is named twice, and would be overwritten; give the output a name of its own");
    }
  }
  if (fs::is_directory(file, ignored)) throw std::runtime_error(path + " is a folder; name a file to write");
  if (!folder.empty() && !fs::is_directory(folder, ignored)) {
    throw std::runtime_error(path + " cannot be written: there is no folder " + name_of(folder));
  }
}

bool holds_tensors(const std::string& path) {
  const std::string extension = extension_of(path);
  return extension == ".safetensors" || extension == ".npz" || extension == ".npy";
}

std::string extension_of(const std::string& path) {
  std::string extension = name_of(path_from(path).extension());
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
}

}  // namespace cli
