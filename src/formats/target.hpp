// The runtime that a quantized model is made for.
#pragma once
#include <cstdint>
#include <string>

namespace torshq {

// Any but torshq is a set of constraints, under which the model that torshq evaluates is the one that the runtime
// computes from the exported file, in the forms that it runs fast. docs/targets.md lists them.
enum class Target : std::uint8_t { torshq, onnxruntime, openvino, tensorrt };
const char* target_name(Target target);
Target parse_target(const std::string& name);

}  // namespace torshq
