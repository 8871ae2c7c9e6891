// What a dataset knows about its tensors besides their values.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "train/dataset.hpp"

namespace torshq::detail {

struct PortLink {
  PortId output, input;
};

struct DataRoles {
  std::optional<SampleAxes> axes;  // empty: untold
  std::optional<PortId> mask;
  bool finds_mask = true;  // by its name, unless `mask` is told
  bool mask_marks_padding = false;
  std::vector<PortLink> state;
};

struct DatasetAccess {
  static const DataRoles& roles(const Dataset& data);
  // Warns, once for the data, if it cuts tensors along their first axis only because it was told no other.
  static void warn_if_first_axis_is_cut(const Dataset& data, const std::string& reason);
};

}  // namespace torshq::detail
