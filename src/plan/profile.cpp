#include "plan/profile.hpp"

#include <algorithm>
#include <chrono>

#include "base/error.hpp"
#include "plan/queue.hpp"

namespace torshq {
namespace detail {
namespace {

class ProfiledSteps final : public Executable {
 public:
  ProfiledSteps(Backend& backend, Draft draft) : backend_(backend), draft_(std::move(draft)) {}

  void run(Launch& launch) override {
    for (const DraftStep& step : draft_.steps) {
      ++launch.steps_started;
      profile_step(backend_, step, launch);
    }
  }

 private:
  Backend& backend_;
  Draft draft_;
};

}  // namespace

std::string describe_kernel(const Kernel& kernel, const Shape& result) {
  const auto* map = std::get_if<Map>(&kernel);
  if (map != nullptr && map->reduced != 1) return text("reduce ", Shape{map->outer, map->reduced, map->inner});
  return text(kernel_name(kernel), " ", result);
}

void profile_kernel(Backend& backend, const std::string& ops, const std::string& kernel, FunctionRef<void()> execute) {
  backend.synchronize();
  const auto start = std::chrono::steady_clock::now();
  execute();
  backend.synchronize();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  std::vector<Profiler::Row>& rows = *graph_thread().profile;
  auto row = std::find_if(rows.begin(), rows.end(),
                          [&](const Profiler::Row& known) { return known.kernel == kernel && known.ops == ops; });
  if (row == rows.end()) row = rows.insert(row, {ops, kernel});
  ++row->calls;
  row->milliseconds += time.count();
}

void profile_step(Backend& backend, const DraftStep& step, const Launch& launch) {
  profile_kernel(backend, step.describe_ops(), describe_kernel(step.kernel, step.result_shape()),
                 [&] { execute_step(backend, step, launch); });
}

std::unique_ptr<Executable> profiled_executable(Backend& backend, Draft draft) {
  return std::make_unique<ProfiledSteps>(backend, std::move(draft));
}

}  // namespace detail

Profiler::Profiler() : outer_(std::exchange(detail::graph_thread().profile, &rows_)) {}
Profiler::~Profiler() { detail::graph_thread().profile = outer_; }

std::vector<Profiler::Row> Profiler::rows() const {
  std::vector<Row> sorted = rows_;
  std::sort(sorted.begin(), sorted.end(), [](const Row& a, const Row& b) { return a.milliseconds > b.milliseconds; });
  return sorted;
}

std::string Profiler::str() const {
  const auto right = [](const std::string& cell, std::size_t width) {
    return std::string(width - std::min(width, cell.size()), ' ') + cell;
  };
  double total = 0;
  for (const Row& row : rows_) total += row.milliseconds;
  std::string table = "        ms   share   calls  kernel: ops\n";
  for (const Row& row : rows()) {
    table += right(detail::fixed(row.milliseconds, 3), 10) +
             right(detail::fixed(total > 0 ? 100 * row.milliseconds / total : 0, 1) + "%", 8) +
             right(detail::text(row.calls), 8) + "  " + row.kernel + ": " + row.ops + "\n";
  }
  return table + right(detail::fixed(total, 3), 10) + "  in all\n";
}

}  // namespace torshq
