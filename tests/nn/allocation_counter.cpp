#include <cstdlib>
#include <new>

#include "base/host.hpp"
#include "nn/helpers.hpp"

namespace {
thread_local std::int64_t allocations = 0;
}  // namespace

// The forms for arrays call these.
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(std::size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

std::int64_t torshq::allocations_during(const std::function<void()>& action) {
  set_allocator({[](std::size_t bytes, std::size_t alignment) {
                   ++allocations;
                   return ::operator new (bytes, std::align_val_t{alignment});
                 },
                 [](void* memory, std::size_t) { ::operator delete (memory, std::align_val_t{detail::kAlignment}); }});
  const detail::AtExit restore([] { set_allocator({}); });
  const std::int64_t before = allocations;
  action();
  return allocations - before;
}
