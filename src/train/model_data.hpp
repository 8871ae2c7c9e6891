// Named tensors, such as those of files, as the calls of a loaded model.
#pragma once
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/graph_model.hpp"
#include "train/dataset.hpp"

namespace torshq {

// Tensors under the model's input names, and any labels under "target". Parts may differ in shape.
struct DataPart {
  std::string name;  // for messages
  TensorMap tensors;
};

struct DataOptions {
  // What the consecutive calls of a model with state are: each part's samples, or the parts.
  enum class Steps { automatic, samples, parts };

  std::optional<std::int64_t> batch_size = {};  // default: the one that the model fixes, or else 32
  // For an input's name or "target", the axis that holds the samples, or none. The other inputs follow. The name ""
  // stands for the first input with axes that is not state, and with none, for every input.
  std::map<std::string, std::optional<int>> sample_axes = {};
  std::vector<std::pair<std::string, std::string>> state = {};  // an output, and the input of the next call that it is
  Steps steps = Steps::automatic;
  std::optional<std::string> mask = {};  // the input that is 0 at padding; "" for none. Default: by its name
  // The outputs alone are wanted: any value is accepted, and without a batch size a part runs at once if it can.
  bool only_to_run = false;
};

// Checks the tensors against the model's inputs, and cuts each part into batches. An axis that it was not told is cut
// only if the model's names for its axes, or a trial run, show that it holds samples. Where an input has one axis more
// than the model takes, the first counts calls. State that the data lacks starts as zeros.
Dataset dataset_for(GraphModel& model, const std::vector<DataPart>& parts, const DataOptions& options = {});

std::int64_t count_samples(const Module& model, const Dataset& data);

// Every output for all of the data, on the CPU. Batches are joined along their sample axis. Calls that have none, or
// that carry state, are stacked along a new first axis, and the state itself is the last call's.
Tensors predict(Module& model, const Dataset& data);

}  // namespace torshq
