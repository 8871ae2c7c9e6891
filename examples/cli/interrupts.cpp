#include "interrupts.hpp"

#include <atomic>
#include <csignal>

namespace cli {
namespace {

// The handler may run on any thread. Each side sets its own and then reads the other's, so one of them always acts.
std::atomic<int> writers{0}, waiting_signal{0};

// By the signal itself, which tells a shell to stop its loop too.
void end_if_interrupted() {
  const int number = waiting_signal;
  if (number == 0) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void on_signal(int number) {
  std::signal(number, on_signal);  // some systems reset it
  waiting_signal = number;
  if (writers == 0) end_if_interrupted();
}

void handle(int number) {
  if (std::signal(number, on_signal) == SIG_IGN) std::signal(number, SIG_IGN);  // as under nohup
}

}  // namespace

void handle_interrupts() {
  handle(SIGINT);
  handle(SIGTERM);
#ifdef SIGHUP
  handle(SIGHUP);
#endif
}

void write_uninterrupted(const std::function<void()>& write) {
  struct Release {
    ~Release() {
      if (--writers == 0) end_if_interrupted();
    }
  } const release;
  if (writers++ == 0) end_if_interrupted();
  write();
}

}  // namespace cli
