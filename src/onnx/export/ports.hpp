// The names and the dynamic axes that SaveOnnxOptions gives a graph's inputs and outputs.
#pragma once
#include <cstddef>
#include <string>
#include <vector>

#include "onnx/export/trace.hpp"
#include "onnx/onnx.hpp"

namespace torshq::detail::onnx::exporting {

// Those given, or else `kind`, `kind`_1 and so on.
std::vector<std::string> port_names(const char* kind, const std::vector<std::string>& given, std::size_t count);
// Declares the options' axes dynamic, and gives them counted from the front.
AxisNames make_axes_dynamic(std::vector<ValueInfo>& inputs, const SaveOnnxOptions& options);
void require_distinct_ports(const GraphProto& graph);

}  // namespace torshq::detail::onnx::exporting
