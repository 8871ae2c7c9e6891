// Reading whole files, and replacing them atomically. Paths are UTF-8. Errors name the file and the cause.
// Under TORSHQ_NO_FILES the implementation makes no file call, and whatever here would open a file throws.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

namespace torshq::detail {

// Maps the file, read-only, where it is large and the platform can; otherwise reads it, so pipes work too. Replacing or
// deleting a mapped file is safe. Writing into it is not.
Bytes map_file(const std::string& path);
// Stops counting a mapped file's pages as this process's memory. They come back when read. Other bytes are left alone.
void release_mapped_pages(const Bytes& file);
// A private copy.
std::string read_file(const std::string& path);

// Writes beside `path`, under another name. Until commit() has returned, whatever happens, `path` is as it was.
class AtomicFile final : public ByteSink {
 public:
  explicit AtomicFile(std::string path);
  ~AtomicFile() override;  // removes what was not committed
  void write(const void* data, std::size_t size) override;
  void commit();

 private:
  void flush();
  void write_through(std::string_view bytes);
  void discard();
  [[noreturn]] void give_up();

  std::string path_;
  std::string target_;     // path_, with links followed
  std::string temporary_;  // empty when there is none to remove
  std::intptr_t handle_ = -1;
  std::string buffer_;
};

void write_file(const std::string& path, std::string_view bytes);  // through an AtomicFile

// In lower case, with the dot; empty when there is none.
std::string file_extension(const std::string& path);
// Throws if the extension is that of a known format other than `own`, such as ".onnx".
void require_extension_of(const char* own, const std::string& path);

// The file that `relative`, a name read from the file at `path`, stands for. Throws if it leads out of that file's
// folder. Symbolic links are followed wherever they lead, as model caches are made of them.
std::string file_beside(const std::string& path, const std::string& relative);

}  // namespace torshq::detail
