#include "command_line.hpp"

#include <algorithm>

#ifdef _WIN32
#include <windows.h>
// After windows.h.
#include <shellapi.h>

#include <clocale>
#include <cstdlib>
#endif

namespace cli {

#ifdef _WIN32
// argv is in the system's code page, which has lost the letters of other scripts.
std::vector<std::string> command_line(int /*argc*/, char** /*argv*/) {
  std::setlocale(LC_CTYPE, ".UTF-8");  // Microsoft's std::filesystem follows it; MinGW's always takes UTF-8
  static const UINT console_page = GetConsoleOutputCP();
  if (SetConsoleOutputCP(CP_UTF8) != 0) std::atexit([] { SetConsoleOutputCP(console_page); });

  int count = 0;
  wchar_t** const wide = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> words;
  for (int place = 1; wide != nullptr && place < count; ++place) {
    const int size = WideCharToMultiByte(CP_UTF8, 0, wide[place], -1, nullptr, 0, nullptr, nullptr);
    std::string word(static_cast<std::size_t>(size), '\0');
    WideCharToMultiByte(CP_UTF8, 0, wide[place], -1, word.data(), size, nullptr, nullptr);
    words.emplace_back(word.c_str());
  }
  LocalFree(wide);
  return words;
}
#else
std::vector<std::string> command_line(int argc, char** argv) { return {argv + std::min(argc, 1), argv + argc}; }
#endif

}  // namespace cli
