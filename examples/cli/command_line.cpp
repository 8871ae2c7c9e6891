#include "command_line.hpp"

#include <algorithm>

#ifdef _WIN32
#include <windows.h>
// After windows.h.
#include <shellapi.h>

#include <cstdlib>
#endif

namespace cli {

#ifdef _WIN32
// argv is in the system's code page, which has lost the letters of other scripts.
std::vector<std::string> command_line(int /*argc*/, char** /*argv*/) {
  static const UINT console_page = GetConsoleOutputCP();
  if (SetConsoleOutputCP(CP_UTF8) != 0) std::atexit([] { SetConsoleOutputCP(console_page); });
  int count = 0;
  wchar_t** const wide = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> words;
  for (int place = 1; wide != nullptr && place < count; ++place) words.push_back(name_of(wide[place]));
  LocalFree(wide);
  return words;
}

std::filesystem::path path_from(const std::string& name) {
  std::wstring wide(name.size() + 1, L'\0');
  MultiByteToWideChar(CP_UTF8, 0, name.c_str(), -1, wide.data(), static_cast<int>(wide.size()));
  return wide.c_str();
}

std::string name_of(const std::filesystem::path& path) {
  std::string name(3 * path.native().size() + 1, '\0');
  WideCharToMultiByte(CP_UTF8, 0, path.c_str(), -1, name.data(), static_cast<int>(name.size()), nullptr, nullptr);
  return name.c_str();
}
#else
std::vector<std::string> command_line(int argc, char** argv) { return {argv + std::min(argc, 1), argv + argc}; }
std::filesystem::path path_from(const std::string& name) { return name; }
std::string name_of(const std::filesystem::path& path) { return path.string(); }
#endif

}  // namespace cli
