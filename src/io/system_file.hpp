// The operating system's file calls, with one meaning on POSIX and on Windows. None reports an error itself: after one
// fails, last_error() has the cause.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>

#include "base/bytes.hpp"

namespace torshq::detail::system_file {

using Handle = std::intptr_t;
inline constexpr Handle kNoHandle = -1;

#ifdef _WIN32
inline constexpr const char* kSeparators = "/\\:";
#else
inline constexpr const char* kSeparators = "/";
#endif

enum class Kind { absent, regular, folder, stream };  // a stream is a pipe or a device

Kind kind_of(const std::string& path);
std::string last_error();

Handle open_to_read(const std::string& path);
// 0 when it is not known, as for a pipe.
std::uint64_t size_of(Handle handle);
// No bytes where it cannot be done. The mapping outlives the handle.
Bytes map(Handle handle, std::size_t size);
void release_pages(const Bytes& mapping);
// The count of bytes moved, which may be fewer than asked for, or -1.
std::int64_t read_some(Handle handle, void* data, std::size_t size);
std::int64_t write_some(Handle handle, const void* data, std::size_t size);

Handle open_stream_to_write(const std::string& path);
// The name that writing to `path` would really write to.
std::string follow_links(const std::string& path);
// Makes a new file in the folder of `target`, with its permissions. Fails if `target` is write-protected.
Handle create_beside(const std::string& target, std::string& name);
bool sync(Handle handle);
bool close(Handle handle);
bool replace(const std::string& target, const std::string& replacement);
void remove(const std::string& path);

// Up to and with the last separator; empty for a bare name.
inline std::string folder_of(const std::string& path) { return path.substr(0, path.find_last_of(kSeparators) + 1); }

inline std::string temporary_name(const std::string& target, std::uint64_t process, int attempt) {
  return text(folder_of(target), ".torshq-", process, "-", attempt, ".tmp");
}

}  // namespace torshq::detail::system_file
