// Finding which axes of a loaded model's inputs hold samples, so that no other axis is ever cut.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "train/model_data.hpp"

namespace torshq::detail {

struct SampleLayout {
  std::vector<std::optional<int>> axes;     // of each input
  std::size_t lead = 0;                     // the input that the others follow
  std::optional<std::int64_t> fixed_batch;  // if the model fixes it
  std::string doubt;                        // why no axis is taken for samples, though one might hold them

  std::optional<int> lead_axis() const { return axes[lead]; }
};

// `inputs` have the ranks that the model takes, and only state is undefined. It may run the model on a few samples.
SampleLayout find_sample_layout(GraphModel& model, const Tensors& inputs, const DataOptions& options);

bool is_carried_input(const DataOptions& options, const std::string& input);
Dataset with_state_of(const DataOptions& options, Dataset data);

}  // namespace torshq::detail
