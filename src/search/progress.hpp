// Tells a callback, a terminal or both how far a long job is.
#pragma once
#include <cstddef>
#include <functional>
#include <optional>

#include "search/sensitivity.hpp"
#include "train/progress_bar.hpp"

namespace torshq::detail {

class ProgressReporter {
 public:
  ProgressReporter(bool bar, std::function<void(const Progress&)> callback)
      : wants_bar_(bar), callback_(std::move(callback)) {}

  // A stage ends when `done` reaches `total`.
  void report(const char* stage, std::size_t done, std::size_t total) {
    const Progress progress{stage, static_cast<std::int64_t>(done), static_cast<std::int64_t>(total)};
    if (callback_) callback_(progress);
    if (!bar_) bar_.emplace(wants_bar_, stage, progress.done, progress.total);
    if (bar_->is_due(progress.done)) bar_->draw(progress.done, "");
    if (done == total) bar_.reset();
  }

  // The same batches, which report as they are read. The reporter must outlive them, and be told of the end.
  Dataset reading(const char* stage, const Dataset& data) {
    return data.with_progress([this, stage](std::size_t batch, std::size_t batches) { report(stage, batch, batches); });
  }

 private:
  bool wants_bar_;
  std::function<void(const Progress&)> callback_;
  std::optional<ProgressBar> bar_;
};

}  // namespace torshq::detail
