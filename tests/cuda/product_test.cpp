#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::MatmulPrecision;
using torshq::detail::Conv;
using torshq::detail::Epilogue;
using torshq::detail::Matmul;
using torshq::detail::Opcode;
using torshq::detail::Register;
using torshq::detail::Window;

// How a product is asked for.
struct Arithmetic {
  Arithmetic(MatmulPrecision rounded, bool ordered = false) : precision(rounded), exact(ordered) {}

  Tolerance tolerance() const {
    return {0, exact                                ? 0
               : precision == MatmulPrecision::f32  ? 5e-6
               : precision == MatmulPrecision::bf16 ? 8e-3
                                                    : 1.5e-3};
  }

  MatmulPrecision precision;
  bool exact;
};
const Arithmetic kExact(MatmulPrecision::f32, true);

std::vector<Array> without_stages(const Array& first, const Array& second) {
  std::vector<Array> inputs(Epilogue::kInputs);
  inputs.insert(inputs.end(), {first, second});
  return inputs;
}

Shape product_shape(const Array& a, const Array& b) {
  Shape shape = a.layout.shape;
  shape[-1] = b.layout.shape[-1];
  return shape;
}

void check_matmul(const Array& a, const Array& b, Arithmetic how) {
  CAPTURE(a.layout.shape.str());
  CAPTURE(a.layout.strides.str());
  CAPTURE(b.layout.strides.str());
  Array output(product_shape(a, b), DType::f32);
  output.misaligned = a.misaligned;
  check_against_cpu(Matmul{how.precision, {}, how.exact}, without_stages(a, b), {output, {}}, how.tolerance());
}

void check_transposes(std::int64_t m, std::int64_t k, std::int64_t n, Arithmetic how) {
  for (const Array& a : {floats({m, k}, 1), permuted(floats({k, m}, 1), {1, 0})}) {
    for (const Array& b : {floats({k, n}, 2), permuted(floats({n, k}, 2), {1, 0})}) check_matmul(a, b, how);
  }
}

void check_matmuls(Arithmetic how) {
  check_transposes(64, 784, 132, how);
  check_transposes(37, 53, 11, how);
  check_transposes(1, 300, 5, how);
  check_transposes(3, 9001, 2, how);
  check_transposes(640, 516, 524, how);
  check_matmul(floats({2500, 40}, 1), floats({40, 1020}, 2), how);
  check_matmul(floats({3, 0}, 1), floats({0, 5}, 2), how);
  check_matmul(misaligned(floats({640, 513}, 1)), misaligned(floats({513, 523}, 2)), how);
  check_matmul(permuted(floats({3, 10, 4, 8}, 1), {0, 2, 1, 3}), permuted(floats({3, 60, 4, 8}, 2), {0, 2, 3, 1}), how);
  check_matmul(floats({50, 1, 210}, 1), floats({50, 210, 32}, 2), how);
  check_matmul(floats({6, 300, 260}, 1), floats({260, 320}, 2).viewed({{6, 260, 320}, {0, 320, 1}}), how);
  check_matmul(floats({40, 90}, 1).viewed({{20, 30}, {180, 3}}), floats({30}, 2).viewed({{30, 12}, {1, 0}}), how);
}

TORSHQ_GPU_CASE("matmul in f32 matches the CPU") { check_matmuls(MatmulPrecision::f32); }
TORSHQ_GPU_CASE("an exact matmul gives the CPU's bits") { check_matmuls(kExact); }
TORSHQ_GPU_CASE("matmul in tf32 is close to the CPU") { check_matmuls(MatmulPrecision::tf32); }
TORSHQ_GPU_CASE("matmul in bf16 is close to the CPU") { check_matmuls(MatmulPrecision::bf16); }
TORSHQ_GPU_CASE("matmul in f16 is close to the CPU") { check_matmuls(MatmulPrecision::f16); }

Array narrowed(const Array& array, DType type) {
  std::vector<std::uint16_t> bits;
  for (const float value : array.values()) {
    bits.push_back(type == DType::f16 ? torshq::detail::float_to_f16(value) : torshq::detail::float_to_bf16(value));
  }
  return {array.layout.shape, bits, type};
}

TORSHQ_GPU_CASE("matmul of halves sums in f32 and rounds once") {
  for (const DType type : {DType::f16, DType::bf16}) {
    for (const Shape& sizes : {Shape{33, 900, 21}, Shape{48, 64, 40}, Shape{640, 512, 528}}) {
      const Array a = narrowed(floats({sizes[0], sizes[1]}, 1), type),
                  b = narrowed(floats({sizes[1], sizes[2]}, 2), type);
      const Shape shape = product_shape(a, b);
      const Array expected =
          harness::run(Matmul{}, without_stages({a.layout.shape, widened(a)}, {b.layout.shape, widened(b)}),
                       {Array(shape, DType::f32), {}})[0];
      compare(harness::run(gpu(), Matmul{}, without_stages(a, b), {Array(shape, type), {}})[0], expected,
              {type == DType::f16 ? 0x1p-11 : 0x1p-8, 1e-5});
    }
  }
}

// The stages, fused, give the bits that a Map gives on the plain product.
template <class Descriptor>
void check_epilogue(Descriptor kernel, const Array& first, const Array& second, const Shape& shape, bool with_gelu) {
  CAPTURE(shape.str());
  const Array values(shape, DType::f32), codes(shape, DType::u8);
  std::vector<Array> inputs = every_stage(shape), spread;
  for (const Array& stage : inputs) spread.push_back(stage.viewed(stage.layout.broadcast_to(shape)));
  spread.push_back(harness::run(gpu(), kernel, without_stages(first, second), {values, {}})[0]);
  Assembler program(shape.numel());
  for (std::uint32_t slot = 0; slot < spread.size(); ++slot) program.load(slot);
  Register v = program.apply(Opcode::add, DType::f32, Epilogue::kInputs, Epilogue::kBias);
  v = program.apply(Opcode::scale_shift, DType::f32, v, Epilogue::kScale, Epilogue::kShift);
  v = program.apply(Opcode::add, DType::f32, v, Epilogue::kResidual);
  v = program.apply(with_gelu ? Opcode::gelu : Opcode::clip, DType::f32, v, 0, 0, -1, 6);
  program.store(v);
  program.store(program.apply(Opcode::quantize, DType::u8, v, Epilogue::kCodeScale, Epilogue::kCodeZero, 0, 255));
  const std::vector<Array> expected = harness::run(gpu(), program.map, spread, program.outputs);

  kernel.epilogue = {with_gelu ? Epilogue::Activation::gelu : Epilogue::Activation::clip, -1, 6, 0, 255};
  inputs.insert(inputs.end(), {first, second});
  const std::vector<Array> both = harness::run(gpu(), kernel, inputs, {values, codes});
  compare(both[0], expected[0]);
  compare(both[1], expected[1]);
  compare(harness::run(gpu(), kernel, inputs, {{}, codes})[1], expected[1]);
}

TORSHQ_GPU_CASE("fusing an epilogue into a float product changes no bits") {
  check_epilogue(Matmul{}, floats({2, 37, 20}, 1), floats({2, 20, 11}, 2), {2, 37, 11}, false);
  check_epilogue(Matmul{}, floats({30, 2000}, 1), floats({2000, 24}, 2), {30, 24}, true);
  check_epilogue(Matmul{}, floats({640, 512}, 1), floats({512, 520}, 2), {640, 520}, true);
  for (const int groups : {1, 2, 24}) {
    const Conv conv{Conv::Pass::forward, square(3, 1, 1), groups, MatmulPrecision::tf32, {}};
    check_epilogue(conv, floats({2, 9, 7, 24}, 1), floats({24, 24 / groups, 3, 3}, 2), {2, 9, 7, 24}, false);
  }
}

struct Layer {
  Shape x;
  std::int64_t outputs;
  Window window;
  int groups = 1;
};

void check_convolutions(Arithmetic how, std::initializer_list<Layer> layers) {
  for (const Layer& layer : layers) {
    CAPTURE(layer.x.str());
    const Array x = floats(layer.x, 1), dy = floats(windowed(layer.x, layer.window, layer.outputs), 2);
    const Array weight =
        floats({layer.outputs, layer.x[3] / layer.groups, layer.window.size[0], layer.window.size[1]}, 3);
    const auto check_pass = [&](Conv::Pass pass, const Array& first, const Array& second, const Array& like) {
      CAPTURE(static_cast<int>(pass));
      check_against_cpu(Conv{pass, layer.window, layer.groups, how.precision, {}, how.exact},
                        without_stages(first, second), {Array(like.layout.shape, DType::f32), {}}, how.tolerance());
    };
    check_pass(Conv::Pass::forward, x, weight, dy);
    check_pass(Conv::Pass::input_gradient, dy, weight, x);
    if (!how.exact) check_pass(Conv::Pass::weight_gradient, dy, x, weight);
  }
}

void check_dense_convolutions(Arithmetic how) {
  check_convolutions(how, {{{3, 9, 11, 1}, 32, square(3, 1, 1)},
                           {{2, 23, 20, 3}, 20, square(7, 2, 3)},
                           {{20, 30, 29, 64}, 128, square(3, 1, 1)},
                           {{5, 14, 13, 128}, 72, square(3, 2, 1)},
                           {{2, 8, 7, 36}, 40, square(1, 2, 0)},
                           {{2, 21, 16, 4}, 8, square(6, 5, 1)},
                           {{2, 1, 15, 4}, 8, {{1, 4}, {2, 4}, {0, 3}, {1, 2}}},
                           {{2, 12, 17, 5}, 7, {{2, 3}, {3, 1}, {0, 2}, {2, 3}}}});
}

TORSHQ_GPU_CASE("convolution in f32 matches the CPU in all three passes") {
  check_dense_convolutions(MatmulPrecision::f32);
}
TORSHQ_GPU_CASE("an exact convolution gives the CPU's bits") { check_dense_convolutions(kExact); }
TORSHQ_GPU_CASE("convolution in tf32 is close to the CPU") { check_dense_convolutions(MatmulPrecision::tf32); }
TORSHQ_GPU_CASE("convolution in bf16 is close to the CPU") { check_dense_convolutions(MatmulPrecision::bf16); }

TORSHQ_GPU_CASE("grouped and depthwise convolutions match the CPU") {
  for (const Arithmetic how : {Arithmetic(MatmulPrecision::f32), Arithmetic(MatmulPrecision::f16), kExact}) {
    check_convolutions(how, {{{2, 9, 8, 24}, 36, square(3, 1, 1), 3},
                             {{4, 31, 20, 40}, 40, square(3, 2, 1), 40},
                             {{2, 1, 19, 6}, 12, {{1, 5}, {1, 1}, {0, 2}}, 6}});
  }
}

}  // namespace
