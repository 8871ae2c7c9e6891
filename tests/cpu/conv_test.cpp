#include "base/half.hpp"
#include "product_checks.hpp"

namespace {

using product_checks::Array;
using product_checks::dense;
using product_checks::Reference;
using torshq::Shape;
using torshq::detail::Conv;
using torshq::detail::Window;

struct Layer {
  Shape x;  // [n, h, w, c]
  std::int64_t outputs;
  Window window;
  int groups = 1;
  Shape weight_order = {0, 1, 2, 3};  // its axes in memory
  int extra_padding = 0;              // at the far ends

  std::int64_t extent(int axis) const {
    const std::int64_t room =
        x[1 + axis] + 2 * window.padding[axis] + extra_padding - window.dilation[axis] * (window.size[axis] - 1);
    return room < 1 ? 0 : (room - 1) / window.stride[axis] + 1;
  }
  Shape y() const { return {x[0], extent(0), extent(1), outputs}; }
  Shape weight_shape() const { return {outputs, x[3] / groups, window.size[0], window.size[1]}; }

  Array weight() const {
    Shape stored;
    for (const std::int64_t axis : weight_order) stored.push_back(weight_shape()[static_cast<int>(axis)]);
    const Array array = dense(stored, 2);
    return array.viewed(array.layout.permuted(torshq::detail::inverse_order(weight_order)));
  }

  Conv kernel(Conv::Pass pass = Conv::Pass::forward) const {
    Conv conv;
    conv.pass = pass;
    conv.window = window;
    conv.groups = groups;
    return conv;
  }

  std::string str() const {
    std::string text = x.str() + " by " + weight_shape().str() + " in order " + weight_order.str();
    for (const std::int32_t* pair : {window.stride, window.padding, window.dilation}) {
      text += " " + Shape{pair[0], pair[1]}.str();
    }
    return text;
  }
};

Window square(int size, int stride, int padding) { return {{size, size}, {stride, stride}, {padding, padding}}; }

// All three passes, from the definition.
struct Passes {
  explicit Passes(const Layer& tested) : layer(tested) {
    const Shape& shape = y.shape;
    const Window& window = layer.window;
    for (std::int64_t pixel = 0; pixel < shape[0] * shape[1] * shape[2]; ++pixel) {
      for (int tap = 0; tap < window.size[0] * window.size[1]; ++tap) {
        const int i = tap / window.size[1], j = tap % window.size[1];
        const std::int64_t row =
            pixel / shape[2] % shape[1] * window.stride[0] - window.padding[0] + i * window.dilation[0];
        const std::int64_t column = pixel % shape[2] * window.stride[1] - window.padding[1] + j * window.dilation[1];
        if (row < 0 || row >= layer.x[1] || column < 0 || column >= layer.x[2]) continue;
        add_tap(pixel, (pixel / shape[2] / shape[1] * layer.x[1] + row) * layer.x[2] + column, i, j);
      }
    }
  }

  void add_tap(std::int64_t y_pixel, std::int64_t x_pixel, int i, int j) {
    const Shape& strides = weight.layout.strides;
    const std::int64_t inputs = dw.shape[1], taps = dw.shape[2] * dw.shape[3], tap = i * dw.shape[3] + j;
    const std::int64_t input_step = strides[1];
    if (inputs == 0) return;  // there is no memory to point into
    for (std::int64_t output = 0; output < layer.outputs; ++output) {
      const std::int64_t y_at = y_pixel * layer.outputs + output;
      const std::int64_t x_at = x_pixel * layer.x[3] + output / (layer.outputs / layer.groups) * inputs;
      const float* filter = w_values.data() + output * strides[0] + i * strides[2] + j * strides[3];
      const float* pixel = x_values.data() + x_at;
      const double gradient = dy_values.data()[y_at];
      for (std::int64_t input = 0; input < inputs; ++input) {
        y.add(y_at, double{pixel[input]} * filter[input * input_step]);
        dx.add(x_at + input, gradient * filter[input * input_step]);
        dw.add((output * inputs + input) * taps + tap, gradient * pixel[input]);
      }
    }
  }

  const Layer& layer;
  Array x = dense(layer.x, 1), weight = layer.weight(), dy = dense(layer.y(), 3);
  std::vector<float> x_values = x.values(), w_values = weight.values(), dy_values = dy.values();
  Reference y{layer.y()}, dx{layer.x}, dw{layer.weight_shape()};
};

void check_conv(const Layer& layer) {
  INFO(layer.str());
  const Passes passes(layer);
  const auto check = [&](Conv::Pass pass, const Array& first, const Array& second, const Reference& reference) {
    INFO("pass ", static_cast<int>(pass));
    if (reference.shape.numel() > 0) product_checks::check_product(layer.kernel(pass), first, second, reference);
  };
  check(Conv::Pass::forward, passes.x, passes.weight, passes.y);
  check(Conv::Pass::input_gradient, passes.dy, passes.weight, passes.dx);
  check(Conv::Pass::weight_gradient, passes.dy, passes.x, passes.dw);
}

}  // namespace

TEST_CASE("conv pads with zeros, and does not flip its filter") {
  const Layer layer{{1, 1, 3, 1}, 1, {{1, 3}, {1, 1}, {0, 1}}};
  const Array x(layer.x, std::vector<float>{1, 2, 3}), weight(layer.weight_shape(), std::vector<float>{100, 10, 1});
  harness::for_each_isa([&] {
    CHECK(product_checks::product_of(layer.kernel(), x, weight, layer.y()) == std::vector<float>{12, 123, 230});
  });
}

TEST_CASE("conv is right for any window, groups and weight layout") {
  product_checks::Chooser choose(2);
  for (int trial = 0; trial < 150; ++trial) {
    const int groups = choose.among({1, 1, 2, 3, 19});
    const int inputs = groups == 19 ? 1 : choose.among({1, 2, 3, 8, 17});
    Layer layer{{choose.between(1, 2), choose.between(1, 9), choose.between(1, 10), groups * inputs},
                groups * (groups == 19 ? choose.among({1, 1, 2}) : choose.among({1, 3, 8, 18})),
                {},
                groups};
    for (const int axis : {0, 1}) {
      layer.window.size[axis] = choose.among({1, 2, 3, 3, 5});
      layer.window.stride[axis] = choose.among({1, 1, 2, 3, 4});
      layer.window.padding[axis] = choose.among({0, 1, 2, 4});
      layer.window.dilation[axis] = choose.among({1, 1, 2, 3});
    }
    layer.extra_padding = choose.among({0, 0, 1});
    if (trial % 3 == 1) layer.weight_order = {0, 2, 3, 1};
    if (trial % 6 == 2) layer.weight_order = {3, 1, 2, 0};
    check_conv(layer);
  }
}

TEST_CASE("conv keeps f32's precision on 3x3 windows with many channels") {
  check_conv({{3, 9, 7, 17}, 21, square(3, 1, 1)});
  check_conv({{1, 8, 7, 70}, 66, square(3, 1, 1)});
  check_conv({{1, 23, 26, 16}, 32, square(3, 1, 0), 1, {0, 2, 3, 1}});
  check_conv({{2, 6, 9, 36}, 32, {{3, 3}, {1, 1}, {3, 0}}, 2});
  check_conv({{1, 4, 301, 16}, 16, square(3, 1, 1)});
  check_conv({{44, 6, 8, 16}, 16, square(3, 1, 1)});
  check_conv({{1, 21, 18, 16}, 17, square(6, 2, 2)});  // each phase of its input's gradient is 3x3
}

TEST_CASE("conv is right for few input channels") {
  check_conv({{9, 15, 17, 1}, 32, square(3, 1, 1)});
  check_conv({{1, 41, 38, 3}, 20, square(7, 2, 3)});
  check_conv({{2, 16, 24, 3}, 70, square(8, 8, 0)});
}

TEST_CASE("conv is right for few output channels") {
  check_conv({{2, 19, 23, 32}, 1, square(3, 1, 1)});
  check_conv({{1, 9, 11, 96}, 4, square(3, 2, 1), 2});
  check_conv({{1, 21, 18, 3}, 64, square(7, 2, 3)});
}

TEST_CASE("conv is right for a 3x3 weight too large to keep transformed") {
  check_conv({{1, 2, 3, 340}, 330, square(3, 1, 14)});
}

TEST_CASE("conv is right for 1x1 windows") {
  check_conv({{2, 13, 15, 40}, 70, square(1, 1, 0)});
  check_conv({{1, 7, 9, 256}, 130, square(1, 2, 0)});
}

TEST_CASE("conv is right for depthwise filters") {
  check_conv({{2, 33, 35, 24}, 24, square(3, 1, 1), 24});
  check_conv({{1, 13, 12, 141}, 141, square(5, 2, 2), 141});
  check_conv({{2, 7, 7, 19}, 19, square(7, 1, 3), 19, {0, 2, 3, 1}});
  check_conv({{1, 6, 17, 16}, 16, square(5, 1, 0), 16});
  check_conv({{1, 9, 18, 40}, 40, {{2, 3}, {3, 2}, {4, 4}, {2, 1}}, 40, {0, 1, 2, 3}, 1});
  check_conv({{3, 1, 70, 33}, 33, {{1, 7}, {1, 1}, {0, 6}}, 33});
}

TEST_CASE("conv is right for deep windows and for long signals") {
  check_conv({{1, 9, 11, 128}, 70, square(3, 2, 1)});
  check_conv({{1, 1, 4500, 4}, 9, {{1, 5}, {1, 1}, {0, 4}, {1, 2}}});
}

TEST_CASE("conv over no images or no channels gives zeros") {
  check_conv({{0, 5, 4, 3}, 2, square(3, 1, 1)});
  check_conv({{2, 5, 4, 0}, 2, square(3, 1, 1)});
  check_conv({{2, 5, 4, 3}, 0, square(3, 1, 1)});
}

TEST_CASE("conv's epilogue is exact on every route") {
  for (const Layer& layer :
       {Layer{{2, 19, 21, 3}, 21, square(3, 1, 1)}, Layer{{2, 9, 11, 32}, 70, square(3, 1, 1), 2},
        Layer{{1, 9, 7, 70}, 70, square(3, 2, 1), 70}, Layer{{1, 9, 7, 130}, 82, square(3, 2, 1), 2},
        Layer{{1, 9, 7, 32}, 4, square(3, 1, 1), 2}}) {
    INFO(layer.str());
    product_checks::check_epilogue(layer.kernel(), dense(layer.x, 1), layer.weight(), layer.y());
  }
}

TEST_CASE("a weight of 16 bits gives the bits of its f32 value, on every route") {
  using torshq::DType;
  for (const Layer& layer : {Layer{{1, 19, 21, 3}, 21, square(3, 1, 1)}, Layer{{1, 9, 11, 40}, 70, square(3, 1, 1), 2},
                             Layer{{1, 9, 7, 70}, 70, square(3, 2, 1), 70}, Layer{{1, 5, 7, 130}, 83, square(3, 2, 1)},
                             Layer{{1, 9, 7, 32}, 4, square(3, 1, 1), 2}, Layer{{1, 3, 3, 300}, 33, square(1, 1, 0)},
                             Layer{{1, 6, 5, 18}, 18, square(3, 1, 1), 1, {3, 1, 2, 0}}}) {
    INFO(layer.str());
    const Array drawn = layer.weight();
    for (const DType type : {DType::f16, DType::bf16}) {
      std::vector<float> floats = drawn.values();
      std::vector<std::uint16_t> halves;
      for (float& value : floats) {
        value = std::round(value * 64) / 64;  // which both types hold
        halves.push_back(type == DType::f16 ? torshq::detail::float_to_f16(value)
                                            : torshq::detail::float_to_bf16(value));
      }
      const Shape flat = {drawn.layout.numel()};
      const Array wide = Array(flat, floats).viewed(drawn.layout),
                  narrow = Array(flat, halves, type).viewed(drawn.layout);
      harness::for_each_isa([&] {
        for (const auto& [pass, exact] : {std::pair{Conv::Pass::forward, false},
                                          {Conv::Pass::forward, true},
                                          {Conv::Pass::input_gradient, false}}) {
          Conv conv = layer.kernel(pass);
          conv.exact = exact;
          const bool forward = pass == Conv::Pass::forward;
          const Array x = dense(forward ? layer.x : layer.y(), 1);
          const Shape y = forward ? layer.y() : layer.x;
          CHECK(product_checks::product_of(conv, x, narrow, y) == product_checks::product_of(conv, x, wide, y));
        }
      });
    }
  }
}

TEST_CASE("a NaN in an image reaches only the windows that hold it") {
  const Layer layer{{1, 10, 12, 17}, 16, square(3, 1, 1)};
  std::vector<float> x = harness::random_floats(layer.x.numel(), 1);
  x[(4 * 12 + 7) * 17] = NAN;
  harness::for_each_isa([&] {
    const std::vector<float> y = product_checks::product_of(layer.kernel(), {layer.x, x}, layer.weight(), layer.y());
    int misplaced = 0;
    for (int at = 0; at < layer.y().numel(); ++at) {
      const bool covered = std::abs(at / 16 / 12 - 4) <= 1 && std::abs(at / 16 % 12 - 7) <= 1;
      misplaced += std::isnan(y.data()[at]) == covered ? 0 : 1;
    }
    CHECK(misplaced == 0);
  });
}
