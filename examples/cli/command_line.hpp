// The program's arguments and paths, which it holds in UTF-8 on every system.
#pragma once
#include <filesystem>
#include <string>
#include <vector>

namespace cli {

// Without the program's name. On Windows it also makes the console take UTF-8.
std::vector<std::string> command_line(int argc, char** argv);

// On Windows, the conversions of std::filesystem::path itself go through a code page.
std::filesystem::path path_from(const std::string& name);
std::string name_of(const std::filesystem::path& path);

}  // namespace cli
