// What the library asks of the program that hosts it: memory, and somewhere to put warnings and errors.
#pragma once
#include <cstddef>
#include <functional>
#include <string>

namespace torshq {

// The source of all tensor and scratch memory on the CPU. `allocate` returns null when it has none.
struct Allocator {
  std::function<void*(std::size_t bytes, std::size_t alignment)> allocate;
  std::function<void(void* memory, std::size_t bytes)> release;
};
// An empty Allocator restores the default. Memory always goes back to the allocator that gave it.
void set_allocator(Allocator allocator);

// Receives warnings. There is no sink by default: the library prints nothing unasked.
void set_log_sink(std::function<void(const std::string& message)> sink);

// Where the implementation is compiled without exceptions, this receives the message that an Error would have carried,
// perhaps on a worker thread. The call that failed cannot go on: the program aborts if the handler returns. Without a
// handler, the message goes to stderr first. With exceptions it is never called.
void set_error_handler(std::function<void(const std::string& message)> handler);

namespace detail {

inline constexpr std::size_t kAlignment = 64;

constexpr std::size_t aligned_size(std::size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Aligned to kAlignment. Null when there is no memory.
void* host_allocate(std::size_t bytes);
void host_release(void* memory) noexcept;

void warn(const std::string& message);
[[noreturn]] void stop_with_error(const std::string& message);

// Empty when the variable is not set.
std::string environment_variable(const char* name);

}  // namespace detail
}  // namespace torshq
