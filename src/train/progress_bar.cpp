#include "train/progress_bar.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "base/error.hpp"

#if defined(_WIN32)
#include <io.h>
#elif __has_include(<unistd.h>)
#include <unistd.h>
#endif

namespace torshq::detail {
namespace {

bool standard_error_is_terminal() {
#if defined(TORSHQ_NO_FILES)
  return false;
#elif defined(_WIN32)
  return _isatty(2) != 0;
#elif __has_include(<unistd.h>)
  return isatty(2) != 0;
#else
  return false;
#endif
}

void write_to_terminal([[maybe_unused]] const std::string& line) {
#if !defined(TORSHQ_NO_FILES)
  std::fputs(line.c_str(), stderr);
  std::fflush(stderr);
#endif
}

double progress_clock() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

ProgressBar::ProgressBar(bool wanted, std::string label, std::int64_t done, std::int64_t total)
    : shown_(wanted && standard_error_is_terminal()),
      label_(std::move(label)),
      done_at_start_(done),
      total_(total),
      started_(shown_ ? progress_clock() : 0) {}

ProgressBar::~ProgressBar() {
  if (drawn_width_ > 0) write_to_terminal("\n");
}

bool ProgressBar::is_due(std::int64_t done) const {
  return shown_ && (done == total_ || drawn_width_ == 0 || progress_clock() - drawn_at_ >= 0.1);
}

// Shows the time left, and at the end the time taken.
void ProgressBar::draw(std::int64_t done, const std::string& note) {
  if (!shown_) return;
  drawn_at_ = progress_clock();
  double seconds = drawn_at_ - started_;
  if (done < total_) {
    seconds *=
        static_cast<double>(total_ - done) / static_cast<double>(std::max<std::int64_t>(1, done - done_at_start_));
  }
  std::string line = progress_line(label_, done, total_, seconds, note);
  drawn_width_ = std::max(drawn_width_, line.size());
  line.resize(drawn_width_, ' ');
  write_to_terminal('\r' + line);
}

std::string progress_line(const std::string& label, std::int64_t done, std::int64_t total, double seconds,
                          const std::string& note) {
  constexpr std::size_t kWidth = 20;
  const double fraction = done >= total ? 1 : static_cast<double>(done) / static_cast<double>(total);
  std::string bar(static_cast<std::size_t>(fraction * kWidth), '=');
  bar += '>';
  bar.resize(kWidth, ' ');
  const long long whole = std::llround(seconds);
  return text(label, " [", bar, "] ", done, '/', total, "  ", whole / 60, whole % 60 < 10 ? ":0" : ":", whole % 60,
              "  ", note);
}

}  // namespace torshq::detail
