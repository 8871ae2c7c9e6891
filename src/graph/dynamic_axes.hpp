// Capturing a function so that the graph is right at every size that it accepts.
//
// Most ops carry a dynamic axis by themselves. But C++ reads an extent as a plain number, and may do anything with it.
// A read that stays the same at other sizes becomes a guard. Where one varies, a rule is proposed for each attribute
// that follows it, the function is run at every size of a range and compared, and a guard refuses all other sizes.
#pragma once
#include "graph/capture.hpp"

namespace torshq::detail {

struct CaptureRequest {
  SaveModelOptions options;
  // Then the axes that the options leave out vary too, where they can, and one that cannot vary is no error.
  bool opens_all_axes = false;
  std::int64_t most_sizes = 16384;  // that are checked, unless the options give the ranges
};

// With its ports. The function must not read its inputs' values. Errors come from fail_on_input(), and each limit on
// the sizes is a warning.
Graph capture_for_any_size(CapturedFunction function, const std::vector<ValueType>& examples, Device device,
                           const CaptureRequest& request);

// Throws unless `given` is empty or has a name for each, and for a name that stands twice.
void rename_ports(Graph& graph, const SaveModelOptions& options);

}  // namespace torshq::detail
