// The kernels give the bits of docs/arithmetic.md, here written out in plain loops, on every instruction set.
#include <functional>

#include "product_checks.hpp"
#include "support/map_builder.hpp"

namespace harness {
namespace {

using product_checks::product_of;
using std::int64_t;
using torshq::detail::bit_cast;
using torshq::detail::Conv;
using torshq::detail::Matmul;
using torshq::detail::Normalize;
using torshq::detail::Softmax;
using torshq::detail::Window;
using Floats = std::vector<float>;

// FNV-1a, with one NaN standing for all.
std::uint64_t hash_of(const Floats& values) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const float value : values)
    hash = (hash ^ (std::isnan(value) ? 1 : bit_cast<std::uint32_t>(value))) * 0x100000001B3;
  return hash;
}

void check_everywhere(const Floats& expected, const std::function<Floats()>& kernel) {
  for_each_isa_and_thread_count([&] { CHECK(hash_of(kernel()) == hash_of(expected)); });
}

Floats mapped(Opcode opcode, const Floats& a, const Floats& b) {
  MapBuilder builder(static_cast<int64_t>(a.size()));
  builder.store(builder.op(opcode, {builder.load(vector_of(a)), builder.load(vector_of(b))}));
  return builder.run()[0].values();
}

float by_halves(Floats lanes) {
  for (std::size_t half = 8; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

TEST_CASE("exact: the elementary functions have their recorded bits") {
  Floats x = {0, -0.0F, 1, -1, kInf, -kInf, kNaN};
  for (const int shift : {21, 18, 14}) {
    for (const float whole : random_integers<float>(2000, 1, -(1 << 21), 1 << 21))
      x.push_back(std::ldexp(whole, -shift));
  }
  for (const std::uint32_t bits : random_integers<std::uint32_t>(4000, 2, 0, UINT32_MAX))
    x.push_back(bit_cast<float>(bits));
  for_each_isa([&] {
    Floats all = mapped(Opcode::pow, x, {x.rbegin(), x.rend()});
    for (auto code = static_cast<int>(Opcode::exp); code <= static_cast<int>(Opcode::silu); ++code) {
      for (const float value : mapped(static_cast<Opcode>(code), x, x)) all.push_back(value);
    }
    CHECK(hash_of(all) == 0xCD98419A98F6D423U);
  });
}

TEST_CASE("exact: pow is within an ulp over its whole range") {
  const Floats powers = random_floats(4000, 1, -30, 30);
  Floats bases = random_floats(4000, 2, -6, 6);
  for (float& base : bases) base = std::exp(base);
  const Floats found = mapped(Opcode::pow, bases, powers);
  int wrong = 0;
  for (std::size_t at = 0; at < found.size(); ++at) {
    const auto wanted = static_cast<float>(std::pow(double{bases[at]}, double{powers[at]}));
    wrong += std::abs(bit_cast<std::int32_t>(found[at]) - bit_cast<std::int32_t>(wanted)) > 1 ? 1 : 0;
  }
  CHECK(wrong == 0);
}

Floats chained_product(const Array& a, const Array& b) {
  const int64_t depth = a.layout.shape[1], columns = b.layout.shape[1];
  const Floats left = a.values(), right = b.values();
  Floats sums(static_cast<std::size_t>(a.layout.shape[0] * columns));
  for (int64_t place = 0; place < a.layout.shape[0] * columns; ++place) {
    float sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum = std::fma(left.data()[offset_of(a.layout, place / columns * depth + k)],
                     right.data()[offset_of(b.layout, k * columns + place % columns)], sum);
    }
    sums.data()[place] = sum + 0;
  }
  return sums;
}

void check_exact_matmul(const Array& a, const Array& b) {
  INFO(a.layout.shape.str(), " times ", b.layout.shape.str(), " by ", b.layout.strides.str());
  check_everywhere(chained_product(a, b), [&] {
    return product_of(Matmul{{}, {}, true}, a, b, {a.layout.shape[0], b.layout.shape[1]});
  });
}

TEST_CASE("exact: a multiply-add rounds once where a double would round twice") {
  // Each product falls just short of half the last place of the sum before it, which is odd.
  const auto check = [](float sum, float half_place) {
    const Array a({1, 2}, Floats{sum, 0x1p-40F + 0x1p-63F});
    check_exact_matmul(a, Array({2, 1}, Floats{1, (0x1p40F - 0x1p17F) * half_place}));
    check_exact_matmul(a, Array({2, 1}, Floats{1, (0x1p17F - 0x1p40F) * half_place}));
  };
  check(1 + 0x1p-23F, 0x1p-24F);
  check(-1 - 0x1p-23F, 0x1p-24F);
  check_exact_matmul(Array({1, 2}, Floats{0x1p-127F + 0x1p-149F, 0x1p-75F + 0x1p-98F}),
                     Array({2, 1}, Floats{1, 0x1p-75F - 0x1p-98F}));
  check_exact_matmul(Array({1, 1}, Floats{0x1p-100F}), Array({1, 1}, Floats{-0x1p-100F}));
}

TEST_CASE("exact: a matmul is one chain on every route") {
  for (const Shape& sizes : {Shape{1, 600, 83}, Shape{3, 77, 130}, Shape{13, 530, 21}, Shape{70, 530, 1},
                             Shape{2, 4100, 3}, Shape{5, 0, 3}}) {
    const int64_t m = sizes[0], k = sizes[1], n = sizes[2];
    for (const Array& a : {random_array({m, k}, 1), permuted(random_array({k, m}, 1), {1, 0})}) {
      for (const Array& b : {random_array({k, n}, 2), permuted(random_array({n, k}, 2), {1, 0})})
        check_exact_matmul(a, b);
    }
  }
}

// Of one image of 8 by 8, with a window of 3 by 3 and a padding of 1. Transposed, `source` is the small image.
Floats chained_convolution(const Floats& source, const Array& weight, int groups, int stride, bool transposed) {
  const int outputs = static_cast<int>(weight.layout.shape[0]) / groups,
            inputs = static_cast<int>(weight.layout.shape[1]);
  const int small = 8 / stride, side = transposed ? 8 : small, from_side = transposed ? small : 8;
  const int kept = transposed ? inputs : outputs, summed = transposed ? outputs : inputs;
  const Floats weights = weight.values();
  Floats sums;
  for (int place = 0; place < side * side * groups * kept; ++place) {
    const int own = place % kept, group = place / kept % groups, pixel = place / kept / groups;
    float sum = 0;
    for (int k = 0; k < 9 * summed; ++k) {
      const int tap = k / summed, other = k % summed;
      const auto under = [&](int at, int step) {
        return !transposed ? at * stride - 1 + step : (at + 1 - step) % stride == 0 ? (at + 1 - step) / stride : -1;
      };
      const int y = under(pixel / side, tap / 3), x = under(pixel % side, tap % 3);
      if (std::min(y, x) < 0 || std::max(y, x) >= from_side) continue;
      const int filter = group * outputs + (transposed ? other : own);
      sum = std::fma(source.data()[((y * from_side + x) * groups + group) * summed + other],
                     weights.data()[(filter * inputs + (transposed ? own : other)) * 9 + tap], sum);
    }
    sums.push_back(sum + 0);
  }
  return sums;
}

TEST_CASE("exact: a convolution is one chain over taps and then channels, transposed too") {
  struct Layer {
    int inputs, outputs, groups, stride;
  };
  for (const Layer& layer :
       {Layer{64, 32, 1, 1}, Layer{16, 2, 1, 1}, Layer{20, 20, 20, 2}, Layer{17, 17, 17, 1}, Layer{6, 10, 2, 2}}) {
    CAPTURE(layer.inputs);
    const Array x = random_array({1, 8, 8, layer.inputs}, 1),
                y = random_array({1, 8 / layer.stride, 8 / layer.stride, layer.outputs}, 2),
                weight = random_array({layer.outputs, layer.inputs / layer.groups, 3, 3}, 3);
    for (const bool transposed : {false, true}) {
      const Conv conv{transposed ? Conv::Pass::input_gradient : Conv::Pass::forward,
                      Window{{3, 3}, {layer.stride, layer.stride}, {1, 1}},
                      layer.groups,
                      {},
                      {},
                      true};
      const Array &source = transposed ? y : x, &target = transposed ? x : y;
      check_everywhere(chained_convolution(source.values(), weight, layer.groups, layer.stride, transposed),
                       [&] { return product_of(conv, source, weight, target.layout.shape); });
    }
  }
}

TEST_CASE("exact: a sum has sixteen lanes of doubles, whatever lies beside it") {
  for (const Shape& extents :
       {Shape{150, 7, 1}, Shape{3, 1100, 1}, Shape{9, 20, 3}, Shape{2, 70, 24}, Shape{2, 37, 100}, Shape{1, 19, 530}}) {
    CAPTURE(extents.str());
    Floats x = random_floats(extents.numel(), 1), sums;
    for (int64_t result = 0; result < extents[0] * extents[2]; ++result) {
      const float* const first = x.data() + result / extents[2] * extents[1] * extents[2] + result % extents[2];
      std::vector<double> lanes(16);
      for (int64_t row = 0; row < extents[1]; ++row) lanes.data()[row % 16] += first[row * extents[2]];
      sums.push_back(by_halves({lanes.begin(), lanes.end()}));
    }
    MapBuilder builder(extents[0], extents[1], extents[2]);
    builder.map.exact = true;
    builder.store(builder.load(vector_of(x)), Fold::sum);
    check_everywhere(sums, [&] { return builder.run()[0].values(); });

    MapBuilder others(extents[0], extents[1], extents[2]);
    others.map.exact = true;
    const Register factor = others.load(random_array(extents, 2, 0.9F, 1.1F));
    for (const Fold fold : {Fold::product, Fold::max}) others.store(factor, fold);
    others.store(others.index(), Fold::sum);
    others.compare(others.run(), others.expected(), 1e-6);
  }
}

TEST_CASE("exact: a softmax totals its weights as multiples of 2^-44") {
  for (const int64_t length : {5, 77, 5000}) {
    Floats x = random_floats(length, 1, -30, 0);
    x[3] = 0;
    Floats weights = mapped(Opcode::exp, x, x);
    int64_t total = 0;
    for (const float weight : weights) total += std::llrint(std::ldexp(double{weight}, 44));
    for (float& weight : weights) weight *= static_cast<float>(1 / std::ldexp(static_cast<double>(total), -44));
    check_everywhere(weights, [&] { return run(Softmax{}, {vector_of(x)}, {{{length}, DType::f32}})[0].values(); });
  }
}

// The means of x - centre and of its square.
std::pair<double, double> moments_about(const Floats& x, float centre) {
  double sum = 0, square = 0;
  for (std::size_t first = 0; first < x.size(); first += 256) {
    Floats sums(16), squares(16);
    for (std::size_t at = first; at < std::min(first + 256, x.size()); ++at) {
      sums[at % 16] += x[at] - centre;
      squares[at % 16] = std::fma(x[at] - centre, x[at] - centre, squares[at % 16]);
    }
    sum += by_halves(sums);
    square += by_halves(squares);
  }
  return {sum / static_cast<double>(x.size()), square / static_cast<double>(x.size())};
}

TEST_CASE("exact: a norm sums stretches of 256 in sixteen lanes") {
  for (const int64_t length : {5, 77, 1000}) {
    const Floats x = random_floats(length, 1, 2, 5);
    const auto centre = static_cast<float>(moments_about(x, 0).first);
    const auto [mean, square] = moments_about(x, centre);
    const auto residue = static_cast<float>(mean);
    const auto inverse = static_cast<float>(1 / std::sqrt(square - double{residue} * residue + double{1e-5F}));
    Floats y;
    for (const float value : x) y.push_back((value - centre - residue) * inverse);
    check_everywhere(y, [&] {
      return run(Normalize{true, 1e-5F}, {vector_of(x), {}, {}}, {{{length}, DType::f32}, {}, {}})[0].values();
    });
  }
}

}  // namespace
}  // namespace harness
