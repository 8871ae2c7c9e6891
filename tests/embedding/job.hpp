// The whole job, as small as it can be, in steps.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "torshq.hpp"

namespace torshq::testing {

std::shared_ptr<Module> tiny_network();  // takes [n, 1, 4, 4]; always with the same weights
Dataset tiny_data();
std::shared_ptr<QuantizedModel> converted(std::shared_ptr<Module> model, const Tensor& input,
                                          const Recipe& recipe = {});
std::string bits_of(const Tensor& tensor);
std::string bits_of(const Module& model);  // with its mode and the names of its parameters

struct Job {
  // A step that throws can be run again.
  struct Step {
    std::string name;
    void (*run)(Job& job);
    bool all_or_nothing = false;  // a throw leaves bits() as they were
    bool is_extra = false;        // beyond the core of the job
  };
  static std::vector<Step> steps();

  explicit Job(std::string file);
  Job& run_all();
  std::string bits() const;  // of all that the steps have made

  std::string path;
  Dataset data = tiny_data();
  std::shared_ptr<Module> trained;
  std::shared_ptr<QuantizedModel> calibrated, tuned;
  std::shared_ptr<QuantizedModel> loaded = std::make_shared<QuantizedModel>(tiny_network());
  SensitivityResults sensitivity;
  Recipe recipe;
  std::vector<float> output, runner_output, onnx_output;
  TensorMap tensors;
};

}  // namespace torshq::testing
