// Tensors as integer codes, and the rounding that training sees in their place.
#pragma once
#include <memory>

#include "quant/observe/observer.hpp"

namespace torshq {
namespace detail {
class PlacedQParams;
}  // namespace detail

// clamp(round_half_even(x / scale) + zero_point, qmin, qmax): u8, or i8 if qmin is negative. NaN takes the zero point.
Tensor quantize(const Tensor& x, const QParams& qparams);
// (code - zero_point) * scale, as f32.
Tensor dequantize(const Tensor& codes, const QParams& qparams);

// Quantizes and dequantizes, on the input's device. NaN stays NaN. The gradient passes straight through where the
// unclamped code lies within [qmin, qmax].
class FakeQuantize {
 public:
  explicit FakeQuantize(const QParams& qparams);
  static FakeQuantize from_observer(const Observer& observer);

  Tensor operator()(const Tensor& x) const;
  const QParams& qparams() const;

 private:
  std::shared_ptr<const detail::PlacedQParams> placed_;
};

// The same with scales that are trained (learned step size). Their gradient is divided by sqrt(n * qmax), for n values
// to a scale. A step's sign is ignored, so one that crosses zero does no harm.
class LearnedFakeQuantize {
 public:
  explicit LearnedFakeQuantize(const QParams& initial, Device device = Device::cpu());

  Tensor operator()(const Tensor& x) const;
  const Tensor& step() const { return step_; }  // the parameter to give an optimizer: one element for each scale
  QParams qparams() const;                      // with the steps of this moment

 private:
  std::shared_ptr<const detail::PlacedQParams> placed_;
  Tensor step_;
};

}  // namespace torshq
