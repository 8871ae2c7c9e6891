// Under TORSHQ_NO_FILES every call fails, and says why.
#include "io/system_file.hpp"

#ifdef TORSHQ_NO_FILES
namespace torshq::detail::system_file {

Kind kind_of(const std::string&) { return Kind::absent; }
std::string last_error() { return "this program was built with TORSHQ_NO_FILES"; }
Handle open_to_read(const std::string&) { return kNoHandle; }
std::uint64_t size_of(Handle) { return 0; }
Bytes map(Handle, std::size_t) { return {}; }
void release_pages(const Bytes&) {}
std::int64_t read_some(Handle, void*, std::size_t) { return -1; }
std::int64_t write_some(Handle, const void*, std::size_t) { return -1; }
Handle open_stream_to_write(const std::string&) { return kNoHandle; }
std::string follow_links(const std::string& path) { return path; }
Handle create_beside(const std::string&, std::string&) { return kNoHandle; }
bool sync(Handle) { return false; }
bool close(Handle) { return false; }
bool replace(const std::string&, const std::string&) { return false; }
void remove(const std::string&) {}

}  // namespace torshq::detail::system_file
#endif
