// Choosing scales and zero points from the values that a tensor takes.
#pragma once
#include <cstdint>
#include <memory>
#include <vector>

#include "formats/qparams.hpp"
#include "formats/scheme.hpp"
#include "tensor/tensor.hpp"

namespace torshq {

struct ObserverConfig {
  Scheme scheme = Scheme::per_tensor_affine();
  Range range = Range::min_max;
  int axis = 0;  // of the channels. Groups run along the last axis, and then every other axis is a channel
  int calibration_batches = 1;
  float percentile = 99.99F;
  float momentum = 0.01F;  // moving_average: the n-th batch has weight max(1 / n, momentum)
};

// Its memory does not grow with the data. Its state follows the tensors from device to device, and is read only when
// asked for. A copy goes its own way.
class Observer {
 public:
  explicit Observer(const ObserverConfig& config = {});
  Observer(const Observer& other);
  Observer& operator=(const Observer& other);
  ~Observer();

  void observe(const Tensor& x);
  // As if this one had seen the other's batches too. Moving averages are weighted by count().
  void merge(const Observer& other);

  const ObserverConfig& config() const;
  bool is_calibrated() const;
  std::int64_t count() const;       // finite values seen
  std::int64_t non_finite() const;  // values left out
  QParams qparams() const;          // throws until is_calibrated()

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torshq
