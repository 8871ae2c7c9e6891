#include "quant/qat/distillation.hpp"

#include <cmath>

#include "autograd/tape.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/pointwise.hpp"

namespace torshq {
namespace detail {
namespace {

Tensor teacher_output(Module& teacher, const Batch& batch, Device device) {
  const NoGradScope unrecorded;
  const TrainingOverride in_eval(false);
  return teacher(Batch{batch.inputs, {}}.to(teacher.device()).inputs).to(device);
}

Tensor teacher_mismatch(const Tensor& output, const Tensor& taught, const DistillationOptions& options) {
  if (output.shape() != taught.shape()) {
    fail("distillation_loss: the output has shape ", output.shape(), ", but the teacher's has ", taught.shape());
  }
  if (options.match == DistillationOptions::Match::values) return mse_loss(output, taught);
  const float heat = options.temperature;
  const Tensor divergence = kl_div(log_softmax(output / heat), softmax(taught / heat), Reduction::mean);
  return divergence * (heat * heat * static_cast<float>(output.size(-1)));
}

}  // namespace
}  // namespace detail

Loss distillation_loss(std::shared_ptr<Module> teacher, const DistillationOptions& options) {
  if (teacher == nullptr) detail::fail("distillation_loss: the teacher is null");
  if (!(options.temperature > 0) || !std::isfinite(options.temperature)) {
    detail::fail("distillation_loss: the temperature must be positive, not ", options.temperature);
  }
  if (!(options.weight >= 0 && options.weight <= 1)) {
    detail::fail("distillation_loss: the weight must be from 0 to 1, not ", options.weight);
  }
  return [teacher = std::move(teacher), options](const Tensor& output, const Batch& batch) {
    const Tensor mismatch =
        detail::teacher_mismatch(output, detail::teacher_output(*teacher, batch, output.device()), options);
    return options.task ? (*options.task)(output, batch) * (1 - options.weight) + mismatch * options.weight : mismatch;
  };
}

}  // namespace torshq
