// A progress bar on standard error. Unless it is asked for and that is a terminal, it writes nothing.
#pragma once
#include <cstdint>
#include <string>

#include "base/scoped.hpp"

namespace torshq::detail {

class ProgressBar : Pinned {
 public:
  ProgressBar(bool wanted, std::string label, std::int64_t done, std::int64_t total);
  ~ProgressBar();  // leaves the last line standing

  // Whether draw() would show something new: at most ten times a second, and at the end.
  bool is_due(std::int64_t done) const;
  void draw(std::int64_t done, const std::string& note);

 private:
  bool shown_;
  std::string label_;
  std::int64_t done_at_start_, total_;
  double started_, drawn_at_ = 0;
  std::size_t drawn_width_ = 0;
};

// "label [=====>    ] 12/40  0:07  note"
std::string progress_line(const std::string& label, std::int64_t done, std::int64_t total, double seconds,
                          const std::string& note);

}  // namespace torshq::detail
