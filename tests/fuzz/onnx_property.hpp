// What must hold for any bytes at all that are given as an ONNX model.
#pragma once
#include "fuzz/io_properties.hpp"
#include "fuzz/small_inputs.hpp"
#include "onnx/onnx.hpp"
#include "onnx/proto/proto.hpp"
#include "plan/modes.hpp"

namespace torshq::detail::properties {

// What is parsed is written and parsed again unchanged. It is then refused with an Error, or loads and gives each of
// its outputs. Those are not computed, since a valid model may ask for any amount of work.
inline Verdict onnx_model(const Bytes& input) {
  const auto parsed = unless_refused([&] { return onnx::parse(input); });
  if (!parsed) return Verdict::refused;
  const std::string written = onnx::serialize(*parsed);
  if (onnx::serialize(onnx::parse(bytes_of(written))) != written) return Verdict::broken;
  const auto complete = unless_refused([&] {
    const auto model = load_onnx(input.data, input.size);
    const ModeScope deferred(Mode::deferred);
    std::size_t defined = 0;
    for (const Tensor& output : model->call(small_inputs_for(*model))) defined += output.defined() ? 1U : 0U;
    return defined == model->outputs().size();
  });
  return complete ? read_if(*complete) : Verdict::refused;
}

}  // namespace torshq::detail::properties
