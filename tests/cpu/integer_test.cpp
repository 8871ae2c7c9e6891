// Packed weights and integer layers, against plain loops that follow the definition.
#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "integer_layer_backend.hpp"
#include "support/kernel_harness.hpp"
#include "tile_model.hpp"

namespace {

using harness::Array;
using std::int64_t;
using torshq::DType;
using torshq::Shape;
using torshq::detail::CodeMatrix;
using torshq::detail::Epilogue;
using torshq::detail::IntegerLayer;
using torshq::detail::PackWeights;
using torshq::detail::UnpackWeights;
using torshq::detail::Window;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
const T& at(const std::vector<T>& values, int64_t index) {
  return values[static_cast<std::size_t>(index)];
}

// Rounded by itself, even where the compiler would contract it with a sum.
float times(float a, float b) {
  const volatile float product = a * b;
  return product;
}

Array optional(const std::vector<float>& values) {
  return values.empty() ? Array() : Array({static_cast<int64_t>(values.size())}, values);
}

struct Coding {
  int bits = 8, group_size = 0;
  bool zeros = false, pair_safe = false;
};

constexpr Coding kCodings[] = {{8},          {8, 0, false, true},
                               {8, 0, true}, {8, 16},
                               {8, 7},       {6},
                               {4},          {4, 0, true},
                               {4, 32},      {4, 12},
                               {4, 64},      {4, 5},
                               {3, 1},       {2},
                               {2, 0, true}, {2, 16},
                               {1},          {1, 0, true},
                               {1, 32},      {1, 8}};

struct Weights {
  Weights(int64_t rows, int64_t depth, const Coding& coding, int taps = 1, int conv_groups = 1)
      : matrix{rows, depth, coding.bits, coding.group_size, taps, conv_groups},
        scales(harness::random_floats(rows * matrix.scales_per_row(), 2, 0.001F, 0.02F)) {
    const int half = coding.pair_safe ? 64 : 1 << (coding.bits - 1);
    codes = harness::random_integers<std::int8_t>(rows * depth, 1, -half, half - 1);
    for (std::int8_t& code : codes) code = coding.bits == 1 && code == 0 ? std::int8_t{1} : code;
    if (coding.zeros) zeros = harness::random_integers<float>(rows, 3, -half, half - 1);
  }

  Array packed() const {
    const auto bytes = static_cast<int64_t>(torshq::detail::cpu_backend().packed_bytes(matrix));
    return harness::run(PackWeights{matrix},
                        {Array({matrix.rows, matrix.depth}, codes),
                         Array({matrix.rows, matrix.scales_per_row()}, scales), optional(zeros)},
                        {Array({bytes}, DType::u8)})[0];
  }

  int64_t group_of(int64_t column) const { return matrix.group_size == 0 ? 0 : column / matrix.group_size; }
  float scale(int64_t row, int64_t group) const { return at(scales, row * matrix.scales_per_row() + group); }
  int centred(int64_t row, int64_t column) const {
    return at(codes, row * matrix.depth + column) - (zeros.empty() ? 0 : static_cast<int>(at(zeros, row)));
  }
  float value(int64_t row, int64_t column) const {
    return times(static_cast<float>(centred(row, column)), scale(row, group_of(column)));
  }

  // `x` has its zero point taken off.
  float product(int64_t row, const std::vector<int>& x, float x_scale) const {
    std::vector<int64_t> sums(static_cast<std::size_t>(matrix.scales_per_row()));
    for (int64_t column = 0; column < matrix.depth; ++column) {
      sums[static_cast<std::size_t>(group_of(column))] += at(x, column) * centred(row, column);
    }
    if (matrix.group_size == 0) return times(static_cast<float>(sums[0]), times(x_scale, scale(row, 0)));
    float total = 0;
    for (int64_t group = 0; group < matrix.scales_per_row(); ++group)
      total += times(static_cast<float>(at(sums, group)), scale(row, group));
    return times(total, x_scale);
  }

  CodeMatrix matrix;
  std::vector<std::int8_t> codes;
  std::vector<float> scales, zeros;
};

// A convolution of x [n, h, w, c], or a linear layer on x [m, depth].
struct Layer {
  Layer(const Shape& input, int64_t outputs, const Coding& coding, const Window& sliding = {}, int groups = 1)
      : shape(input),
        window(sliding),
        weights(outputs, input[-1] / groups * window.size[0] * window.size[1], coding, window.size[0] * window.size[1],
                groups),
        x(harness::random_integers<std::uint8_t>(input.numel(), 4, 0, 255)) {}

  bool convolution() const { return shape.rank() == 4; }
  int64_t in_extent(int axis) const { return convolution() ? shape[axis + 1] : 1; }
  int64_t out_extent(int axis) const {
    const int reach = (window.size[axis] - 1) * window.dilation[axis] + 1;
    return (in_extent(axis) + 2 * window.padding[axis] + far_padding - reach) / window.stride[axis] + 1;
  }
  Shape out_shape() const {
    return convolution() ? Shape{shape[0], out_extent(0), out_extent(1), weights.matrix.rows}
                         : Shape{shape[0], weights.matrix.rows};
  }

  Layer& with_a_range_for_each_sample() {
    x_scales = harness::random_floats(shape[0], 5, 0.01F, 0.1F);
    x_zeros = harness::random_integers<float>(shape[0], 6, 0, 255);
    return *this;
  }

  std::vector<int> patch(int64_t image, int64_t out_y, int64_t out_x, int64_t group) const {
    const int64_t channels = shape[-1] / weights.matrix.conv_groups;
    const int zero = static_cast<int>(at(x_zeros, x_zeros.size() == 1 ? 0 : image));
    std::vector<int> values;
    for (int64_t tap = 0; tap < weights.matrix.taps; ++tap) {
      const int64_t in_y = out_y * window.stride[0] + tap / window.size[1] * window.dilation[0] - window.padding[0];
      const int64_t in_x = out_x * window.stride[1] + tap % window.size[1] * window.dilation[1] - window.padding[1];
      const bool inside = in_y >= 0 && in_y < in_extent(0) && in_x >= 0 && in_x < in_extent(1);
      const int64_t first = ((image * in_extent(0) + in_y) * in_extent(1) + in_x) * shape[-1] + group * channels;
      for (int64_t channel = 0; channel < channels; ++channel)
        values.push_back(inside ? at(x, first + channel) - zero : 0);
    }
    return values;
  }

  std::vector<float> products() const {
    std::vector<float> result;
    const int64_t pixels = out_extent(0) * out_extent(1), per_group = weights.matrix.rows / weights.matrix.conv_groups;
    for (int64_t pixel = 0; pixel < shape[0] * pixels; ++pixel) {
      const int64_t image = pixel / pixels;
      for (int64_t group = 0; group < weights.matrix.conv_groups; ++group) {
        const std::vector<int> values = patch(image, pixel % pixels / out_extent(1), pixel % out_extent(1), group);
        for (int64_t row = group * per_group; row < (group + 1) * per_group; ++row) {
          result.push_back(weights.product(row, values, at(x_scales, x_scales.size() == 1 ? 0 : image)));
        }
      }
    }
    return result;
  }

  std::vector<Array> inputs() const {
    return {optional(bias),        optional(scale), optional(shift),    optional(residual), optional({code_scale}),
            optional({code_zero}), Array(shape, x), optional(x_scales), optional(x_zeros),  weights.packed()};
  }

  std::vector<Array> run(const std::vector<Array>& given, bool values = true, bool codes = false) const {
    return harness::run(
        *backend, IntegerLayer{weights.matrix, convolution(), window, epilogue}, given,
        {values ? Array(out_shape(), DType::f32) : Array(), codes ? Array(out_shape(), DType::u8) : Array()});
  }

  std::vector<float> expected_values() const {
    std::vector<float> values = products();
    for (std::size_t index = 0; index < values.size(); ++index) {
      const std::size_t channel = index % static_cast<std::size_t>(weights.matrix.rows);
      float& v = values[index];
      if (!bias.empty()) v += bias[channel];
      if (!scale.empty()) v = times(v, scale[channel]) + shift[channel];
      if (!residual.empty()) v += residual[index];
      if (epilogue.activation != Epilogue::Activation::clip) continue;
      v = v < epilogue.clip_lo ? epilogue.clip_lo : v > epilogue.clip_hi ? epilogue.clip_hi : v;
    }
    return values;
  }

  std::vector<std::uint8_t> codes_of(const std::vector<float>& values) const {
    std::vector<std::uint8_t> codes;
    for (const float v : values) {
      const float code = std::clamp(std::nearbyint(v / code_scale) + code_zero, epilogue.code_lo, epilogue.code_hi);
      codes.push_back(static_cast<std::uint8_t>(std::isnan(v) ? code_zero : code));
    }
    return codes;
  }

  Shape shape;
  Window window;
  int far_padding = 0;
  Weights weights;
  std::vector<std::uint8_t> x;
  std::vector<float> x_scales = {0.03F}, x_zeros = {101};
  Epilogue epilogue{Epilogue::Activation::none, 0, 0, 0, 255};
  std::vector<float> bias, scale, shift, residual;
  float code_scale = 0.37F, code_zero = 77;
  torshq::detail::Backend* backend = &torshq::detail::cpu_backend();
};

// The first place where the bits differ, or -1. All NaNs count as one.
int64_t first_difference(const std::vector<float>& a, const std::vector<float>& b) {
  REQUIRE(a.size() == b.size());
  for (std::size_t index = 0; index < a.size(); ++index) {
    const bool same = std::isnan(a[index]) ? std::isnan(b[index])
                                           : a[index] == b[index] && std::signbit(a[index]) == std::signbit(b[index]);
    if (!same) return static_cast<int64_t>(index);
  }
  return -1;
}

void check_exact(const Layer& layer) {
  INFO(layer.shape.str(), " to ", layer.out_shape().str(), ", ", layer.weights.matrix.bits, " bits, groups of ",
       layer.weights.matrix.group_size, ", zero points ", !layer.weights.zeros.empty());
  const std::vector<Array> inputs = layer.inputs();
  const std::vector<float> expected = layer.expected_values();
  harness::for_each_isa([&] { CHECK(first_difference(layer.run(inputs)[0].values(), expected) == -1); });
}

void check_every_output_choice(const Layer& layer) {
  const std::vector<Array> inputs = layer.inputs();
  const std::vector<float> values = layer.expected_values();
  const std::vector<std::uint8_t> codes = layer.codes_of(values);
  harness::for_each_isa([&] {
    const std::vector<Array> both = layer.run(inputs, true, true);
    CHECK(first_difference(both[0].values(), values) == -1);
    CHECK((both[1].bytes == codes));
    CHECK(first_difference(layer.run(inputs)[0].values(), values) == -1);
    CHECK((layer.run(inputs, false, true)[1].bytes == codes));
  });
}

// All scales are 1 and the zero point is 0, so that outputs are the sums.
Layer plain_layer(const Shape& shape, int64_t outputs, const Coding& coding, const Window& window = {}) {
  Layer layer(shape, outputs, coding, window);
  std::fill(layer.weights.scales.begin(), layer.weights.scales.end(), 1.0F);
  layer.x_scales = {1};
  layer.x_zeros = {0};
  return layer;
}

std::vector<Array> unpack(const Weights& weights, const Array& indices) {
  const CodeMatrix& matrix = weights.matrix;
  const int64_t count = indices.present ? indices.layout.numel() : matrix.rows;
  return harness::run(UnpackWeights{matrix}, {weights.packed(), indices},
                      {Array({count, matrix.depth}, DType::i8), Array({count, matrix.depth}, DType::f32),
                       Array({count, matrix.scales_per_row()}, DType::f32), Array({count}, DType::f32)});
}

std::vector<float> values_of_rows(const Weights& weights, const std::vector<int64_t>& rows) {
  std::vector<float> values;
  for (const int64_t row : rows) {
    for (int64_t column = 0; column < weights.matrix.depth; ++column) values.push_back(weights.value(row, column));
  }
  return values;
}

}  // namespace

TEST_CASE("packed weights read back as they were given") {
  for (const Coding& coding : kCodings) {
    for (const int64_t depth : {1, 3, 64, 301}) {
      const Weights weights(37, depth, coding);
      const std::vector<Array> read = unpack(weights, {});
      CHECK((read[0].values<std::int8_t>() == weights.codes));
      CHECK((read[2].values() == weights.scales));
      CHECK((read[3].values() == (coding.zeros ? weights.zeros : std::vector<float>(37))));
    }
  }
}

TEST_CASE("an embedding reads the values of the rows that it names") {
  const std::vector<int64_t> rows = {36, 0, 17, 17};
  for (const Coding& coding : kCodings) {
    const Weights weights(37, 70, coding);
    CHECK(first_difference(unpack(weights, Array({4}, rows))[1].values(), values_of_rows(weights, rows)) == -1);
    CHECK(first_difference(unpack(weights, Array({1}, std::vector<std::int32_t>{19}))[1].values(),
                           values_of_rows(weights, {19})) == -1);
  }
  const Weights weights(37, 70, {4});
  CHECK_THROWS_WITH(unpack(weights, Array({1}, std::vector<int64_t>{37})), doctest::Contains("index 37"));
  CHECK_THROWS_WITH(unpack(weights, Array({1}, std::vector<int64_t>{-1})), doctest::Contains("index -1"));
}

TEST_CASE("packed weights take little more than their bits") {
  const auto bits_per_code = [](int bits, int group_size) {
    return 8.0 * static_cast<double>(torshq::detail::cpu_backend().packed_bytes({256, 4096, bits, group_size})) /
           (256 * 4096);
  };
  for (const int bits : {1, 2, 4, 8}) CHECK(bits_per_code(bits, 0) < bits + 0.02);
  CHECK(bits_per_code(4, 32) < 5.51);
}

TEST_CASE("packing refuses codes and zero points that do not fit") {
  Weights weights(20, 300, {3});
  weights.codes[17 * 300 + 5] = 4;
  CHECK_THROWS_WITH(weights.packed(), doctest::Contains("4 at row 17, column 5 is not a 3-bit code"));
  Weights binary(2, 3, {1});
  binary.codes[1] = 0;
  CHECK_THROWS_WITH(binary.packed(), doctest::Contains("not a 1-bit code"));
  Weights affine(2, 3, {8, 0, true});
  for (const float zero : {128.0F, 0.5F, std::nanf("")}) {
    affine.zeros[1] = zero;
    CHECK_THROWS_WITH(affine.packed(), doctest::Contains("zero point of row 1"));
  }
  CHECK_THROWS_WITH(Weights(2, 8, {4, 4, true}).packed(), doctest::Contains("cannot have zero points"));
}

TEST_CASE("integer linear layers are exact for every coding and shape") {
  const int64_t shapes[][3] = {{1, 1, 1},   {1, 200, 70},   {2, 67, 17}, {3, 128, 48},
                               {5, 36, 33}, {15, 290, 112}, {53, 9, 20}};
  for (const Coding& coding : kCodings) {
    for (const auto& [rows, depth, outputs] : shapes) {
      Layer layer({rows, depth}, outputs, coding);
      check_exact(layer);
      check_exact(layer.with_a_range_for_each_sample());
    }
  }
}

TEST_CASE("a layer of no depth gives its bias") {
  for (const Coding& coding : {Coding{8}, Coding{4}, Coding{4, 32}}) {
    for (const int64_t rows : {1, 7}) {
      Layer layer({rows, 0}, 19, coding);
      layer.bias = harness::random_floats(19, 7);
      check_exact(layer);
    }
  }
}

TEST_CASE("products never saturate") {
  Layer pair = plain_layer({1, 2}, 1, {8});
  pair.x = {255, 255};
  pair.weights.codes = {127, 127};
  harness::for_each_isa([&] { CHECK(pair.run(pair.inputs())[0].values() == std::vector<float>{64770}); });

  // The width, and the codes that alternate along each row: at each width's ends, and on both sides of pair-safe.
  const int patterns[][3] = {{8, -128, -128}, {8, 127, 127},  {8, 127, 1}, {8, 127, 2}, {8, -128, 0},
                             {8, -65, -64},   {8, -128, 127}, {4, -8, -8}, {4, 7, 7},   {2, -2, -2},
                             {2, 1, 1},       {1, -1, -1},    {1, 1, 1}};
  for (const auto& [bits, even, odd] : patterns) {
    for (const int64_t rows : {1, 13}) {
      Layer layer = plain_layer({rows, 1200}, 18, {bits});
      std::fill(layer.x.begin(), layer.x.end(), std::uint8_t{255});
      for (std::size_t index = 0; index < layer.weights.codes.size(); ++index) {
        layer.weights.codes[index] = static_cast<std::int8_t>(index % 2 == 0 ? even : odd);
      }
      check_exact(layer);
    }
  }
}

TEST_CASE("one unsafe pair is noticed wherever it lies") {
  for (const int64_t place : {int64_t{0}, int64_t{8 * 27 + 2}, int64_t{68 * 27 + 24}}) {
    Layer layer = plain_layer({1, 3, 9, 3}, 70, {8, 0, false, true}, {{3, 3}});
    std::fill(layer.x.begin(), layer.x.end(), std::uint8_t{255});
    std::fill_n(layer.weights.codes.begin() + place, 2, std::int8_t{65});
    check_exact(layer);
  }
}

TEST_CASE("sums beyond 32 bits are exact") {
  for (const int64_t depth : {32768, 70001}) {
    Layer layer = plain_layer({2, depth}, 3, {8, 0, true});
    std::fill(layer.x.begin(), layer.x.end(), std::uint8_t{255});
    std::fill(layer.weights.codes.begin(), layer.weights.codes.end(), std::int8_t{-128});
    layer.weights.zeros = {127, 0, -128};
    CHECK(layer.products()[0] == static_cast<float>(-255 * 255 * depth));
    check_exact(layer);
  }
  for (const Coding& coding : {Coding{8, 40001}, Coding{4, 0, true}, Coding{1}}) {
    check_exact(Layer({2, 45000}, 3, coding).with_a_range_for_each_sample());
  }
  check_exact(Layer({1, 2, 3, 4000}, 2, {8, 0, true}, {{3, 3}, {2, 2}, {1, 1}}));
}

TEST_CASE("integer convolutions are exact for every window, grouping and coding") {
  struct Geometry {
    Shape input;
    int64_t outputs;
    Window window;
    int groups = 1;
  };
  const Geometry geometries[] = {
      {{2, 5, 7, 1}, 32, {{3, 3}, {1, 1}, {1, 1}}},
      {{1, 9, 8, 3}, 10, {{7, 7}, {2, 2}, {3, 3}}},
      {{2, 4, 5, 8}, 20, {{3, 2}, {1, 1}, {1, 0}}},
      {{1, 5, 4, 12}, 34, {{3, 3}, {1, 1}, {1, 1}}},
      {{2, 6, 5, 12}, 7, {{1, 1}, {2, 2}}},
      {{1, 5, 6, 4}, 5, {{2, 3}}},
      {{1, 7, 9, 4}, 6, {{2, 3}, {1, 2}, {2, 4}, {3, 2}}},
      {{1, 4, 6, 13}, 4, {{2, 3}, {1, 1}, {0, 1}}},
      {{2, 4, 3, 2}, 3, {{3, 2}, {1, 1}, {4, 3}}},
      {{1, 3, 4, 12}, 21, {{2, 2}, {1, 1}, {1, 1}}, 3},
      {{1, 2, 3, 10}, 120, {{1, 2}}, 2},
      {{2, 5, 4, 70}, 70, {{3, 3}, {1, 1}, {1, 1}}, 70},
      {{1, 6, 7, 5}, 15, {{2, 3}, {2, 1}, {0, 2}, {1, 2}}, 5},
  };
  for (const Geometry& geometry : geometries) {
    bool dynamic = false;
    for (const Coding& coding : kCodings) {
      Layer layer(geometry.input, geometry.outputs, coding, geometry.window, geometry.groups);
      dynamic = !dynamic;
      check_exact(dynamic ? layer.with_a_range_for_each_sample() : layer);
    }
    Layer lopsided(geometry.input, geometry.outputs, {}, geometry.window, geometry.groups);
    lopsided.far_padding = 2;
    check_exact(lopsided);
  }
}

// On every set, and then by AMX's kernel on a model of its instructions.
void check_exact_in_tiles(Layer layer) {
  check_exact(layer);
  const std::vector<Array> inputs = layer.inputs();
  const std::vector<float> expected = layer.run(inputs)[0].values();
  const int64_t products_before = harness::TileRegisters::products;
  layer.backend = &harness::tile_model_backend();
  INFO(layer.shape.str(), ", ", layer.weights.matrix.bits, " bits, groups of ", layer.weights.matrix.group_size);
  harness::for_each_isa([&] {
    if (torshq::cpu_isa() != "portable" && torshq::cpu_isa() != "avx512_bw") return;
    CHECK(first_difference(layer.run(inputs)[0].values(), expected) == -1);
  });
  CHECK(harness::TileRegisters::products > products_before);
}

TEST_CASE("matrix instructions are exact on layers that fill their tiles, and on what is left over") {
  const torshq::detail::AtExit restore([before = torshq::num_threads()] { torshq::set_num_threads(before); });
  torshq::set_num_threads(1);  // or few rows would be shared out, into fewer than a tile has
  const Layer layers[] = {
      Layer({16, 64}, 16, {8}),
      Layer({53, 290}, 70, {8, 0, true}),
      Layer({21, 147}, 33, {8, 0, false, true}),
      Layer({35, 200}, 49, {4, 32}),
      Layer({17, 333}, 20, {8, 75}),
      Layer({19, 131}, 64, {2, 0, true}),
      Layer({18, 96}, 5, {1}),
      Layer({2, 5, 19, 16}, 24, {8}, {{3, 3}, {1, 1}, {1, 1}}),
      Layer({3, 7, 5, 12}, 65, {8, 0, true}, {{3, 3}, {1, 1}, {1, 1}}),
      Layer({1, 11, 9, 3}, 10, {8}, {{7, 7}, {2, 2}, {3, 3}}),
      Layer({2, 5, 7, 580}, 17, {8}, {{1, 1}, {2, 2}}),
      Layer({1, 6, 7, 36}, 18, {4, 48}, {{2, 3}, {1, 1}, {2, 2}, {2, 2}}),
      Layer({2, 4, 5, 96}, 63, {8, 0, true}, {{2, 2}, {1, 1}, {1, 0}}, 3),
  };
  for (Layer layer : layers) {
    check_exact_in_tiles(layer);
    check_exact_in_tiles(layer.with_a_range_for_each_sample());
  }
  Layer deep = plain_layer({17, 33001}, 2, {8, 0, true});
  std::fill(deep.x.begin(), deep.x.end(), std::uint8_t{255});
  std::fill(deep.weights.codes.begin(), deep.weights.codes.end(), std::int8_t{-128});
  check_exact_in_tiles(deep);
  harness::for_each_thread_count([] { check_exact_in_tiles(Layer({150, 256}, 40, {8})); });
}

// On every set, with proof that those which have Winograd's route took it.
void check_exact_by_winograd(Layer layer) {
  static std::atomic<int> strips{0};
  const auto counting_kernels = [] {
    torshq::detail::IntegerKernels kernels = torshq::detail::active_integer_kernels();
    if (kernels.winograd.multiply == nullptr) return kernels;
    kernels.winograd.multiply = [](const torshq::detail::WinogradBlock& block, int tiles, int vector) {
      ++strips;
      torshq::detail::active_integer_kernels().winograd.multiply(block, tiles, vector);
    };
    return kernels;
  };
  harness::IntegerLayerBackend backend(counting_kernels);
  layer.backend = &backend;
  INFO(layer.shape.str(), " to ", layer.out_shape().str());
  const std::vector<Array> inputs = layer.inputs();
  const std::vector<float> expected = layer.expected_values();
  harness::for_each_isa([&] {
    if (counting_kernels().winograd.multiply == nullptr) return;
    strips = 0;
    CHECK(first_difference(layer.run(inputs)[0].values(), expected) == -1);
    CHECK(strips > 0);
  });
}

TEST_CASE("Winograd's route is exact at every edge, and over several passes of channels") {
  const torshq::detail::AtExit restore([before = torshq::num_threads()] { torshq::set_num_threads(before); });
  const Window padded{{3, 3}, {1, 1}, {1, 1}};
  const Coding pair_safe{8, 0, false, true};
  Layer layers[] = {Layer({1, 28, 27, 32}, 32, {8}, padded), Layer({3, 15, 16, 48}, 110, pair_safe, padded),
                    Layer({1, 30, 57, 64}, 48, {6}, {{3, 3}, {1, 1}, {0, 2}}),
                    Layer({15, 8, 8, 144}, 64, pair_safe, padded), Layer({60, 3, 3, 208}, 48, {8}, padded)};
  layers[4].far_padding = 1;
  layers[1].bias = harness::random_floats(110, 7);
  layers[1].residual = harness::random_floats(layers[1].out_shape().numel(), 8);
  for (Layer& layer : layers) {
    torshq::set_num_threads(1);
    check_exact_by_winograd(layer);
    torshq::set_num_threads(2);
    check_exact_by_winograd(layer.with_a_range_for_each_sample());
  }
}

TEST_CASE("Winograd's route holds the largest transforms and the largest sums") {
  for (const bool pair_safe : {false, true}) {
    for (const int64_t channels : {128, 192}) {
      Layer layer = plain_layer({4, 16, 16, channels}, 48, {8}, {{3, 3}, {1, 1}, {1, 1}});
      for (std::size_t at = 0; at < layer.weights.codes.size(); ++at) {
        const bool is_negative = at / static_cast<std::size_t>(9 * channels) % 2 == 0;
        layer.weights.codes[at] = static_cast<std::int8_t>(pair_safe && at % 2 != 0 ? 0 : is_negative ? -128 : 127);
      }
      // The first image is all 255, and the others have the signs of the transform's widest rows.
      for (int64_t at = 0; at < layer.shape.numel(); ++at) {
        const int64_t pixel = at / channels, image = pixel / 256, y = pixel / 16 % 16 + image, x = pixel % 16 + image;
        layer.x[static_cast<std::size_t>(at)] = image == 0 || y / 2 % 2 == x / 2 % 2 ? 255 : 0;
      }
      layer.x_zeros = {pair_safe ? 255.0F : 0.0F};
      check_exact_by_winograd(layer);
    }
  }
}

TEST_CASE("an integer convolution pads with real zero") {
  Layer layer = plain_layer({1, 1, 3, 1}, 1, {8}, {{1, 3}, {1, 1}, {0, 1}});
  layer.x = {129, 130, 131};
  layer.x_zeros = {128};
  layer.weights.codes = {1, 1, 1};
  harness::for_each_isa([&] { CHECK(layer.run(layer.inputs())[0].values() == std::vector<float>{3, 6, 5}); });
}

TEST_CASE("an integer layer refuses a zero point that is no code") {
  Layer layer({2, 4}, 3, {});
  layer.x_zeros = {256};
  CHECK_THROWS_WITH(layer.run(layer.inputs()), doctest::Contains("zero point is 256"));
  layer.x_zeros = layer.x_scales = {std::nanf("")};
  for (const float value : layer.run(layer.inputs())[0].values()) CHECK(std::isnan(value));
}

TEST_CASE("integer layers give the same bits on any number of threads") {
  Layer layers[] = {Layer({3, 600}, 1000, {4, 32}), Layer({130, 100}, 270, {8, 0, true}),
                    Layer({5, 19, 23, 4}, 24, {8}, {{3, 3}, {1, 1}, {1, 1}}),
                    Layer({3, 31, 17, 1}, 40, {2}, {{3, 3}, {1, 1}, {1, 1}}),
                    Layer({2, 15, 14, 72}, 72, {8}, {{3, 3}, {1, 1}, {1, 1}}, 72)};
  for (Layer& layer : layers) {
    const std::vector<Array> inputs = layer.with_a_range_for_each_sample().inputs();
    const std::vector<float> expected = layer.products();
    harness::for_each_isa_and_thread_count(
        [&] { CHECK(first_difference(layer.run(inputs)[0].values(), expected) == -1); });
    harness::for_each_thread_count([&] { CHECK((layer.weights.packed().bytes == inputs.back().bytes)); });
  }
}

TEST_CASE("an integer layer's epilogue rounds each stage as the definition does") {
  for (int stages = 0; stages < 32; ++stages) {
    CAPTURE(stages);
    Layer layer({14, 24}, 85, stages % 3 == 0 ? Coding{8, 8} : Coding{});
    if ((stages & 1) != 0) layer.bias = harness::random_floats(85, 7);
    if ((stages & 2) != 0) layer.scale = harness::random_floats(85, 8, -2, 2);
    if ((stages & 2) != 0) layer.shift = harness::random_floats(85, 9);
    if ((stages & 4) != 0) layer.residual = harness::random_floats(14 * 85, 10, -9, 9);
    if ((stages & 8) != 0) layer.epilogue = {Epilogue::Activation::clip, 0.3F, stages % 5 == 0 ? 6 : kInfinity, 0, 127};
    if ((stages & 16) != 0) layer.with_a_range_for_each_sample();
    check_every_output_choice(layer);
  }
}

TEST_CASE("an integer layer quantizes ties, infinities and NaN as a true division does") {
  for (const float scale : {7.0F, 0.1F, 1e-30F}) {
    Layer layer = plain_layer({25, 4}, 36, {8});
    std::fill(layer.x.begin(), layer.x.end(), std::uint8_t{0});
    layer.code_scale = scale;
    layer.residual = {kInfinity, -kInfinity, std::nanf(""), 3e38F, -3e38F, -0.0F};
    for (int step = -100; layer.residual.size() < 900; ++step) {
      const float tie = (static_cast<float>(step) + 0.5F) * scale;
      layer.residual.insert(layer.residual.end(),
                            {std::nextafter(tie, -kInfinity), tie, std::nextafter(tie, kInfinity)});
    }
    check_every_output_choice(layer);
    layer.epilogue = {Epilogue::Activation::clip, 2.5F * scale, 90.5F * scale, 0, 255};
    check_every_output_choice(layer);
  }
}

TEST_CASE("an integer layer applies smooth activations") {
  Layer layer({7, 24}, 21, {});
  layer.x_scales = {0.003F};
  layer.epilogue.activation = Epilogue::Activation::silu;
  const std::vector<float> products = layer.products();
  harness::for_each_isa([&] {
    const std::vector<Array> outputs = layer.run(layer.inputs(), true, true);
    const std::vector<float> values = outputs[0].values();
    for (std::size_t index = 0; index < values.size(); ++index) {
      CHECK(values[index] == doctest::Approx(products[index] / (1 + std::exp(-products[index]))).epsilon(1e-6));
    }
    CHECK((outputs[1].bytes == layer.codes_of(values)));
  });
}

TEST_CASE("a smooth activation's code is the function's own, however near to a tie") {
  for (const auto activation :
       {Epilogue::Activation::gelu, Epilogue::Activation::gelu_tanh, Epilogue::Activation::silu}) {
    for (const float scale : {0.0011F, 0.023F, 1.0F / 3, 1e-5F}) {
      Layer layer = plain_layer({3000, 4}, 117, {8});
      std::fill(layer.x.begin(), layer.x.end(), std::uint8_t{0});
      layer.epilogue = {activation, 0, 0, 2, 250};
      layer.code_scale = scale;
      layer.residual = harness::random_floats(3000 * 117, 11, -7, 260 * scale + 1);
      const float far[] = {kInfinity, -kInfinity, std::nanf(""), 3e38F, -3e38F, -0.0F, 4e4F * scale, -19};
      for (std::size_t at = 0; at < std::size(far); ++at) layer.residual[at * 1000] = far[at];
      const std::vector<Array> inputs = layer.inputs();
      const std::vector<std::uint8_t> codes = layer.codes_of(layer.run(inputs)[0].values());
      harness::for_each_isa([&] { CHECK((layer.run(inputs, false, true)[1].bytes == codes)); });
    }
  }
}

TEST_CASE("a residual of codes is added as their values are") {
  for (const int64_t columns : {5, 117}) {
    for (const auto activation :
         {Epilogue::Activation::clip, Epilogue::Activation::hardswish, Epilogue::Activation::silu}) {
      Layer layer({14, 24}, columns, {});
      layer.epilogue = {activation, 0, 6, 0, 255};
      layer.code_scale = 0.03F;
      const auto codes = harness::random_integers<std::uint8_t>(14 * columns, 12, 0, 255);
      for (const std::uint8_t code : codes) layer.residual.push_back(times(static_cast<float>(code - 93), 0.047F));
      std::vector<Array> inputs = layer.inputs();
      const std::vector<Array> expected = layer.run(inputs, true, true);
      inputs[Epilogue::kResidual] = Array({14, columns}, codes);
      inputs.insert(inputs.end(), {optional({0.047F}), optional({93})});
      harness::for_each_isa([&] {
        CHECK((layer.run(inputs)[0].bytes == expected[0].bytes));
        CHECK((layer.run(inputs, false, true)[1].bytes == expected[1].bytes));
      });
    }
  }
}

// By the definition.
float weight_only_product(const Weights& weights, int64_t channel, const float* x) {
  const int64_t depth = weights.matrix.depth,
                group = weights.matrix.group_size != 0 ? weights.matrix.group_size : depth;
  const float worth = weights.matrix.bits == 1 ? 0.5F : 1;
  float total = 0, sum = 0;
  for (int64_t k = 0; k < depth; ++k) {
    sum = std::fma(x[k], static_cast<float>(weights.centred(channel, k)) * worth, sum);
    if ((k + 1) % group % 128 == 0 || k + 1 == depth)
      total = std::fma(std::exchange(sum, 0.0F), weights.scale(channel, k / group) / worth, total);
  }
  return total;
}

TEST_CASE("a weight-only layer has its defined bits, and is as accurate as an f32 sum") {
  const int64_t shapes[][3] = {{1, 300, 70}, {2, 67, 17}, {3, 5, 3}, {15, 150, 70}, {3, 300, 5}};
  std::vector<Coding> codings(std::begin(kCodings), std::end(kCodings));
  codings.push_back({4, 138});
  for (const Coding& coding : codings) {
    for (const auto& [rows, depth, outputs] : shapes) {
      Layer layer({rows, depth}, outputs, coding);
      layer.bias = harness::random_floats(outputs, 7);
      const std::vector<float> x = harness::random_floats(rows * depth, 11);
      std::vector<Array> inputs = layer.inputs();
      inputs[IntegerLayer::kX] = Array(layer.shape, x);
      inputs[IntegerLayer::kXScale] = inputs[IntegerLayer::kXZero] = Array();
      std::vector<double> sums, sizes;
      std::vector<float> defined;
      for (int64_t index = 0; index < rows * outputs; ++index) {
        defined.push_back(weight_only_product(layer.weights, index % outputs, &at(x, index / outputs * depth)) +
                          at(layer.bias, index % outputs));
        sums.push_back(at(layer.bias, index % outputs));
        sizes.push_back(std::abs(sums.back()));
        for (int64_t column = 0; column < depth; ++column) {
          const double term =
              double{at(x, index / outputs * depth + column)} * layer.weights.value(index % outputs, column);
          sums.back() += term;
          sizes.back() += std::abs(term);
        }
      }
      harness::for_each_isa([&] {
        const std::vector<float> values = layer.run(inputs)[0].values();
        int wrong = 0;
        for (std::size_t index = 0; index < sums.size(); ++index)
          wrong += std::abs(values[index] - sums[index]) <= 1e-6 * sizes[index] ? 0 : 1;
        CHECK(wrong == 0);
        CHECK(first_difference(values, defined) == -1);
        if (coding.group_size != 32) return;
        harness::for_each_thread_count([&] { CHECK(first_difference(layer.run(inputs)[0].values(), values) == -1); });
      });
    }
  }
}
