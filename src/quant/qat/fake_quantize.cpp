#include "quant/qat/fake_quantize.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/blocks.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/lock.hpp"
#include "quant/layer_index.hpp"

namespace torshq {
namespace detail {

// Checked parameters, with their tensors on each device where they have been used.
class PlacedQParams {
 public:
  PlacedQParams(const char* op, const QParams& qparams) : op_(op), qparams_(qparams) {
    check_codes();
    if (qparams.scale.empty() || qparams.scale.size() != qparams.zero_point.size()) {
      fail(op, ": there are ", qparams.scale.size(), " scales and ", qparams.zero_point.size(),
           " zero points; there must be as many of each, and at least one");
    }
    for (std::size_t index = 0; index < qparams.scale.size(); ++index) check_pair(index);
    for (const std::int64_t extent : qparams.block) {
      if (extent < 0) fail(op, ": the block ", qparams.block, " has a negative extent");
    }
  }

  const QParams& qparams() const { return qparams_; }
  CodeRange codes() const {
    return {static_cast<float>(qparams_.qmin), static_cast<float>(qparams_.qmax), true, 0, qparams_.binary};
  }

  Blocks blocks_of(const Tensor& x) const {
    const Shape& shape = value_of(x, op_).shape();
    if (!qparams_.block.empty() && qparams_.block.rank() != shape.rank()) {
      fail(op_, ": the block ", qparams_.block, " does not have the rank of x, whose shape is ", shape);
    }
    // A capture must know of the extents that the scales or a reshape depend on.
    const bool splits = std::any_of(qparams_.block.begin(), qparams_.block.end(), [](auto size) { return size > 1; });
    for (int axis = 0; axis < qparams_.block.rank(); ++axis) {
      if (splits || qparams_.block[axis] != 0) static_cast<void>(x.size(axis));
    }
    const Blocks blocks(shape, qparams_.block);
    if (static_cast<std::size_t>(blocks.count()) != qparams_.scale.size()) {
      fail(op_, ": x of shape ", shape, " has ", blocks.count(), " blocks of ", qparams_.block, ", but there are ",
           qparams_.scale.size(), " scales");
    }
    return blocks;
  }

  Grid grid(Device device, const Blocks& blocks) const {
    const Grid flat = flat_grid(device);
    const Layout layout = Layout::dense(blocks.grid_shape());
    return {as_tensor(value_of(flat.scale).viewed(layout)), as_tensor(value_of(flat.zero).viewed(layout))};
  }

  Tensor apply(const Op& op, const Tensor& x) const {
    const Blocks blocks = blocks_of(x);
    const Grid placed = grid(x.device(), blocks);
    return blocks.join(apply_one(op, {blocks.split(x), placed.scale, placed.zero}));
  }

 private:
  void check_codes() const {
    const std::int32_t qmin = qparams_.qmin;
    const std::int32_t qmax = qparams_.qmax;
    if (qmin >= qmax || qmin < -128 || qmax > (qmin < 0 ? 127 : 255) || qmax < 1) {
      fail(op_, ": codes from ", qmin, " to ", qmax, " are not a range within u8 or i8 that reaches 1");
    }
    if (qparams_.binary && (qmin != -1 || qmax != 1))
      fail(op_, ": binary codes are -1 and 1, not ", qmin, " and ", qmax);
  }

  void check_pair(std::size_t index) const {
    const float scale = qparams_.scale[index];
    const std::int32_t zero = qparams_.zero_point[index];
    if (!(scale > 0) || !std::isfinite(scale) || !std::isfinite(1 / scale)) {
      fail(op_, ": scale ", index, " is ", scale, "; it must be positive, and it and its inverse finite");
    }
    if (zero < qparams_.qmin || zero > qparams_.qmax || (qparams_.binary && zero != 0)) {
      fail(op_, ": zero point ", index, " is ", zero, ", which is not the code of 0 among ", qparams_.qmin, " to ",
           qparams_.qmax);
    }
  }

  Grid flat_grid(Device device) const {
    const GraphLock locked(lock_);
    for (const Grid& known : grids_) {
      if (known.scale.device() == device) return known;
    }
    const Shape shape = {static_cast<std::int64_t>(qparams_.scale.size())};
    const std::vector<float> zeros(qparams_.zero_point.begin(), qparams_.zero_point.end());
    DeviceState& home = device_state(device);
    return grids_.emplace_back(Grid{as_tensor(uploaded(qparams_.scale.data(), shape, DType::f32, home)),
                                    as_tensor(uploaded(zeros.data(), shape, DType::f32, home))});
  }

  const char* op_;
  QParams qparams_;
  mutable GraphMutex lock_;
  mutable std::vector<Grid> grids_;
};

namespace {

Tensor positive_step(const Tensor& step) { return clamp_min(abs(step), std::numeric_limits<float>::min()); }

}  // namespace
}  // namespace detail

Tensor quantize(const Tensor& x, const QParams& qparams) {
  const detail::PlacedQParams placed("quantize", qparams);
  detail::QuantizeOp op;
  op.codes = placed.codes();
  return placed.apply(op, x);
}

Tensor dequantize(const Tensor& codes, const QParams& qparams) {
  return detail::PlacedQParams("dequantize", qparams).apply(detail::DequantizeOp(), codes);
}

FakeQuantize::FakeQuantize(const QParams& qparams)
    : placed_(std::make_shared<detail::PlacedQParams>("FakeQuantize", qparams)) {}

// A channel's scale serves tensors of any size, not only of the size that was observed.
FakeQuantize FakeQuantize::from_observer(const Observer& observer) {
  QParams qparams = observer.qparams();
  const ObserverConfig& config = observer.config();
  const int rank = qparams.block.rank();
  qparams.block = detail::Blocks::block_of(config.scheme, rank, config.axis < 0 ? config.axis + rank : config.axis);
  return FakeQuantize(qparams);
}

const QParams& FakeQuantize::qparams() const { return placed_->qparams(); }

Tensor FakeQuantize::operator()(const Tensor& x) const {
  detail::FakeQuantizeOp op;
  op.codes = placed_->codes();
  return placed_->apply(op, x);
}

LearnedFakeQuantize::LearnedFakeQuantize(const QParams& initial, Device device)
    : placed_(std::make_shared<detail::PlacedQParams>("LearnedFakeQuantize", initial)),
      step_(parameter(tensor(initial.scale, {static_cast<std::int64_t>(initial.scale.size())}, device))) {}

Tensor LearnedFakeQuantize::operator()(const Tensor& x) const {
  const detail::Blocks blocks = placed_->blocks_of(x);
  const Tensor step = step_.device() == x.device() ? step_ : step_.to(x.device());
  const detail::Grid grid{reshape(detail::positive_step(step), blocks.grid_shape()),
                          placed_->grid(x.device(), blocks).zero};
  return blocks.join(
      detail::fake_quantized(blocks.split(x), grid, placed_->codes(), detail::FakeQuantizeOp::Gradient::learned));
}

QParams LearnedFakeQuantize::qparams() const {
  const detail::AsideScope aside;
  QParams current = placed_->qparams();
  current.scale = detail::positive_step(step_).to_vector();
  return current;
}

}  // namespace torshq
