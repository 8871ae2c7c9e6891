#include <doctest/doctest.h>

#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/scratch.hpp"

namespace torshq::detail {
namespace {

// Installed for its lifetime.
struct CountingAllocator : Pinned {
  CountingAllocator() {
    set_allocator({[this](std::size_t bytes, std::size_t /*alignment*/) -> void* {
                     if (exhausted) return nullptr;
                     ++calls;
                     owed += bytes;
                     return std::malloc(bytes);
                   },
                   [this](void* memory, std::size_t bytes) {
                     owed -= bytes;
                     std::free(memory);
                   }});
  }
  ~CountingAllocator() { set_allocator({}); }

  int calls = 0;
  std::size_t owed = 0;
  bool exhausted = false;
};

bool is_aligned(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory) % kAlignment == 0; }

TEST_CASE("host: memory is aligned, and goes back to the allocator that gave it") {
  void* before = host_allocate(5);
  const CountingAllocator allocator;
  void* during = host_allocate(1000);
  CHECK((is_aligned(before) && is_aligned(during)));
  host_release(before);
  CHECK(allocator.owed >= 1000);
  set_allocator({});
  host_release(during);
  CHECK(allocator.owed == 0);
  CHECK(host_allocate(SIZE_MAX - 3) == nullptr);
}

TEST_CASE("host: half an allocator is refused") {
  CHECK_THROWS_WITH_AS(set_allocator({nullptr, [](void* /*memory*/, std::size_t /*bytes*/) {}}),
                       "set_allocator: give both allocate and release, or neither", Error);
}

TEST_CASE("host: warnings go to the sink while there is one") {
  std::string heard;
  set_log_sink([&](const std::string& message) { heard += message; });
  warn("first");
  set_log_sink(nullptr);
  warn("second");
  CHECK(heard == "first");
}

TEST_CASE("scratch: pieces do not overlap, and the same work allocates only the first time") {
  const CountingAllocator allocator;
  {
    Scratch scratch;
    const auto work = [&] {
      const Scratch::Frame frame(scratch);
      std::vector<char*> pieces;
      for (const std::int64_t bytes : {10, 100000, 1, 3000000, 70000}) {
        pieces.push_back(scratch.take<char>(bytes));
        std::memset(pieces.back(), static_cast<int>(pieces.size()), static_cast<std::size_t>(bytes));
      }
      for (std::size_t at = 0; at < pieces.size(); ++at)
        CHECK((is_aligned(pieces[at]) && *pieces[at] == static_cast<char>(at + 1)));
    };
    work();
    const int calls = allocator.calls;
    work();
    CHECK(allocator.calls == calls);
  }
  CHECK(allocator.owed == 0);
}

TEST_CASE("scratch: running out of memory is an error that leaves it usable") {
  CountingAllocator allocator;
  Scratch scratch;
  allocator.exhausted = true;
  CHECK_THROWS_WITH_AS(scratch.take<float>(1000000), "out of memory: a kernel needs 4.0 MB to work in", Error);
  allocator.exhausted = false;
  CHECK(scratch.take<float>(1000000) != nullptr);
}

}  // namespace
}  // namespace torshq::detail
