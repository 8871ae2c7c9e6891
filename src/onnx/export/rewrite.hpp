// Writes a loaded model as the graph that it came from, so that its loops and its shape arithmetic stay as they were.
#pragma once
#include "onnx/export/qdq.hpp"
#include "onnx/onnx.hpp"
#include "quant/quantized_model.hpp"

namespace torshq::detail::onnx::exporting {

// With the present weights: those of `quantized`, which wraps `loaded`, unless it is null.
ModelProto rewritten_model(const OnnxModel& loaded, QuantizedModel* quantized, Findings& widened);

// Brings the model's own ops to kOpset, unless they are later already.
void raise_opset(ModelProto& model);

}  // namespace torshq::detail::onnx::exporting
