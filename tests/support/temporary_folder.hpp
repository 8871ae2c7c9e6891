// A folder for the files of one test, removed with all that it holds.
#pragma once
#include <filesystem>
#include <string>

#include "base/scoped.hpp"

namespace torshq::testing {

class TemporaryFolder : detail::Pinned {
 public:
  TemporaryFolder() {
    int attempt = 0;
    do {
      folder_ = std::filesystem::temp_directory_path() / ("torshq-test-" + std::to_string(attempt++));
    } while (!std::filesystem::create_directory(folder_));
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::string operator/(const std::string& name) const { return (folder_ / name).string(); }
  auto file_count() const { return std::distance(std::filesystem::directory_iterator(folder_), {}); }

 private:
  std::filesystem::path folder_;
};

}  // namespace torshq::testing
