#include "base/host.hpp"

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "base/error.hpp"

namespace torshq {
namespace detail {
namespace {

// A callback that the host has installed. Replaced ones are kept: memory may still be owed to them, and readers then
// need no lock.
template <class Hook>
struct InstalledHook {
  Hook hook;
  const InstalledHook* earlier;
};

template <class Hook>
void install_hook(std::atomic<const InstalledHook<Hook>*>& latest, Hook hook) {
  auto* installed = new InstalledHook<Hook>{std::move(hook), latest.load()};
  while (!latest.compare_exchange_weak(installed->earlier, installed)) {
  }
}

std::atomic<const InstalledHook<Allocator>*> latest_allocator{nullptr};
using MessageHook = InstalledHook<std::function<void(const std::string&)>>;
std::atomic<const MessageHook*> latest_log_sink{nullptr}, latest_error_handler{nullptr};

// Lies just before the memory that host_allocate returns.
struct HostBlockHeader {
  const Allocator* allocator;  // null: malloc
  void* start;
  std::size_t bytes;
};

// Faulting a large tensor in by small pages takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  if (bytes < 2 * kHugePage) return;
  const std::size_t skipped = (kHugePage - reinterpret_cast<std::uintptr_t>(start) % kHugePage) % kHugePage;
  madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

void* host_allocate(std::size_t bytes) {
  if (bytes > SIZE_MAX / 2) return nullptr;
  const auto* installed = latest_allocator.load(std::memory_order_acquire);
  const Allocator* allocator = installed != nullptr && installed->hook.allocate ? &installed->hook : nullptr;
  const std::size_t total = aligned_size(bytes) + 2 * kAlignment;
  void* start = allocator != nullptr ? allocator->allocate(total, kAlignment) : std::malloc(total);
  if (start == nullptr) return nullptr;
  if (allocator == nullptr) prefer_huge_pages(start, total);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  std::byte* memory = static_cast<std::byte*>(start) + (aligned_size(address + sizeof(HostBlockHeader)) - address);
  new (memory - sizeof(HostBlockHeader)) HostBlockHeader{allocator, start, total};
  return memory;
}

void host_release(void* memory) noexcept {
  if (memory == nullptr) return;
  const HostBlockHeader header = static_cast<HostBlockHeader*>(memory)[-1];
  if (header.allocator != nullptr) {
    header.allocator->release(header.start, header.bytes);
  } else {
    std::free(header.start);
  }
}

void warn(const std::string& message) {
  const auto* sink = latest_log_sink.load(std::memory_order_acquire);
  if (sink != nullptr && sink->hook) sink->hook(message);
}

void stop_with_error(const std::string& message) {
  const auto* handler = latest_error_handler.load(std::memory_order_acquire);
  if (handler != nullptr && handler->hook) {
    handler->hook(message);
  } else {
    std::fprintf(stderr, "torshq: %s\n", message.c_str());
  }
  std::abort();
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace detail

void set_allocator(Allocator allocator) {
  if (!allocator.allocate != !allocator.release) {
    detail::fail("set_allocator: give both allocate and release, or neither");
  }
  detail::install_hook(detail::latest_allocator, std::move(allocator));
}

void set_log_sink(std::function<void(const std::string& message)> sink) {
  detail::install_hook(detail::latest_log_sink, std::move(sink));
}

void set_error_handler(std::function<void(const std::string& message)> handler) {
  detail::install_hook(detail::latest_error_handler, std::move(handler));
}

}  // namespace torshq
