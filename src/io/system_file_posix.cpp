#include "io/system_file.hpp"

#if !defined(TORSHQ_NO_FILES) && !defined(_WIN32)
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace torshq::detail::system_file {
namespace {

constexpr std::size_t kLargestTransfer = std::size_t{1} << 30U;

int descriptor(Handle handle) { return static_cast<int>(handle); }

template <class Call>
auto despite_signals(const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

Handle open_descriptor(const std::string& path, int flags, mode_t permissions = 0) {
  return despite_signals([&] { return ::open(path.c_str(), flags | O_CLOEXEC, permissions); });
}

}  // namespace

Kind kind_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return Kind::absent;
  return S_ISREG(status.st_mode) ? Kind::regular : S_ISDIR(status.st_mode) ? Kind::folder : Kind::stream;
}

std::string last_error() { return std::generic_category().message(errno); }

Handle open_to_read(const std::string& path) { return open_descriptor(path, O_RDONLY); }

std::uint64_t size_of(Handle handle) {
  struct stat status {};
  const bool known = ::fstat(descriptor(handle), &status) == 0 && S_ISREG(status.st_mode);
  return known ? static_cast<std::uint64_t>(status.st_size) : 0;
}

Bytes map(Handle handle, std::size_t size) {
  void* const first = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor(handle), 0);
  if (first == MAP_FAILED) return {};
  const std::shared_ptr<void> owner(first, [size](void* mapping) { ::munmap(mapping, size); });
  return {static_cast<const std::uint8_t*>(first), size, owner, true};
}

void release_pages([[maybe_unused]] const Bytes& mapping) {
#if defined(MADV_DONTNEED) && !defined(__EMSCRIPTEN__)  // there a mapping is a copy
  ::madvise(const_cast<std::uint8_t*>(mapping.data), mapping.size, MADV_DONTNEED);
#endif
}

std::int64_t read_some(Handle handle, void* data, std::size_t size) {
  return despite_signals([&] { return ::read(descriptor(handle), data, std::min(size, kLargestTransfer)); });
}

std::int64_t write_some(Handle handle, const void* data, std::size_t size) {
  return despite_signals([&] { return ::write(descriptor(handle), data, std::min(size, kLargestTransfer)); });
}

Handle open_stream_to_write(const std::string& path) { return open_descriptor(path, O_WRONLY); }

// Link by link, as realpath() fails when the last one leads to a file that is yet to be made.
std::string follow_links(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::string name = path;
  std::string link(4096, '\0');
  for (int count = 0; count < kMostLinks; ++count) {
    const ssize_t length = ::readlink(name.c_str(), link.data(), link.size());
    if (length <= 0) break;
    name = (link[0] == '/' ? "" : folder_of(name)) + link.substr(0, static_cast<std::size_t>(length));
  }
  return name;
}

Handle create_beside(const std::string& target, std::string& name) {
  struct stat old {};
  const bool exists = ::stat(target.c_str(), &old) == 0;
  if (exists ? ::access(target.c_str(), W_OK) != 0 : errno != ENOENT) return kNoHandle;
  const mode_t permissions = exists ? old.st_mode & 0777U : 0666U;
  for (int attempt = 0;; ++attempt) {
    name = temporary_name(target, static_cast<std::uint64_t>(::getpid()), attempt);
    const Handle handle = open_descriptor(name, O_WRONLY | O_CREAT | O_EXCL, permissions);
    if (handle != kNoHandle && exists) ::fchmod(descriptor(handle), permissions);  // undoes the umask
    if (handle != kNoHandle || errno != EEXIST) return handle;
  }
}

bool sync(Handle handle) {
#ifdef F_FULLFSYNC
  // On macOS fsync() leaves the data in the drive's cache. Some file systems refuse this, and have only that.
  if (despite_signals([&] { return ::fcntl(descriptor(handle), F_FULLFSYNC); }) == 0) return true;
  if (errno == EIO || errno == ENOSPC) return false;
#endif
  const int result = despite_signals([&] { return ::fsync(descriptor(handle)); });
  return result == 0 || errno == EINVAL || errno == ENOTSUP;  // some file systems have no such thing
}

bool close(Handle handle) { return ::close(descriptor(handle)) == 0 || errno == EINTR; }

bool replace(const std::string& target, const std::string& replacement) {
  const std::string folder_name = folder_of(target) + ".";
  if (std::rename(replacement.c_str(), target.c_str()) != 0) return false;
  // The new name survives a power cut only once its folder is on the disk. Either way one of the two files is whole.
  if (const Handle folder = open_to_read(folder_name); folder != kNoHandle) {
    sync(folder);
    close(folder);
  }
  return true;
}

void remove(const std::string& path) { ::unlink(path.c_str()); }

}  // namespace torshq::detail::system_file
#endif
