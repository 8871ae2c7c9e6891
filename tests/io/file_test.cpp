#include "io/file.hpp"

#include "io/helpers.hpp"
#include "support/temporary_folder.hpp"

#if defined(__unix__) && !defined(__EMSCRIPTEN__)
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#define TORSHQ_TEST_PROCESSES
#endif

namespace torshq::detail {
namespace {

namespace fs = std::filesystem;
using testing::TemporaryFolder;

TEST_CASE("a file holds what was written, in pieces of any size") {
  const TemporaryFolder folder;
  std::string whole;
  AtomicFile file(folder / "a");
  for (const std::size_t size : {0U, 1U, 65'535U, 2U, 65'536U, 200'000U, 3U}) {
    const std::string piece(size, static_cast<char>('a' + size % 23));
    file.put(piece);
    whole += piece;
  }
  CHECK_FALSE(fs::exists(folder / "a"));
  file.commit();
  CHECK((read_file(folder / "a") == whole));
  CHECK(folder.file_count() == 1);
  write_file(folder / "a", "");
  CHECK(map_file(folder / "a").size == 0);
}

TEST_CASE("a save that is abandoned leaves the old file and nothing else") {
  const TemporaryFolder folder;
  write_file(folder / "a", "old");
  AtomicFile(folder / "a").put(std::string(100'000, 'x'));
  CHECK(read_file(folder / "a") == "old");
  CHECK(folder.file_count() == 1);
}

TEST_CASE("two saves to one path do not mix") {
  const TemporaryFolder folder;
  AtomicFile first(folder / "a");
  first.put("first");
  write_file(folder / "a", "second, and longer");
  first.commit();
  CHECK(read_file(folder / "a") == "first");
}

TEST_CASE("a mapped file can be replaced and deleted") {
  const TemporaryFolder folder;
  const std::string old(3'000'000, 'o');
  write_file(folder / "a", old);
  const Bytes mapped = map_file(folder / "a");
  write_file(folder / "a", "new");
  CHECK(read_file(folder / "a") == "new");
  fs::remove(folder / "a");
  CHECK((mapped.view() == old));
}

TEST_CASE("a path that cannot be used is named, with the cause") {
  const TemporaryFolder folder;
  check_refused([&] { map_file(folder / "absent"); }, {"cannot read " + folder / "absent" + ": "});
  check_refused([&] { write_file(folder / "absent/a", "x"); }, {"cannot write " + folder / "absent/a" + ": "});
  check_refused([&] { map_file(folder / "."); }, {"it is a folder"});
  check_refused([&] { write_file(folder / ".", "x"); }, {"it is a folder"});
  check_refused([&] { write_file(folder / "a" + std::string("\0b", 2), "x"); }, {"not a file name"});
  check_refused([] { read_file(""); }, {"not a file name"});
  CHECK(folder.file_count() == 0);
}

TEST_CASE("a name read from a file cannot lead out of that file's folder") {
  CHECK(file_beside("models/index.json", "parts\\a..b") == "models/parts/a..b");
  CHECK(file_beside("index.json", "a") == "a");
  for (const char* name : {"", "..", "../a", "a/../../b", "..\\a", "/a", "\\\\host\\a", "C:a"}) {
    check_refused([&] { file_beside("models/index.json", name); }, {"models/index.json", "not a file inside"});
  }
  CHECK(file_extension("a.b/c.tar.NPZ") == ".npz");
  CHECK(file_extension("a.npz/c").empty());
}

#ifdef TORSHQ_TEST_PROCESSES
TEST_CASE("a save that is killed at any point leaves the old file whole") {
  const TemporaryFolder folder;
  write_file(folder / "a", "old");
  for (int pieces = 0; pieces < 4; ++pieces) {
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      AtomicFile file(folder / "a");
      for (int piece = 0; piece < pieces; ++piece) file.put(std::string(50'000, 'x'));
      kill(getpid(), SIGKILL);
    }
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    CHECK(WTERMSIG(status) == SIGKILL);
    CHECK(read_file(folder / "a") == "old");
  }
  write_file(folder / "a", "new");
  CHECK(read_file(folder / "a") == "new");
}

// A limit on file size makes write() come up short and then fail, as a full disk does.
template <class Action>
bool fails_with_room_for(rlim_t room, const Action& action) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit limited{room, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &limited);
  const AtExit restore([&] {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  });
  return !properties::unless_refused([&] { return action(), true; });
}

TEST_CASE("a save that runs out of room leaves the old file whole, and cannot be committed afterwards") {
  const TemporaryFolder folder;
  write_file(folder / "a", "old");
  for (const rlim_t room : {0U, 10U, 65'536U, 100'000U, 100'009U}) {
    AtomicFile file(folder / "a");
    CHECK(fails_with_room_for(room, [&] {
      file.put(std::string(100'000, 'x'));
      file.put("0123456789");
      file.commit();
    }));
    CHECK(folder.file_count() == 1);
    check_refused([&] { file.commit(); }, {folder / "a", "a write has failed"});
    CHECK(read_file(folder / "a") == "old");
  }
}

TEST_CASE("a save keeps the file's permissions and the links that lead to it") {
  const TemporaryFolder folder;
  fs::create_symlink("target", folder / "link");
  write_file(folder / "link", "made through the link");
  const fs::perms permissions = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_write;
  fs::permissions(folder / "target", permissions);
  write_file(folder / "link", "new");
  CHECK(fs::is_symlink(folder / "link"));
  CHECK(read_file(folder / "target") == "new");
  CHECK(fs::status(folder / "target").permissions() == permissions);
  fs::create_symlink("loop", folder / "loop");
  check_refused([&] { write_file(folder / "loop", "x"); }, {"cannot write"});
}

TEST_CASE("a pipe is written and read, not replaced") {
  const TemporaryFolder folder;
  const std::string sent(300'000, 'p');
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    write_file(folder / "pipe", sent);
    _exit(0);
  }
  CHECK((map_file(folder / "pipe").view() == sent));
  waitpid(child, nullptr, 0);
  CHECK(fs::is_fifo(folder / "pipe"));
}
#endif

}  // namespace
}  // namespace torshq::detail
