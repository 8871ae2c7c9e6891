// Models and tensors, from the files that the command line names.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <torshq.hpp>
#include <vector>

#include "arguments.hpp"
#include "output.hpp"

namespace cli {

// The first operand, on --device. It applies --threads and --precision too.
std::shared_ptr<torshq::GraphModel> open_model(const Arguments& arguments, ProgressLog& progress);

// "f32 [batch, 3, 224, 224]"
std::string type_of(const torshq::ModelPort& value);

// The options that say how tensors become calls, after a command's own.
std::vector<Option> with_layout_options(std::vector<Option> own);
torshq::DataOptions data_options(const Arguments& arguments);
// Without --state, it has the state that the model declares.
torshq::DataOptions data_options(const Arguments& arguments, torshq::GraphModel& model);
// Each NAME=VALUE of an option, given once with commas or several times. The name is empty if there is no "=".
std::vector<std::pair<std::string, std::string>> pairs_of(const Arguments& arguments, const std::string& option);

enum class Labels { kept, dropped };
// A folder stands for its files of tensors, with numbers in their names in order: 2.npz before 10.npz.
torshq::Dataset read_data(const std::vector<std::string>& paths, torshq::GraphModel& model,
                          const torshq::DataOptions& options, Labels labels = Labels::kept);

// Random floats, and ones for the rest. A dynamic axis that `sizes` does not name is 1 if it is the first, else 128.
torshq::Tensors made_up_inputs(const torshq::GraphModel& model, const std::map<std::string, std::int64_t>& sizes);

}  // namespace cli
