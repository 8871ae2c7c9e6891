// What analyze and quantize start from: a model, data and a metric, checked against each other.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <torshq.hpp>
#include <vector>

#include "arguments.hpp"
#include "model_file.hpp"
#include "output.hpp"

namespace cli {

struct Job {
  std::shared_ptr<torshq::GraphModel> model;
  torshq::Dataset data;
  std::optional<torshq::Dataset> calibration;
  torshq::Metric metric;
  std::optional<torshq::Recipe> recipe;
  std::int64_t samples;
  std::optional<torshq::Target> target = {};  // the recipe's too, if there is one
  NamedState state = {};

  const torshq::Dataset& calibration_data() const { return calibration ? *calibration : data; }
};

// A command's own options, among those that open_job() reads.
std::vector<Option> with_data_options(const std::vector<Option>& own);
Job open_job(const Arguments& arguments, ProgressLog& progress);

Json doubts_json(const std::vector<std::string>& doubts);
Json outputs_json(const std::vector<torshq::OutputScore>& outputs);

std::function<void(const torshq::Progress&)> reporter_to(ProgressLog& progress);
torshq::SensitivityOptions sensitivity_options(const Job& job, Format format, ProgressLog& progress);

}  // namespace cli
