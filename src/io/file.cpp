#include "io/file.hpp"

#include <algorithm>

#include "io/system_file.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kSmallestMappedFile = std::size_t{1} << 20U;
constexpr std::size_t kFileBufferSize = std::size_t{1} << 16U;

[[noreturn]] void fail_on_file(const char* action, const std::string& path) {
  const std::string cause = system_file::last_error();
  fail("cannot ", action, " ", path, ": ", cause);
}

system_file::Kind checked_file_kind(const char* action, const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    fail("cannot ", action, " ", excerpt(path), ": that is not a file name");
  }
  const system_file::Kind kind = system_file::kind_of(path);
  if (kind == system_file::Kind::folder) fail("cannot ", action, " ", path, ": it is a folder, not a file");
  return kind;
}

Bytes read_to_end(system_file::Handle handle, std::uint64_t expected, const std::string& path) {
  const ErrorSubject subject(path);
  std::uint8_t* writable = nullptr;
  Bytes bytes =
      allocate_bytes(expected == 0 ? kFileBufferSize : expected + 1, writable);  // the last read finds the end
  for (std::size_t filled = 0;;) {
    if (filled == bytes.size) bytes = resized_bytes(bytes, std::uint64_t{2} * filled, writable);
    const std::int64_t count = system_file::read_some(handle, writable + filled, bytes.size - filled);
    if (count < 0) fail_on_file("read", path);
    if (count == 0) return bytes.slice(0, filled, "the file");
    filled += static_cast<std::size_t>(count);
  }
}

Bytes contents_of_file(const std::string& path, bool may_map) {
  checked_file_kind("read", path);
  const system_file::Handle handle = system_file::open_to_read(path);
  if (handle == system_file::kNoHandle) fail_on_file("read", path);
  const AtExit closing([handle] { system_file::close(handle); });
  const std::uint64_t size = system_file::size_of(handle);
  if (may_map && size >= kSmallestMappedFile && size <= SIZE_MAX / 2) {
    Bytes mapped = system_file::map(handle, static_cast<std::size_t>(size));
    if (mapped.data != nullptr) return mapped;
  }
  return read_to_end(handle, size, path);
}

}  // namespace

Bytes map_file(const std::string& path) { return contents_of_file(path, true); }

void release_mapped_pages(const Bytes& file) {
  if (file.mapped) system_file::release_pages(file);
}

std::string read_file(const std::string& path) { return std::string(contents_of_file(path, false).view()); }

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  // Renaming over /dev/null or a pipe would destroy it, and there is nothing in it to protect.
  if (checked_file_kind("write", path_) == system_file::Kind::stream) {
    handle_ = system_file::open_stream_to_write(path_);
  } else {
    target_ = system_file::follow_links(path_);
    handle_ = system_file::create_beside(target_, temporary_);
  }
  if (handle_ == system_file::kNoHandle) fail_on_file("write", path_);
}

AtomicFile::~AtomicFile() { discard(); }

void AtomicFile::discard() {
  if (handle_ != system_file::kNoHandle) system_file::close(std::exchange(handle_, system_file::kNoHandle));
  if (!temporary_.empty()) system_file::remove(temporary_);
  temporary_.clear();
}

void AtomicFile::give_up() {
  const AtExit discarding([this] { discard(); });
  fail_on_file("write", path_);
}

void AtomicFile::write(const void* data, std::size_t size) {
  if (buffer_.size() + size > kFileBufferSize) flush();
  if (size > kFileBufferSize) {
    write_through({static_cast<const char*>(data), size});
  } else {
    buffer_.append(static_cast<const char*>(data), size);
  }
}

void AtomicFile::flush() {
  if (handle_ == system_file::kNoHandle) fail("cannot write ", path_, ": it was committed, or a write has failed");
  write_through(buffer_);
  buffer_.clear();
}

void AtomicFile::write_through(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::int64_t count = system_file::write_some(handle_, bytes.data(), bytes.size());
    if (count <= 0) give_up();
    bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

void AtomicFile::commit() {
  flush();
  const bool replacing = !temporary_.empty();
  if (replacing && !system_file::sync(handle_)) give_up();
  if (!system_file::close(std::exchange(handle_, system_file::kNoHandle))) give_up();
  if (replacing && !system_file::replace(target_, temporary_)) give_up();
  temporary_.clear();
}

void write_file(const std::string& path, std::string_view bytes) {
  AtomicFile file(path);
  file.put(bytes);
  file.commit();
}

std::string file_extension(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  const bool in_name = dot != std::string::npos && dot >= system_file::folder_of(path).size();
  return in_name ? lower_case(path.substr(dot)) : "";
}

void require_extension_of(const char* own, const std::string& path) {
  constexpr std::string_view kFormats =
      " .safetensors .onnx .ort .gguf .ggml .tflite .pt .pth .pte .pkl .npy .npz .h5 .keras .pb .mlmodel .mlpackage"
      " .engine .plan .xml .json .html .zip .gz .c .h ";
  const std::string extension = file_extension(path);
  if (extension == own || kFormats.find(' ' + extension + ' ') == std::string_view::npos) return;
  const char* advice = extension == ".onnx"          ? ", or use save_onnx()"
                       : extension == ".safetensors" ? ", or use save_model()"
                                                     : "";
  fail("cannot write ", path, ": its extension names another format; end the name in ", own, advice);
}

std::string file_beside(const std::string& path, const std::string& relative) {
  // By the rules of every platform, so that a file means the same everywhere.
  std::string name = relative;
  std::replace(name.begin(), name.end(), '\\', '/');
  const bool odd = name.empty() || name.find_first_of(std::string_view(":\0", 2)) != std::string::npos;
  if (odd || name[0] == '/' || ("/" + name + "/").find("/../") != std::string::npos) {
    fail(path, ": it refers to ", excerpt(relative), ", which is not a file inside its folder");
  }
  return system_file::folder_of(path) + name;
}

}  // namespace torshq::detail
