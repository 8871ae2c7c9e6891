// Ctrl-C and its like end the program at once, unless a file is being written.
#pragma once
#include <functional>

namespace cli {

void handle_interrupts();

// An interrupt waits for its end, so that no temporary file is left behind.
void write_uninterrupted(const std::function<void()>& write);

}  // namespace cli
