// The commands.
#pragma once
#include "arguments.hpp"

namespace cli {

Command info_command();
Command run_command();
Command analyze_command();
Command quantize_command();
Command compile_command();
Command bench_command();

}  // namespace cli
