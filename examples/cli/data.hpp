// Models and tensors, from the files that the command line names.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <torshq.hpp>

#include "arguments.hpp"
#include "output.hpp"

namespace cli {

// The first operand, on --device. It applies --threads too.
std::shared_ptr<torshq::GraphModel> open_model(const Arguments& arguments, ProgressLog& progress);

// "f32 [batch, 3, 224, 224]"
std::string type_of(const torshq::ModelPort& value);

// A file's tensors in the order of the model's inputs, checked against what those declare.
class Samples {
 public:
  Samples(const std::string& path, const torshq::GraphModel& model);

  const torshq::Batch& all() const { return all_; }
  bool fit_at_once() const { return !fixed_batch_ || *fixed_batch_ == all_.samples(); }
  void require_numbers() const;  // no NaN, which would spoil every score
  // Along the first axis. Without a size it is the one that the model fixes, or else 32.
  torshq::Dataset batches(std::optional<std::int64_t> size) const;

 private:
  std::string path_;
  torshq::Batch all_;
  std::vector<std::string> names_;
  std::optional<std::int64_t> fixed_batch_;
};

// Random floats, and ones for the rest. A dynamic axis that `sizes` does not name is 1 if it is the first, else 128.
torshq::Tensors made_up_inputs(const torshq::GraphModel& model, const std::map<std::string, std::int64_t>& sizes);

}  // namespace cli
