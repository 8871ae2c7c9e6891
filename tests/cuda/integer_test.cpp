#include <limits>

#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::detail::CodeMatrix;
using torshq::detail::Epilogue;
using torshq::detail::IntegerLayer;
using torshq::detail::PackWeights;
using torshq::detail::UnpackWeights;
using torshq::detail::Window;

struct Coding {
  int bits = 8, group_size = 0;
  bool zeros = false;
};

struct Weights {
  Weights(std::int64_t rows, std::int64_t depth, Coding coding, int taps = 1, int groups = 1)
      : matrix{rows, depth, coding.bits, coding.group_size, taps, groups},
        scales(floats({rows, matrix.scales_per_row()}, 2, 1e-4F, 2e-3F)) {
    const int half = 1 << (coding.bits - 1);
    auto values = harness::random_integers<std::int8_t>(rows * depth, 1, -half, half - 1);
    if (coding.bits == 1) std::replace(values.begin(), values.end(), 0, 1);
    codes = Array({rows, depth}, values);
    if (coding.zeros) zeros = integers<float>({rows}, 3, -half, half - 1);
  }

  Array packed_on(Backend& backend) const {
    const Array packed({static_cast<std::int64_t>(backend.packed_bytes(matrix))}, DType::u8);
    return harness::run(backend, PackWeights{matrix}, {codes, scales, zeros}, {packed})[0];
  }

  // The packed weights go at `place` among the inputs.
  void check(const Kernel& kernel, std::vector<Array> inputs, std::size_t place, const std::vector<Array>& outputs,
             Tolerance tolerance = {}) const {
    inputs[place] = packed_on(gpu());
    const std::vector<Array> found = harness::run(gpu(), kernel, inputs, outputs);
    inputs[place] = packed_on(torshq::detail::cpu_backend());
    const std::vector<Array> expected = harness::run(kernel, inputs, outputs);
    for (std::size_t output = 0; output < outputs.size(); ++output) {
      if (outputs[output].present) compare(found[output], expected[output], tolerance);
    }
  }

  CodeMatrix matrix;
  Array codes, scales, zeros;
};

struct Layer {
  Shape x;
  std::int64_t outputs;
  Coding coding = {};
  Window window = {};
  int groups = 1;
};

// Once plain, and once with every stage, a range for each sample and x misaligned.
void check_layers(std::initializer_list<Layer> layers) {
  for (const Layer& layer : layers) {
    CAPTURE(layer.x.str());
    CAPTURE(layer.outputs);
    CAPTURE(layer.coding.bits);
    CAPTURE(layer.coding.group_size);
    const bool convolution = layer.x.rank() == 4;
    const int taps = layer.window.size[0] * layer.window.size[1];
    const Weights weights(layer.outputs, layer.x[-1] / layer.groups * taps, layer.coding, taps, layer.groups);
    const Shape shape = convolution ? windowed(layer.x, layer.window, layer.outputs) : Shape{layer.x[0], layer.outputs};
    const Array x = integers<std::uint8_t>(layer.x, 4, 0, 255);
    for (const bool staged : {false, true}) {
      CAPTURE(staged);
      IntegerLayer kernel{weights.matrix, convolution, layer.window, {}};
      if (staged) kernel.epilogue = {Epilogue::Activation::clip, -1, 6, 0, 255};
      std::vector<Array> inputs = staged ? every_stage(shape) : std::vector<Array>(Epilogue::kInputs);
      const Shape ranges = {staged ? layer.x[0] : 1};
      inputs.insert(inputs.end(), {staged && layer.x[0] == 3 ? misaligned(x) : x,
                                   floats(ranges, 5, 0.01F, 0.1F),
                                   integers<float>(ranges, 6, 1, 255),
                                   {}});
      weights.check(kernel, inputs, IntegerLayer::kPacked,
                    {Array(shape, DType::f32), staged ? Array(shape, DType::u8) : Array()});
    }
  }
}

TORSHQ_GPU_CASE("8-bit linear layers give the CPU's bits") {
  check_layers({{{1, 2}, 1}, {{3, 784}, 10}, {{130, 53}, 67, {8, 0, true}}, {{200, 1040}, 260, {8, 0, true}}});
}

TORSHQ_GPU_CASE("large 8-bit linear layers give the CPU's bits") {
  check_layers({{{2050, 1168}, 2044}, {{1400, 400}, 1404, {8, 0, true}}, {{16000, 128}, 64}});
}

TORSHQ_GPU_CASE("8-bit layers whose tiles pass through a ring give the CPU's bits") {
  check_layers({{{4500, 144}, 2052, {8, 0, true}}, {{130, 912}, 9000, {6}}, {{18000, 160}, 132}});
}

TORSHQ_GPU_CASE("low-bit linear layers give the CPU's bits") {
  check_layers({{{70, 784}, 132, {4}},
                {{5, 75}, 9, {3, 0, true}},
                {{33, 416}, 40, {2}},
                {{33, 410}, 40, {1}},
                {{9, 64}, 8, {6}}});
}

TORSHQ_GPU_CASE("groups of scales are summed in the CPU's order") {
  check_layers({{{70, 784}, 132, {4, 32}},
                {{3, 400}, 35, {8, 128}},
                {{1500, 96}, 1500, {2, 64}},
                {{9, 40}, 12, {4, 64}},
                {{9, 100}, 7, {4, 12}},
                {{2, 6, 5, 32}, 24, {4, 32}, square(3, 1, 1)}});
}

TORSHQ_GPU_CASE("groups may be shorter or longer than what is multiplied at once") {
  check_layers({{{67, 1008}, 45, {4, 96}},
                {{40, 912}, 68, {3, 256}},
                {{1300, 304}, 1540, {4, 128}},
                {{1300, 176}, 1540, {8, 16}},
                {{7, 2000}, 21, {8, 640}},
                {{2, 7, 5, 32}, 38, {4, 16}, square(3, 1, 1), 2}});
}

TORSHQ_GPU_CASE("layers on a few rows give the CPU's bits") {
  check_layers({{{1, 1040}, 70, {8, 0, true}},
                {{2, 1200}, 33, {4, 32}},
                {{4, 80}, 9, {1, 48}},
                {{16, 1}, 20},
                {{1, 2704}, 7500, {4, 128}},
                {{16, 2703}, 37, {4, 0, true}},
                {{17, 3216}, 132, {2, 64}},
                {{32, 3216}, 7500, {1}}});
}

TORSHQ_GPU_CASE("integer convolutions give the CPU's bits") {
  check_layers({{{3, 28, 27, 1}, 32, {}, square(3, 1, 1)},
                {{2, 23, 20, 3}, 64, {8, 0, true}, square(7, 2, 3)},
                {{40, 21, 20, 32}, 64, {}, square(3, 1, 1)},
                {{3, 14, 13, 80}, 136, {4, 0, true}, square(3, 2, 1)},
                {{2, 12, 17, 5}, 7, {1}, {{2, 3}, {3, 1}, {0, 2}, {2, 3}}}});
}

TORSHQ_GPU_CASE("first convolutions, and channels in fours and eights, give the CPU's bits") {
  check_layers({{{3, 23, 21, 3}, 16, {8, 0, true}, square(3, 2, 1)},
                {{2, 11, 14, 4}, 10, {4}, square(3, 1, 1), 2},
                {{2, 9, 11, 24}, 72, {8, 0, true}, square(3, 1, 1)},
                {{2, 9, 11, 20}, 33, {4, 32}, square(3, 2, 1)},
                {{5, 1240}, 33, {2}}});
}

TORSHQ_GPU_CASE("grouped and depthwise integer convolutions give the CPU's bits") {
  check_layers({{{2, 9, 8, 48}, 36, {}, square(3, 1, 1), 3},
                {{2, 9, 8, 10}, 6, {4, 0, true}, square(3, 1, 1), 2},
                {{3, 15, 10, 40}, 40, {8, 0, true}, square(3, 2, 1), 40},
                {{2, 13, 11, 24}, 24, {4}, square(5, 1, 2), 24},
                {{2, 9, 14, 7}, 7, {1}, square(3, 1, 0), 7},
                {{2, 1, 50, 12}, 12, {2, 0, true}, {{1, 5}, {1, 3}, {0, 4}, {1, 2}}, 12},
                {{9, 61, 59, 96}, 96, {}, square(3, 1, 1), 96},
                {{2, 7, 6, 8}, 16, {}, square(3, 1, 1), 8}});
}

TORSHQ_GPU_CASE("the largest sums of a group are exact") {
  for (const Coding coding : {Coding{8, 128}, Coding{4, 128}, Coding{4, 256}}) {
    Weights weights(3, 512, coding);
    const int least = -(1 << (coding.bits - 1));
    weights.codes = integers<std::int8_t>({3, 512}, 1, least, least);
    for (const int code : {0, 255}) {
      std::vector<Array> inputs(Epilogue::kInputs);
      inputs.insert(inputs.end(), {integers<std::uint8_t>({2, 512}, 1, code, code),
                                   floats({1}, 1),
                                   integers<float>({1}, 1, 255 - code, 255 - code),
                                   {}});
      weights.check(IntegerLayer{weights.matrix, false, {}, {}}, inputs, IntegerLayer::kPacked,
                    {Array({2, 3}, DType::f32), {}});
    }
  }
}

TORSHQ_GPU_CASE("results at and beside a tie get the CPU's codes") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float scale : {0.25F, 0.0237F, 3.1e-7F, 1e-39F, 2e38F}) {
    std::vector<float> results = {kInfinity, -kInfinity, std::nanf(""), 3e38F};
    for (int code = -140; code < 140; ++code) {
      const float tie = (static_cast<float>(code) + 0.5F) * scale;
      // Each in a run of its own, since one doubtful result makes its neighbours divide too.
      for (const float result : {tie, std::nextafter(tie, kInfinity), std::nextafter(tie, -kInfinity)}) {
        results.insert(results.end(), {0, result, 0, 0});
      }
    }
    const Shape shape = {static_cast<std::int64_t>(results.size()) / 4, 4};
    const Weights weights(4, 16, {});
    std::vector<Array> inputs(Epilogue::kInputs);
    inputs[Epilogue::kResidual] = Array(shape, results);
    inputs[Epilogue::kCodeScale] = Array({1}, std::vector{scale});
    inputs[Epilogue::kCodeZero] = Array({1}, std::vector{127.0F});
    inputs.insert(inputs.end(),
                  {integers<std::uint8_t>({shape[0], 16}, 1, 0, 0), floats({1}, 1), integers<float>({1}, 1, 0, 0), {}});
    weights.check(IntegerLayer{weights.matrix, false, {}, {Epilogue::Activation::none, 0, 0, 0, 255}}, inputs,
                  IntegerLayer::kPacked, {{}, Array(shape, DType::u8)});
  }
}

TORSHQ_GPU_CASE("a sum too deep for 32 bits is still exact") {
  for (const std::int64_t depth : {32768, 70000}) {
    Weights weights(3, depth, {8, 0, true});
    weights.codes = integers<std::int8_t>({3, depth}, 1, -128, -128);
    weights.zeros = integers<float>({3}, 1, 127, 127);
    std::vector<Array> inputs(Epilogue::kInputs);
    inputs.insert(inputs.end(),
                  {integers<std::uint8_t>({2, depth}, 1, 255, 255), floats({1}, 1), integers<float>({1}, 1, 0, 0), {}});
    weights.check(IntegerLayer{weights.matrix, false, {}, {}}, inputs, IntegerLayer::kPacked,
                  {Array({2, 3}, DType::f32), {}});
  }
}

constexpr Coding kCodings[] = {{8}, {8, 0, true}, {5, 7}, {4, 32}, {2, 12}, {2, 0, true}, {1, 128}, {1}};

TORSHQ_GPU_CASE("weight-only layers give the CPU's bits") {
  std::vector<Coding> codings(std::begin(kCodings), std::end(kCodings));
  codings.insert(codings.end(), {{4, 16}, {4, 200}});
  for (const Coding coding : codings) {
    for (const Shape& x : {Shape{1, 2324}, Shape{3, 100}, Shape{13, 1300}, Shape{70, 75}, Shape{33, 512}}) {
      const Weights weights(43, x[1], coding);
      const Shape shape = {x[0], 43};
      std::vector<Array> inputs = x[0] == 13 ? every_stage(shape) : std::vector<Array>();
      inputs.resize(IntegerLayer::kInputs);
      inputs[IntegerLayer::kX] = x[0] == 3 ? misaligned(floats(x, 4)) : floats(x, 4);
      weights.check(IntegerLayer{weights.matrix, false, {}, {}}, inputs, IntegerLayer::kPacked,
                    {Array(shape, DType::f32), {}});
    }
  }
  // Enough for the largest tiles, and for the widest blocks of channels.
  for (const Shape& sizes : {Shape{1100, 96, 2100}, Shape{1, 320, 9000}}) {
    const Weights weights(sizes[2], sizes[1], {4, 32});
    std::vector<Array> inputs(IntegerLayer::kInputs);
    inputs[IntegerLayer::kX] = floats({sizes[0], sizes[1]}, 4);
    weights.check(IntegerLayer{weights.matrix, false, {}, {}}, inputs, IntegerLayer::kPacked,
                  {Array({sizes[0], sizes[2]}, DType::f32), {}});
  }
}

TORSHQ_GPU_CASE("packed weights read back as on the CPU") {
  for (const Coding coding : kCodings) {
    const Weights weights(13, 75, coding);
    for (const Array& rows : {Array(), integers<std::int32_t>({20}, 7, 0, 12)}) {
      const std::int64_t count = rows.present ? 20 : 13;
      weights.check(UnpackWeights{weights.matrix}, {{}, rows}, UnpackWeights::kPacked,
                    {Array({count, 75}, DType::i8), Array({count, 75}, DType::f32),
                     Array({count, weights.matrix.scales_per_row()}, DType::f32), Array({count}, DType::f32)});
    }
  }
}

TORSHQ_GPU_CASE("codes that come from an estimate of the activation are the CPU's") {
  const Weights weights(1152, 128, {});
  const Shape shape = {2048, 1152};
  for (const auto activation : {Epilogue::Activation::gelu, Epilogue::Activation::gelu_tanh, Epilogue::Activation::silu,
                                Epilogue::Activation::hardswish}) {
    // The finer the codes, the more of them lie near a tie.
    for (const float step : {0.03F, 1e-3F, 1e-6F}) {
      std::vector<float> residuals = harness::random_floats(shape.numel(), 7, -6, 3);
      residuals[0] = std::nanf("");
      residuals[9] = -(residuals[5] = std::numeric_limits<float>::infinity());
      std::vector<Array> inputs = every_stage(shape);
      inputs[Epilogue::kResidual] = Array(shape, residuals);
      inputs[Epilogue::kCodeScale] = floats({1}, 0, step, step);
      inputs[Epilogue::kCodeZero] = floats({1}, 0, 170, 170);
      inputs.insert(inputs.end(), {integers<std::uint8_t>({2048, 128}, 4, 0, 255),
                                   floats({1}, 5, 0.01F, 0.02F),
                                   integers<float>({1}, 6, 100, 150),
                                   {}});
      weights.check(IntegerLayer{weights.matrix, false, {}, {activation, 0, 0, 0, 255}}, inputs, IntegerLayer::kPacked,
                    {{}, Array(shape, DType::u8)});
    }
  }
}

TORSHQ_GPU_CASE("weight-only layers that may round stay within their precision") {
  const std::vector<Layer> layers = {
      {{1, 4104}, 200, {4, 128}}, {{16, 512}, 7000, {4, 32}},       {{9, 328}, 70, {3, 0, true}},
      {{70, 640}, 33, {2, 64}},   {{300, 1024}, 520, {4, 64}},      {{20, 96}, 40, {8, 0, true}},
      {{12, 128}, 24, {1, 16}},   {{600, 584}, 3010, {4, 0, true}}, {{130, 1096}, 4400, {2, 64}}};
  for (const Layer& layer : layers) {
    CAPTURE(layer.x.str());
    const Weights weights(layer.outputs, layer.x[1], layer.coding);
    const Shape shape = {layer.x[0], layer.outputs};
    std::vector<Array> inputs(Epilogue::kInputs);
    inputs[Epilogue::kBias] = floats({layer.outputs}, 8, -1e-3F, 1e-3F);
    inputs.insert(inputs.end(), {layer.x[0] == 9 ? misaligned(floats(layer.x, 4)) : floats(layer.x, 4), {}, {}, {}});
    for (const auto precision : {torshq::MatmulPrecision::bf16, torshq::MatmulPrecision::f16}) {
      weights.check(IntegerLayer{weights.matrix, false, {}, {}, precision}, inputs, IntegerLayer::kPacked,
                    {Array(shape, DType::f32), {}}, {0, precision == torshq::MatmulPrecision::bf16 ? 1e-2 : 1.5e-3});
    }
  }
}

}  // namespace
