#include "io/system_file.hpp"

#if !defined(TORSHQ_NO_FILES) && defined(_WIN32)
#pragma push_macro("NOMINMAX")
#undef NOMINMAX
#define NOMINMAX
#include <windows.h>
#pragma pop_macro("NOMINMAX")

#include <system_error>

namespace torshq::detail::system_file {
namespace {

HANDLE native(Handle handle) { return reinterpret_cast<HANDLE>(handle); }

DWORD transfer_size(std::size_t size) { return static_cast<DWORD>(size < (1U << 30U) ? size : 1U << 30U); }

std::wstring wide(const std::string& path) {
  std::wstring result(path.size(), L'\0');
  const int size = static_cast<int>(path.size());
  const int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path.data(), size, result.data(), size);
  if (length == 0) fail("the path ", excerpt(path), " is not UTF-8");
  result.resize(static_cast<std::size_t>(length));
  return result;
}

// Shared for deletion, so that the file can be replaced while it is mapped.
Handle open_handle(const std::string& path, DWORD access, DWORD disposition) {
  const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  const std::wstring name = wide(path);
  return reinterpret_cast<Handle>(
      CreateFileW(name.c_str(), access, sharing, nullptr, disposition, FILE_ATTRIBUTE_NORMAL, nullptr));
}

bool move_file(const std::wstring& from, const std::wstring& to) {
  return MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH) != 0;
}

}  // namespace

Kind kind_of(const std::string& path) {
  // Pipes, and NUL and its like, resolve into the device namespace. Merely opening a pipe would use it up.
  const std::wstring name = wide(path);
  wchar_t full[MAX_PATH] = {};
  GetFullPathNameW(name.c_str(), MAX_PATH, full, nullptr);
  if (std::wstring_view(full).substr(0, 4) == L"\\\\.\\") return Kind::stream;
  const DWORD attributes = GetFileAttributesW(name.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES) return Kind::absent;
  return (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? Kind::folder : Kind::regular;
}

std::string last_error() {
  const auto code = static_cast<int>(GetLastError());
  return std::system_category().message(code);
}

Handle open_to_read(const std::string& path) { return open_handle(path, GENERIC_READ, OPEN_EXISTING); }

std::uint64_t size_of(Handle handle) {
  LARGE_INTEGER size{};
  const bool known = GetFileType(native(handle)) == FILE_TYPE_DISK && GetFileSizeEx(native(handle), &size) != 0;
  return known ? static_cast<std::uint64_t>(size.QuadPart) : 0;
}

Bytes map(Handle handle, std::size_t size) {
  HANDLE mapping = CreateFileMappingW(native(handle), nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (mapping == nullptr) return {};
  void* const first = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size);
  CloseHandle(mapping);
  if (first == nullptr) return {};
  const std::shared_ptr<void> owner(first, [](void* view) { UnmapViewOfFile(view); });
  return {static_cast<const std::uint8_t*>(first), size, owner, true};
}

// Unlocking pages that are not locked takes them out of the working set.
void release_pages(const Bytes& mapping) { VirtualUnlock(const_cast<std::uint8_t*>(mapping.data), mapping.size); }

std::int64_t read_some(Handle handle, void* data, std::size_t size) {
  DWORD count = 0;
  if (ReadFile(native(handle), data, transfer_size(size), &count, nullptr) != 0) return count;
  return GetLastError() == ERROR_BROKEN_PIPE ? 0 : -1;
}

std::int64_t write_some(Handle handle, const void* data, std::size_t size) {
  DWORD count = 0;
  return WriteFile(native(handle), data, transfer_size(size), &count, nullptr) != 0 ? std::int64_t{count} : -1;
}

Handle open_stream_to_write(const std::string& path) { return open_handle(path, GENERIC_WRITE, OPEN_EXISTING); }

std::string follow_links(const std::string& path) {
  constexpr DWORD kLongestPath = 32768;
  std::wstring name(kLongestPath, L'\0');
  const Handle handle = open_handle(path, 0, OPEN_EXISTING);
  if (handle == kNoHandle) return path;
  const DWORD length = GetFinalPathNameByHandleW(native(handle), name.data(), kLongestPath, 0);
  close(handle);
  if (length == 0 || length >= kLongestPath) return path;
  std::string result(std::size_t{length} * 3, '\0');
  const int size = WideCharToMultiByte(CP_UTF8, 0, name.data(), static_cast<int>(length), result.data(),
                                       static_cast<int>(result.size()), nullptr, nullptr);
  return result.substr(0, static_cast<std::size_t>(size));
}

Handle create_beside(const std::string& target, std::string& name) {
  const DWORD attributes = GetFileAttributesW(wide(target).c_str());
  if (attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_READONLY) != 0) {
    SetLastError(ERROR_ACCESS_DENIED);
    return kNoHandle;
  }
  for (int attempt = 0;; ++attempt) {
    name = temporary_name(target, GetCurrentProcessId(), attempt);
    const Handle handle = open_handle(name, GENERIC_WRITE, CREATE_NEW);
    if (handle != kNoHandle || GetLastError() != ERROR_FILE_EXISTS) return handle;
  }
}

bool sync(Handle handle) { return FlushFileBuffers(native(handle)) != 0; }

bool close(Handle handle) { return CloseHandle(native(handle)) != 0; }

bool replace(const std::string& target, const std::string& replacement) {
  const std::wstring old_name = wide(target);
  const std::wstring new_name = wide(replacement);
  const std::wstring aside = new_name + L"." + std::to_wstring(GetTickCount()) + L".old";
  if (move_file(new_name, old_name)) return true;
  // A mapped file cannot be overwritten, but it can be moved out of the way.
  if (!move_file(old_name, aside)) return false;
  const bool moved = move_file(new_name, old_name);
  const DWORD cause = GetLastError();
  if (moved) {
    DeleteFileW(aside.c_str());
  } else {
    move_file(aside, old_name);
  }
  SetLastError(cause);
  return moved;
}

void remove(const std::string& path) { DeleteFileW(wide(path).c_str()); }

}  // namespace torshq::detail::system_file
#endif
