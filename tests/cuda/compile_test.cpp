// Generated code compiles for each generation of card. This needs no GPU.
#include "cuda/card.hpp"
#include "gpu.hpp"

namespace {

using namespace torshq::detail;
using gpu_test::Assembler;
using gpu_test::square;
using torshq::DType;
using torshq::Shape;

struct Description {
  Shape shape;
  DType dtype = DType::f32;
  bool present = true;
};
const Description kAbsent = {{}, DType::f32, false};

void check_compiles(int architecture, const Kernel& kernel, const std::vector<Description>& inputs,
                    const std::vector<Description>& outputs) {
  gpu::Signature signature{&kernel, {}, {}};
  for (std::size_t place = 0; place < inputs.size() + outputs.size(); ++place) {
    const bool input = place < inputs.size();
    const Description& operand = input ? inputs[place] : outputs[place - inputs.size()];
    (input ? signature.inputs : signature.outputs)
        .push_back(operand.present ? gpu::view_of(place, operand.dtype, Layout::dense(operand.shape), gpu::kVectorBytes)
                                   : gpu::View{});
  }
  const gpu::Target target = gpu::choose_target(architecture, architecture, 4);
  REQUIRE(target.native);
  for (const gpu::Task& task : gpu::lower(signature, target).tasks) {
    CAPTURE(std::string(task.name));
    CHECK(gpu::compile_task(task, target).substr(1, 3) == "ELF");
  }
}

std::vector<Description> with_bias(std::int64_t channels, const std::vector<Description>& operands) {
  std::vector<Description> inputs(Epilogue::kInputs, kAbsent);
  inputs[Epilogue::kBias] = {{channels}};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return inputs;
}

void check_integer_layer(int architecture, const CodeMatrix& matrix, const Description& x) {
  const Description one = x.dtype == DType::u8 ? Description{{1}} : kAbsent;
  const bool convolution = x.shape.rank() == 4;
  Shape y = x.shape;
  y[-1] = matrix.rows;
  check_compiles(architecture, IntegerLayer{matrix, convolution, convolution ? square(3, 1, 1) : Window{}, {}},
                 with_bias(matrix.rows, {x, one, one, {{1}, DType::u8}}), {{y}, kAbsent});
}

TEST_CASE("products compile for plain cores, warps and warpgroups") {
  for (const int architecture : {75, 80, 90}) {
    CAPTURE(architecture);
    check_integer_layer(architecture, {256, 288, 8, 0, 9}, {{2, 16, 16, 32}, DType::u8});
    check_integer_layer(architecture, {32, 64, 4, 32}, {{2, 64}, DType::u8});
    const auto precision = architecture == 90 ? torshq::MatmulPrecision::tf32 : torshq::MatmulPrecision::bf16;
    check_compiles(architecture, Conv{Conv::Pass::weight_gradient, square(3, 1, 1), 1, precision, {}},
                   with_bias(1, {{{8, 9, 9, 32}}, {{8, 9, 9, 16}}}), {{{32, 16, 3, 3}}, kAbsent});
  }
}

TEST_CASE("the other products compile") {
  check_integer_layer(90, {32, 27, 4, 32, 9}, {{2, 6, 5, 3}, DType::u8});
  check_integer_layer(90, {32, 9, 1, 0, 9, 32}, {{2, 6, 5, 32}, DType::u8});
  for (const std::int64_t rows : {2, 40}) check_integer_layer(90, {32, 64, 4, 32}, {{rows, 64}});
  check_integer_layer(90, {32, 27, 4, 12, 9}, {{2, 6, 5, 3}, DType::u8});
  check_compiles(90, Conv{Conv::Pass::input_gradient, square(3, 2, 1), 8, {}, {}},
                 with_bias(8, {{{2, 5, 5, 8}}, {{8, 1, 3, 3}}}), {{{2, 9, 9, 8}}, kAbsent});
  const CodeMatrix matrix{4, 10, 2};
  const Description codes{{4, 10}, DType::i8}, packed{{1}, DType::u8};
  check_compiles(90, PackWeights{matrix}, {codes, {{4, 1}}, kAbsent}, {packed});
  check_compiles(90, UnpackWeights{matrix}, {packed, kAbsent}, {codes, {{4, 10}}, kAbsent, kAbsent});
}

TEST_CASE("attention compiles for warps and warpgroups") {
  const Description rows{{2, 70, 64}, DType::bf16}, statistics{{2, 70, 2}};
  for (const int architecture : {80, 90}) {
    const Description mask = architecture == 80 ? Description{{2, 70, 70}, DType::boolean} : kAbsent;
    check_compiles(architecture, RoundedAttention{DType::bf16, 1, true}, {rows, rows, rows, mask},
                   {rows, statistics, kAbsent});
    check_compiles(architecture, RoundedAttention{DType::bf16, 1, true, true},
                   {rows, rows, rows, mask, rows, statistics, rows}, {rows, rows, rows});
  }
}

TEST_CASE("integer attention and rounded weights compile") {
  const Description rows{{2, 600, 72}}, one{{1}};
  check_compiles(80, IntegerAttention{}, {rows, rows, rows, {{2, 600, 600}}}, {rows});
  check_compiles(90, IntegerAttention{1, true}, {rows, rows, rows, kAbsent, one, one}, {{rows.shape, DType::u8}});
  for (const std::int64_t count : {3, 200}) {
    check_compiles(80, IntegerLayer{{32, 64, 4, 32}, false, {}, {}, torshq::MatmulPrecision::bf16},
                   with_bias(32, {{{count, 64}}, kAbsent, kAbsent, {{1}, DType::u8}}), {{{count, 32}}, kAbsent});
  }
}

TEST_CASE("the kernels with a ring of stages compile") {
  check_integer_layer(90, {384, 128}, {{256, 128}, DType::u8});
  check_compiles(90, IntegerLayer{{32, 64, 4, 32}, false, {}, {}, torshq::MatmulPrecision::f16},
                 with_bias(32, {{{100, 64}}, kAbsent, kAbsent, {{1}, DType::u8}}), {{{100, 32}}, kAbsent});
}

TEST_CASE("every opcode and fold compiles") {
  Assembler program(1, 100001, 1);
  Register value = program.load(0, DType::bf16);
  for (auto code = static_cast<int>(Opcode::constant); code <= static_cast<int>(Opcode::in_code_range); ++code) {
    value = program.apply(static_cast<Opcode>(code), DType::f32, value, 0, 1);
  }
  program.store(program.apply(Opcode::cast, DType::f16, value));
  for (const Fold fold : {Fold::sum, Fold::min}) program.store(value, fold);
  check_compiles(75, program.map, {{{100001}, DType::bf16}}, {{{100001}, DType::f16}, {{1}}, {{1}}});
}

TEST_CASE("the remaining kernels compile") {
  const Description images{{2, 4, 6, 8}}, pooled{{2, 2, 3, 8}}, block{{2, 3, 700}}, indices{{2, 3, 700}, DType::i64};
  check_compiles(90, Pooling{Pooling::Kind::max, square(2, 2, 0)}, {{images.shape, DType::u8}},
                 {{pooled.shape, DType::u8}, kAbsent});
  check_compiles(90, Pooling{Pooling::Kind::average_gradient, {}, true, true}, {pooled}, {images});
  check_compiles(90, Softmax{}, {block}, {block});
  check_compiles(90, Normalize{}, {images, {{8}}, kAbsent}, {images, kAbsent, kAbsent});
  check_compiles(90, Gather{}, {block, indices}, {block});
  check_compiles(90, ScatterAdd{}, {block, indices}, {block});
  check_compiles(90, Paste{{Layout::dense(pooled.shape)}}, {images, {{1}, DType::i32}, pooled}, {images});
  const Description counts{{2, 16}, DType::i64};
  check_compiles(90, Histogram{}, {{{2, 9}}, {{2}}, counts, {{2}}}, {counts});
}

}  // namespace
