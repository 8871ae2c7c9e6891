// Prints the file that its argument names, and then that name, as the torshq program would find them.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "../../examples/cli/command_line.hpp"

int main(int argc, char** argv) {
  const std::filesystem::path path = cli::path_from(cli::command_line(argc, argv).at(0));
  std::cout << std::ifstream(path).rdbuf() << cli::name_of(path.filename());
  return 0;
}
