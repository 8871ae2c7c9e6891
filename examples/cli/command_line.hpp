// The program's arguments, in UTF-8 on every system.
#pragma once
#include <string>
#include <vector>

namespace cli {

// Without the program's name. On Windows it also makes paths and the console take UTF-8.
std::vector<std::string> command_line(int argc, char** argv);

}  // namespace cli
