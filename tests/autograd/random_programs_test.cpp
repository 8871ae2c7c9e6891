// Random programs of ops, views, assigns, reads and backward passes give the same bits in every mode.
#include <doctest/doctest.h>

#include <cmath>
#include <optional>
#include <string>

#include "all_ops.hpp"
#include "base/half.hpp"
#include "base/host.hpp"
#include "support/devices.hpp"

namespace torshq {
namespace {

using testing::test_device;

// Its choices depend on the seed and on shapes alone, so it is the same program in every mode.
class RandomProgram {
 public:
  // With `switches_mode`, each step picks its own.
  RandomProgram(std::uint64_t seed, bool switches_mode) : seed_(seed), switches_mode_(switches_mode) {}

  // Each round has the same structure and other numbers, so that later ones replay cached plans.
  std::vector<std::uint32_t> run() {
    manual_seed(seed_);
    for (const Shape& shape : {Shape{2, 4, 3, width_}, Shape{width_, 4}, Shape{4, width_}, Shape{4}}) {
      parameters_.push_back(parameter(randn(shape, device_)));
    }
    for (round_ = 0; round_ < 3; ++round_) {
      choices_ = 0;
      held_ = parameters_;
      for (int count = 0; count < 40; ++count) {
        const auto mode = static_cast<Mode>(below(3));
        const ModeScope scope(switches_mode_ ? mode : current_mode());
        step();
      }
      tape_.reset();
      while (!held_.empty()) {
        if (below(3) == 0) read(held_.back());
        held_.pop_back();
      }
    }
    for (const Tensor& each : parameters_) read(each);
    return seen_;
  }

 private:
  std::int64_t below(std::int64_t count) {
    return static_cast<std::int64_t>(detail::mix_bits(seed_, choices_++) % static_cast<std::uint64_t>(count));
  }
  std::size_t place_in(const Tensors& list) {
    return static_cast<std::size_t>(below(static_cast<std::int64_t>(list.size())));
  }
  int axis_of(const Tensor& x) { return static_cast<int>(below(x.rank())); }
  float number() { return static_cast<float>(below(9) - 4 + round_) / 4; }
  Tensor fresh(const Shape& shape) { return randn(shape, device_); }
  // Mostly the newest, which makes chains.
  Tensor pick() { return below(2) == 0 ? held_.back() : held_[place_in(held_)]; }
  Tensor shaped(const Shape& shape) {
    const std::size_t first = place_in(held_);
    for (std::size_t offset = 0; offset < held_.size(); ++offset) {
      const Tensor& candidate = held_[(first + offset) % held_.size()];
      if (candidate.numel() == shape.numel()) return candidate.shape() == shape ? candidate : reshape(candidate, shape);
    }
    return fresh(shape);
  }

  void read(const Tensor& x) {
    for (const float value : x.to_vector())
      seen_.push_back(std::isnan(value) ? ~0U : detail::bit_cast<std::uint32_t>(value));
  }

  void step() {
    const Tensor x = pick();
    switch (below(20)) {
      case 0: return read(x);
      case 1: return below(3) == 0 ? drain() : read(sum(x));
      case 2:
      case 3: return assign_something();
      case 4: return differentiate(x);
      case 5:
      case 6:
      case 7:
      case 8: return hold(view_of(x), x);
      case 9:
      case 10: return hold(layer_on(x), x);
      case 11:
      case 12: return hold(reduction_of(x), x);
      case 13: return hold(rearranged(x), x);
      case 14:
      case 15:
      case 16: return hold(combined(x), x);
      default: return hold(function_of(x), x);
    }
  }

  // Dropping an operand is what lets the graph fuse it away, or write over it.
  void hold(const Tensor& result, const Tensor& operand) {
    if (result.numel() > 300 * width_) return;
    if (below(3) != 0 && held_.size() > 2 && held_.back().is_same(operand)) held_.pop_back();
    if (held_.size() > 6) held_.erase(held_.begin() + static_cast<std::ptrdiff_t>(place_in(held_)));
    held_.push_back(result.rank() == 0 ? unsqueeze(result, 0) : result);
  }

  void assign_something() {
    Tensor target = parameters_[place_in(parameters_)];
    const std::int64_t kind = below(4);
    const Tensor other = shaped(target.shape());
    const NoGradScope unrecorded;
    if (kind == 0) return target.assign(other);
    if (kind == 1) return target.assign(target * 0.5 + tanh(other));
    if (kind == 2) return target.assign(target - reshape(transpose(target, 0, -1), target.shape()) * 0.5);
    target.assign(slice_update(target, narrow(other, -1, 0, 2), -1, 1));
  }

  void differentiate(const Tensor& x) {
    if (!tape_) return static_cast<void>(tape_.emplace());
    const Tensor loss = mean(tanh(x)) + mean(parameters_[0]);
    tape_->backward(loss, below(4) == 0 ? BackwardPath::closures : BackwardPath::graph);
    tape_.reset();
    for (Tensor& each : parameters_) {
      const std::optional<Tensor> gradient = each.grad();
      if (gradient) each.assign(each - tanh(*gradient) * number());
      if (below(2) == 0) each.clear_grad();
    }
  }

  Tensor view_of(const Tensor& x) {
    const int axis = axis_of(x);
    switch (below(6)) {
      case 0: return transpose(x, axis, axis_of(x));
      case 1: return slice(x, axis, below(x.size(axis)), x.size(axis), 2);
      case 2: return select(x, axis, below(x.size(axis)));
      case 3: return x.rank() < 4 ? expand(x, detail::joined({2}, x.shape())) : flatten(x, 1);
      case 4: return reshape(x, {x.size(-1), -1});
      default: return x.detach();
    }
  }

  Tensor function_of(const Tensor& x) {
    switch (below(10)) {
      case 0: return relu(x);
      case 1: return gelu(x);
      case 2: return silu(x);
      case 3: return x * number();
      case 4: return x + number();
      case 5: return clamp(x, -1, 0.5);
      case 6: return dropout(x, 0.25F, true);
      case 7: return x.to(below(2) == 0 ? DType::bf16 : DType::i32).to(DType::f32);
      case 8: return checkpoint([](const Tensor& inner) { return dropout(sin(inner), 0.5F, true) * inner; }, x);
      default: return contiguous(x);
    }
  }

  Tensor combined(const Tensor& x) {
    const Tensor other = shaped(below(3) == 0 ? Shape{x.size(-1)} : x.shape());
    switch (below(5)) {
      case 0: return x + other;
      case 1: return other + x;
      case 2: return x * tanh(other);
      case 3: return maximum(x, other);
      default: return where(x > other, x, -other);
    }
  }

  Tensor reduction_of(const Tensor& x) {
    const int axis = axis_of(x);
    switch (below(6)) {
      case 0: return sum(x, axis);
      case 1: return x - mean(x, axis, true);
      case 2: return x - amax(x, axis, true);
      case 3: {
        const Tensor spread = sum(abs(x), axis, true);
        return spread + variance(x, axis_of(x), true);
      }
      case 4: return x * tanh(mean(x));
      default: return softmax(x, axis);
    }
  }

  Tensor rearranged(const Tensor& x) {
    const int axis = axis_of(x);
    switch (below(5)) {
      case 0: return concat({x, shaped(x.shape())}, axis);
      case 1: return gather(x, axis, argmax(x, axis, true));
      case 2: return pad(x, {1, 2});
      case 3: return cumsum(x, axis);
      default:
        return slice_update(x, narrow(x, axis, 0, 1) * 2, axis, index_tensor({round_ % x.size(axis)}, {}, device_));
    }
  }

  // A product, then any of the stages that its epilogue can take in.
  Tensor layer_on(const Tensor& x) {
    const Tensor bias = below(2) == 0 ? shaped({4}) : Tensor();
    Tensor y = x.rank() == 4 ? conv2d(x, shaped({4, x.size(1), 3, 2}) * 0.25, bias, 1, 1)
                             : linear(reshape(x, {-1, x.size(-1)}), shaped({4, x.size(-1)}), bias);
    if (below(4) == 0) held_.push_back(y);
    if (below(3) == 0) y = y + shaped(y.rank() == 4 ? Shape{4, 1, 1} : Shape{4});
    if (below(2) == 0) {
      const bool training = below(2) == 0 && y.numel() > 4;
      y = batch_norm(y, parameters_[3].detach(), running_variance_, shaped({4}), {}, training);
    }
    if (below(6) == 0) y = transpose(y, 0, -1);
    if (below(3) == 0) y = shaped(y.shape()) + y;
    while (below(2) == 0) y = below(2) == 0 ? relu(y) : function_of(y);
    return y.rank() == 4 && y.size(2) > 1 && y.size(3) > 1 && below(2) == 0 ? max_pool2d(y, 2) : y;
  }

  std::uint64_t seed_;
  bool switches_mode_;
  // Kernels work in blocks, within which writing over an input would go unnoticed.
  std::int64_t width_ = seed_ % 3 == 0 ? 130 : 6;
  std::uint64_t choices_ = 0;
  std::int64_t round_ = 0;
  Device device_ = test_device();
  Tensor running_variance_ = ones({4}, device_);
  Tensors parameters_, held_;
  std::optional<Tape> tape_;
  std::vector<std::uint32_t> seen_;
};

std::vector<std::uint32_t> run_program(std::uint64_t seed, Mode mode, bool switches_mode = false) {
  const ModeScope scope(mode);
  return RandomProgram(seed, switches_mode).run();
}

TEST_CASE("random programs give the same bits in every mode") {
  const std::string asked = detail::environment_variable("TORSHQ_TEST_PROGRAMS");
  const std::uint64_t programs = !asked.empty() ? std::stoull(asked) : test_device().is_cuda() ? 4 : 150;
  for (std::uint64_t seed = 0; seed < programs; ++seed) {
    INFO("seed ", seed);
    const std::vector<std::uint32_t> eager = run_program(seed, Mode::eager);
    CHECK((run_program(seed, Mode::deferred) == eager));
    CHECK((run_program(seed, Mode::checked, seed % 4 != 0) == eager));
  }
}

}  // namespace
}  // namespace torshq
