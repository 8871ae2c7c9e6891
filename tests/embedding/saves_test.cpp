#include <sys/resource.h>

#include <csignal>

#include "embedding/child_process.hpp"
#include "embedding/job.hpp"
#include "io/file.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

using Save = detail::FunctionRef<void(const std::string& path)>;

// A write past the limit raises SIGXFSZ. If that returns, the write fails as on a full disk.
ChildOutcome save_with_room_for(std::size_t room, void (*on_limit)(int), Save save, const std::string& path) {
  return in_child([&] {
    const rlimit limit{room, room};
    if (std::signal(SIGXFSZ, on_limit) == SIG_ERR || setrlimit(RLIMIT_FSIZE, &limit) != 0) return 2;
    save(path);
    return 0;
  });
}

void check_all_or_nothing(const std::string& name, Save save) {
  INFO(name);
  const TemporaryFolder folder;
  const std::string path = folder / name;
  save(path);
  const std::size_t size = detail::read_file(path).size();
  detail::write_file(path, "the old file");
  for (const std::size_t room : {std::size_t{0}, size - 1}) {
    check_child_threw(save_with_room_for(room, SIG_IGN, save, path), "cannot write " + path);
    CHECK(detail::read_file(path) == "the old file");
    CHECK(folder.file_count() == 1);
  }
  const auto die = [](int /*signal*/) { std::raise(SIGKILL); };
  CHECK(save_with_room_for(size / 2, die, save, path).ending == ended_by(SIGKILL));
  CHECK(detail::read_file(path) == "the old file");
  save(path);
  CHECK(detail::read_file(path).size() == size);
}

TEST_CASE("every kind of save leaves the old file whole when the disk fills or the process is killed") {
  const TemporaryFolder folder;
  Job job(folder / "job.safetensors");
  job.run_all();
  const detail::AtExit restore([threads = num_threads()] { set_num_threads(threads); });
  set_num_threads(1);  // for the thread sanitizer
  const Tensors inputs = job.data[0].inputs;
  const Adam optimizer(job.trained->parameters(), 0.01F);
  const SearchReport report =
      quantize_model(job.trained, job.data, Metric::divergence(), Budget().max_drop(1), {{{Precision{}}}}).report;
  using Path = const std::string&;

  for (const char* name : {"tensors.safetensors", "tensors.npz", "tensors.npy"}) {
    check_all_or_nothing(name, [&](Path path) { save_tensors(path, {{"x", inputs[0]}}); });
  }
  check_all_or_nothing("checkpoint.safetensors", [&](Path path) { save_checkpoint(path, *job.trained, optimizer); });
  check_all_or_nothing("trainable.safetensors", [&](Path path) { job.calibrated->save(path); });
  check_all_or_nothing("converted.safetensors", [&](Path path) { job.tuned->save(path); });
  check_all_or_nothing("recipe.json", [&](Path path) { job.recipe.save(path); });
  check_all_or_nothing("sensitivity.json", [&](Path path) { job.sensitivity.save(path); });
  check_all_or_nothing("search.html", [&](Path path) { report.save(path); });
  check_all_or_nothing("search.txt", [&](Path path) { report.save(path); });
  check_all_or_nothing("model.onnx", [&](Path path) { save_onnx(path, *job.tuned, inputs); });
}

}  // namespace
}  // namespace torshq::testing
