#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/passes/repairs.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

constexpr std::int64_t kGramPanel = 256;
// Fewer vectors than this are not worth a pass over the Gram matrix.
constexpr std::int64_t kGramVectors = 1024;

Tensor finite_vectors(const Value& values, const LayerGeometry& geometry) {
  MapBuilder map(values.device(), values.shape());
  const Value copy = map.store(finite_or_zero(map.load(values)));
  map.submit();
  const Shape vector = {geometry.groups(), geometry.depth()};
  return as_tensor(reshaped(copy, joined({values.numel() / vector.numel()}, vector)));
}

// [n, rows, columns, groups, kh, kw, c / groups], at about `wanted` positions or more.
Value convolution_patches(const LayerGeometry& layer, const Tensor& given, std::int64_t wanted, std::int64_t turn) {
  const bool is_spread = layer.kind == LayerKind::conv_transpose;
  const LayerGeometry geometry = is_spread ? layer.as_convolution() : layer;
  const Tensor x = is_spread ? layer.spread_input(given) : given;
  const Window& window = geometry.conv.window;
  const std::int32_t* far = geometry.conv.far_padding;
  const Shape result = geometry.result_shape(x.shape(), {});
  const Value padded = value_of(pad(x, {window.padding[1], far[1], window.padding[0], far[0]}));
  const Shape& strides = padded.layout.strides;
  const std::int64_t channels = geometry.weight_shape[1];
  Layout patches{{result[0], result[2], result[3], geometry.groups(), geometry.weight_shape[2],
                  geometry.weight_shape[3], channels},
                 {strides[0], strides[2] * window.stride[0], strides[3] * window.stride[1], strides[1] * channels,
                  strides[2] * window.dilation[0], strides[3] * window.dilation[1], strides[1]},
                 padded.layout.offset};
  const auto spacing = static_cast<std::int64_t>(std::sqrt(static_cast<double>(result.numel() / result[1] / wanted)));
  for (const int axis : {1, 2}) {
    std::int64_t step = std::clamp<std::int64_t>(spacing, 1, patches.shape[axis]);
    while (is_spread && std::gcd(step, layer.conv.window.stride[axis - 1]) > 1) --step;  // to meet every tap
    const std::int64_t first = (axis == 1 ? turn + step / 2 : turn + step / 2 + turn / step) % step;
    patches = patches.narrowed(axis, first, (patches.shape[axis] - first + step - 1) / step, step);
  }
  return padded.viewed(patches);
}

// The numbers of a linear or matmul layer's vectors that are not padding.
Tensor real_vectors(const LayerGeometry& geometry, const Tensor& x, const Tensor& real) {
  const InputRowsView rows(geometry, value_of(expand(real, x.shape())));
  Tensor firsts = as_tensor(rows.values());
  while (firsts.rank() > rows.sample_axes()) firsts = select(firsts, -1, 0);
  const std::vector<float> flags = firsts.to_vector();
  std::vector<std::int64_t> numbers;
  for (std::size_t row = 0; row < flags.size(); ++row) {
    if (flags[row] != 0) numbers.push_back(static_cast<std::int64_t>(row));
  }
  return index_tensor(numbers, {static_cast<std::int64_t>(numbers.size())}, x.device());
}

}  // namespace

Tensor layer_vectors(const LayerGeometry& geometry, const Tensor& x, const Tensor& real, std::int64_t turn,
                     std::size_t batches_in_all) {
  const std::int64_t enough = std::max<std::int64_t>(32 * geometry.depth(), 16384);
  const std::int64_t wanted = enough / static_cast<std::int64_t>(batches_in_all) + 1;
  Tensor vectors = finite_vectors(
      geometry.slides() ? convolution_patches(geometry, real.defined() ? where(real, x, 0) : x, wanted, turn)
                        : InputRowsView(geometry, value_of(x)).values(),
      geometry);
  if (real.defined() && !geometry.slides()) vectors = index_select(vectors, 0, real_vectors(geometry, x, real));
  return vectors;
}

Tensors gram_panels(const Tensor& vectors) {
  Tensors panels;
  for (std::int64_t first = 0; first < vectors.size(2); first += kGramPanel) {
    const std::int64_t end = std::min(vectors.size(2), first + kGramPanel);
    panels.push_back(matmul(transpose(slice(vectors, 2, first, end), 1, 2), slice(vectors, 2, 0, end)));
  }
  return panels;
}

void InputMoments::add(const LayerGeometry& geometry, const Tensor& x, const Tensor& real, std::size_t batches_in_all) {
  if (x.numel() == 0) return;
  Tensor vectors = layer_vectors(geometry, x, real, batches_, batches_in_all);
  if (vectors.size(0) == 0) return;
  vectors = without_held_out(vectors, x.rank() > 1 ? x.size(0) : 1, batches_in_all);
  ++batches_;
  if (vectors.size(0) == 0) return;
  waiting_.push_back(vectors);
  vectors_waiting_ += vectors.size(0);
  if (vectors_waiting_ >= kGramVectors) sum_waiting();
}

// Up to an eighth of the samples is held out, until there are as many vectors as are worth keeping. Where those samples
// have more, the others are dropped: they are too like the kept ones to be fitted to.
Tensor InputMoments::without_held_out(const Tensor& vectors, std::int64_t samples, std::size_t batches_in_all) {
  constexpr std::int64_t kShare = 8, kLeastSamples = 4;
  const std::int64_t count = vectors.size(0), most = std::max<std::int64_t>(vectors.size(2) / 2, 256);
  const auto batches = static_cast<std::int64_t>(batches_in_all);
  const bool by_batch = batches >= kShare || count == 1;
  if (vectors_held_ >= most || (by_batch && batches_ % kShare != 1)) return vectors;
  const std::int64_t portions = std::clamp<std::int64_t>(by_batch ? batches / kShare : batches, 1, kLeastSamples);
  const std::int64_t kept = most / portions,
                     enough = std::max(kept, kLeastSamples / portions * divide_up(count, samples));
  const std::int64_t portion = std::min(by_batch ? count : divide_up(count, kShare), enough);
  held_.push_back(contiguous(slice(vectors, 0, count - portion, count, divide_up(portion, kept))));
  vectors_held_ += held_.back().size(0);
  return slice(vectors, 0, 0, count - portion);
}

// Sums are taken about the first vectors' mean, so that f32 keeps the variance of inputs that lie far from 0.
void InputMoments::sum_waiting() {
  if (waiting_.empty()) return;
  const Tensor vectors = waiting_.size() == 1 ? waiting_[0] : concat(waiting_, 0);
  if (!shift_.defined()) shift_ = mean(vectors, 0);
  const Tensor shifted = vectors - shift_;
  sums_ = sums_.defined() ? sums_ + sum(shifted, 0) : sum(shifted, 0);
  const Tensors products = gram_panels(transpose(shifted, 0, 1));
  for (std::size_t panel = 0; panel < panels_.size(); ++panel) panels_[panel].assign(products[panel] + panels_[panel]);
  if (panels_.empty()) panels_ = products;
  vectors_ += std::exchange(vectors_waiting_, 0);
  waiting_.clear();
}

const InputMoments::Factors& InputMoments::factors() {
  if (!factors_.of_all.empty()) return factors_;
  if (!held_.empty()) {
    factors_.of_rest = factored();
    waiting_ = {factors_.held_out = lasting(concat(std::exchange(held_, {}), 0))};
    vectors_waiting_ = vectors_held_;
  }
  factors_.of_all = factored();
  panels_.clear();
  return factors_;
}

InputMoments InputMoments::after(const InputRotation& change) {
  const Factors& own = factors();
  InputMoments changed;
  changed.has_one_mean = has_one_mean;
  changed.factors_ = {change.of(own.of_all), change.of(own.of_rest),
                      own.held_out.defined() ? change.of_vectors(own.held_out) : Tensor()};
  return changed;
}

std::vector<InputFactor> InputMoments::factored() {
  sum_waiting();
  return input_factors_from(panels_, sums_, shift_, vectors_);
}

std::vector<InputFactor> input_factors_from(const Tensors& panels, const Tensor& sums, const Tensor& shift,
                                            std::int64_t vectors) {
  std::vector<std::vector<float>> products;
  for (const Tensor& panel : panels) products.push_back(panel.to_vector());
  const std::vector<float> totals = sums.to_vector(), centres = shift.to_vector();
  const auto groups = static_cast<std::size_t>(sums.size(0));
  const std::size_t depth = totals.size() / groups;
  std::vector<InputFactor> factors;
  for (std::size_t group = 0; group < groups; ++group) {
    std::vector<const float*> of_group;
    for (const std::vector<float>& panel : products) of_group.push_back(&panel[group * (panel.size() / groups)]);
    factors.emplace_back(of_group, kGramPanel, Span<float>(&totals[group * depth], depth),
                         Span<float>(&centres[group * depth], depth), static_cast<double>(vectors));
  }
  return factors;
}

}  // namespace torshq::detail
