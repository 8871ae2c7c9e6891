// Fourier transforms, as matrix products, and random signals.
#include <algorithm>
#include <cmath>

#include "graph/node_call.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

struct ComplexTensor {
  // The last axis has the real part, and the imaginary part if there is one.
  static ComplexTensor of(const Tensor& x) {
    if (x.size(-1) != 1 && x.size(-1) != 2) fail("a signal of shape ", x.shape(), " is neither real nor complex");
    const Tensor real = in_dtype(select(x, -1, 0), DType::f32);
    return {real, x.size(-1) == 2 ? in_dtype(select(x, -1, 1), DType::f32) : zeros_like(real)};
  }
  ComplexTensor each(FunctionRef<Tensor(const Tensor&)> change) const { return {change(real), change(imaginary)}; }

  Tensor real, imaginary;
};

// exp(-2 pi i row column / length), with exact zeros at the quarter turns.
ComplexTensor roots_of_unity(std::int64_t rows, std::int64_t columns, std::int64_t length, Device device) {
  std::vector<float> cosines, sines;
  for (std::int64_t at = 0; at < rows * columns; ++at) {
    const std::int64_t step = at / columns * (at % columns) % length;
    const double angle = -6.283185307179586 * static_cast<double>(step) / static_cast<double>(length);
    const auto part = [&](double value) {
      return static_cast<float>(4 * step % length == 0 ? std::round(value) : value);
    };
    cosines.push_back(part(std::cos(angle)));
    sines.push_back(part(std::sin(angle)));
  }
  return {tensor(cosines, {rows, columns}, device), tensor(sines, {rows, columns}, device)};
}

// Along the last axis. A long transform is two short ones, down and across its samples laid out as a matrix.
ComplexTensor fourier_transform(const ComplexTensor& x) {
  const Shape shape = x.real.shape();
  const std::int64_t length = shape[-1];
  auto down = static_cast<std::int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % down != 0) --down;
  if (length <= 64 || down == 1) {
    if (length > 4096) fail("a length with the prime factor ", length, " is not supported");
    const ComplexTensor w = roots_of_unity(length, length, length, x.real.device());
    return {matmul(x.real, w.real) - matmul(x.imaginary, w.imaginary),
            matmul(x.real, w.imaginary) + matmul(x.imaginary, w.real)};
  }
  const std::int64_t rows = shape.numel() / length, across = length / down;
  const auto turned = [&](const Tensor& part) { return transpose(reshape(part, {rows, down, across}), 1, 2); };
  const ComplexTensor y = fourier_transform(x.each(turned)), w = roots_of_unity(across, down, length, x.real.device());
  const ComplexTensor z{y.real * w.real - y.imaginary * w.imaginary, y.real * w.imaginary + y.imaginary * w.real};
  return fourier_transform(z.each([](const Tensor& part) { return transpose(part, 1, 2); }))
      .each([&](const Tensor& part) { return reshape(transpose(part, 1, 2), shape); });
}

std::int64_t positive_size(const char* what, std::int64_t value) {
  if (window_size(what, value) == 0) fail(what, " is 0");
  return value;
}

Tensor half_or_whole(const ComplexTensor& y, bool half) {
  const Tensor both = stack({y.real, y.imaginary}, -1);
  return half ? slice(both, -2, 0, y.real.size(-1) / 2 + 1) : both;
}

void run_dft(NodeCall& call) {
  const int rank = call.shape(0).rank(), axis = axis_among(call.number(2, -2).integer(), rank);
  if (axis == rank - 1) fail("the last axis holds the parts of a number, and cannot be transformed");
  const bool inverse = call.integer("inverse") != 0, half = call.integer("onesided") != 0, mirrors = inverse && half;
  const std::int64_t given = call.shape(0)[axis];
  const std::int64_t length = positive_size("the length", call.number(1, mirrors ? 2 * (given - 1) : given).integer());
  const std::int64_t used = mirrors ? length / 2 + 1 : length;
  const ComplexTensor x = ComplexTensor::of(transpose(call.input(0), axis, -2)).each([&](const Tensor& part) {
    Tensor fitted = used == given ? part : pad(part, {0, used - given});
    if (!mirrors) return fitted;
    // The half that is left out would add as much again to the real part.
    const Tensor bins = arange(length, call.device);
    return pad(fitted, {0, length - used}) * where(logical_or(bins == 0, bins * 2 == length), 1, 2);
  });
  // With its parts swapped before and after, the transform is its own inverse.
  ComplexTensor y = fourier_transform(inverse ? ComplexTensor{x.imaginary, x.real} : x);
  if (inverse) y = {y.imaginary / length, y.real / length};
  call.give(in_dtype(transpose(mirrors ? unsqueeze(y.real, -1) : half_or_whole(y, half), axis, -2), call.dtype(0)));
}

// PyTorch leaves out the last axis of a real signal.
void run_stft(NodeCall& call) {
  const Tensor signal = call.shape(0).rank() == 2 ? unsqueeze(call.input(0), 2) : call.input(0);
  const std::int64_t step = positive_size("the step", call.number(1).integer()), samples = signal.size(1);
  const std::int64_t length =
      positive_size("the frame's length", call.number(3, call.has(2) ? call.shape(2).numel() : samples).integer());
  if (signal.rank() != 3 || length > samples || (call.has(2) && call.shape(2) != Shape{length})) {
    fail("frames of ", length, " do not fit the window, or a signal of shape ", call.shape(0));
  }
  const Tensor places = unsqueeze(arange(0, samples - length + 1, step, call.device), 1) + arange(length, call.device);
  const Tensor frames = index_select(signal, 1, with_bounds(places, samples));
  const ComplexTensor x = ComplexTensor::of(call.has(2) ? frames * unsqueeze(call.input(2), 1) : frames);
  call.give(in_dtype(half_or_whole(fourier_transform(x), call.integer("onesided", 1) != 0), call.dtype(0)));
}

// The library's own generator draws them, so manual_seed() takes the place of the attribute `seed`.
template <bool kNormal>
void run_random(NodeCall& call) {
  const Shape shape = call.has(0) ? call.shape(0) : checked_shape(call.list("shape"));
  const float low = call.real("low", 0);
  const Tensor values = kNormal ? randn(shape, call.device) * call.real("scale", 1) + call.real("mean", 0)
                                : rand(shape, call.device) * (call.real("high", 1) - low) + low;
  const std::optional<DType> named = holding_dtype(static_cast<Element>(call.integer("dtype")));
  call.give(in_dtype(values, named.value_or(call.has(0) ? call.dtype(0) : DType::f32)));
}

constexpr StandardOp kSignalStandardOps[] = {
    {"DFT", run_dft, 1, 3, "inverse onesided"},
    {"STFT", run_stft, 2, 4, "onesided"},
    {"RandomNormal", run_random<true>, 0, 0, "!shape:I dtype=1|10|11|16 seed:f mean:f scale:f"},
    {"RandomNormalLike", run_random<true>, 1, 1, "dtype=1|10|11|16 seed:f mean:f scale:f"},
    {"RandomUniform", run_random<false>, 0, 0, "!shape:I dtype=1|10|11|16 seed:f low:f high:f"},
    {"RandomUniformLike", run_random<false>, 1, 1, "dtype=1|10|11|16 seed:f low:f high:f"},
};

}  // namespace

Span<StandardOp> signal_standard_ops() { return {kSignalStandardOps, std::size(kSignalStandardOps)}; }

}  // namespace torshq::detail
