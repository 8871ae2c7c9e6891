#include "quant/passes/repairs.hpp"

#include <algorithm>
#include <cmath>

#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/weight_quantizer.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The Gram matrix is symmetric, so it is kept as panels of rows that end at the diagonal.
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
Value convolution_patches(const LayerGeometry& geometry, const Tensor& x, std::int64_t wanted, std::int64_t turn) {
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
    const std::int64_t step = std::clamp<std::int64_t>(spacing, 1, patches.shape[axis]);
    const std::int64_t first = (axis == 1 ? turn + step / 2 : turn + step / 2 + turn / step) % step;
    patches = patches.narrowed(axis, first, (patches.shape[axis] - first + step - 1) / step, step);
  }
  return padded.viewed(patches);
}

std::vector<float> geometric_steps(double first, double last, int count) {
  std::vector<float> steps;
  for (int index = 0; index < count; ++index) {
    steps.push_back(static_cast<float>(first * std::pow(last / first, index / (count - 1.0))));
  }
  return steps;
}

// Feedback widens the values to be rounded, so a scale that was already the best for plain rounding must grow, and a
// min-max one has room to shrink.
std::vector<float> scale_multipliers(const LayerSettings& settings) {
  const Scheme& scheme = settings.precision.weights;
  if (!settings.repairs.rounding || scheme.bits() > 6) return {1};
  if (!is_scaled_by_range(scheme)) return geometric_steps(1, scheme.bits() == 1 ? 3.2 : 2.2, 7);
  if (RangeMethod{settings.weight_range}.needs_histogram()) {
    return scheme.bits() > 3 ? geometric_steps(1, 1.2, 3) : geometric_steps(1, 2, 7);
  }
  constexpr double kLeast[] = {0.3, 0.35, 0.5, 0.65, 0.78, 0.85};
  const double least = kLeast[scheme.bits() - 1];
  if (scheme.granularity() == Scheme::Granularity::tensor) return geometric_steps(least * least, 1, 7);
  if (scheme.granularity() == Scheme::Granularity::group && scheme.bits() > 3)
    return geometric_steps(std::sqrt(least), 1, 3);
  return geometric_steps(least, 1, scheme.bits() > 4 ? 3 : 7);
}

}  // namespace

void InputMoments::add(const LayerGeometry& geometry, const Tensor& x, std::size_t batches_in_all) {
  if (x.numel() == 0) return;
  const std::int64_t enough = std::max<std::int64_t>(32 * geometry.depth(), 16384);
  const std::int64_t wanted = enough / static_cast<std::int64_t>(batches_in_all) + 1;
  waiting_.push_back(finite_vectors(geometry.kind == LayerKind::convolution
                                        ? convolution_patches(geometry, x, wanted, batches_)
                                        : InputRowsView(geometry, value_of(x)).values(),
                                    geometry));
  ++batches_;
  vectors_waiting_ += waiting_.back().size(0);
  if (vectors_waiting_ >= kGramVectors) sum_waiting();
}

// Sums are taken about the first vectors' mean, so that f32 keeps the variance of inputs that lie far from 0.
void InputMoments::sum_waiting() {
  if (waiting_.empty()) return;
  const Tensor vectors = waiting_.size() == 1 ? waiting_[0] : concat(waiting_, 0);
  if (!shift_.defined()) shift_ = mean(vectors, 0);
  const Tensor shifted = vectors - shift_;
  sums_ = sums_.defined() ? sums_ + sum(shifted, 0) : sum(shifted, 0);
  const std::int64_t depth = vectors.size(2);
  const Tensor by_group = transpose(shifted, 0, 1);
  for (std::int64_t first = 0; first < depth; first += kGramPanel) {
    const std::int64_t end = std::min(depth, first + kGramPanel);
    const Tensor products = matmul(transpose(slice(by_group, 2, first, end), 1, 2), slice(by_group, 2, 0, end));
    const auto panel = static_cast<std::size_t>(first / kGramPanel);
    if (vectors_ == 0) {
      panels_.push_back(products);
    } else {
      panels_[panel].assign(products + panels_[panel]);
    }
  }
  vectors_ += std::exchange(vectors_waiting_, 0);
  waiting_.clear();
}

const std::vector<InputFactor>& InputMoments::factors() {
  if (!factors_.empty()) return factors_;
  sum_waiting();
  std::vector<std::vector<float>> panels;
  for (const Tensor& panel : panels_) panels.push_back(panel.to_vector());
  const std::vector<float> sums = sums_.to_vector();
  const std::vector<float> shift = shift_.to_vector();
  const auto groups = static_cast<std::size_t>(sums_.size(0));
  const std::size_t depth = sums.size() / groups;
  std::vector<InputFactor> factors;
  for (std::size_t group = 0; group < groups; ++group) {
    std::vector<const float*> of_group;
    for (const std::vector<float>& panel : panels) of_group.push_back(&panel[group * (panel.size() / groups)]);
    factors.emplace_back(of_group, kGramPanel, Span<float>(&sums[group * depth], depth),
                         Span<float>(&shift[group * depth], depth), static_cast<double>(vectors_));
  }
  panels_.clear();
  return factors_ = std::move(factors);
}

RepairedWeights repair_rounding(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                                const Tensor& input_factors, const Grid& grid, InputMoments& moments) {
  const LayerGeometry& geometry = layer.geometry;
  const std::vector<InputFactor>& inputs = moments.factors();
  if (std::any_of(inputs.begin(), inputs.end(), [](const InputFactor& input) { return !input.finite; })) {
    fail("layer \"", layer.name, "\" cannot be repaired: the squares of its inputs overflow f32");
  }
  const Shape by_tap = {geometry.groups(), geometry.taps(), geometry.depth() / geometry.taps()};
  const std::vector<float> column_factors =
      input_factors.defined() ? expand(reshape(input_factors, {by_tap[0], 1, by_tap[2]}), by_tap).to_vector()
                              : std::vector<float>(static_cast<std::size_t>(by_tap.numel()), 1);
  const std::vector<float> weights = matrix.to_vector();
  const std::vector<float> scales = grid.scale.to_vector();
  const std::vector<float> zeros = grid.zero.to_vector();
  const std::vector<float> multipliers = scale_multipliers(settings);
  const Scheme& scheme = settings.precision.weights;
  const CodeRange codes = CodeRange::of(scheme);
  const auto depth = static_cast<std::size_t>(geometry.depth());
  const RoundedWeights rounded = round_weights(
      {weights.size() / depth, depth, weights, inputs, column_factors, scales, zeros,
       scheme.group_size() > 0 ? static_cast<std::size_t>(scheme.group_size()) : depth, codes.lo, codes.hi,
       codes.binary, settings.precision.pair_safe, settings.repairs.rounding, settings.repairs.refit, multipliers});
  const Device device = matrix.device();
  return {tensor(rounded.latent, matrix.shape(), device), tensor(rounded.scales, grid.scale.shape(), device),
          tensor(rounded.bias, {geometry.rows()}, device)};
}

}  // namespace torshq::detail
