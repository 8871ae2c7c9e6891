// Training with 16-bit products, on whichever device is tested. The CPU rounds nothing.
#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "formats/quantize_ops.hpp"
#include "nn/transformer.hpp"
#include "ops/layers/attention.hpp"
#include "support/graph_checks.hpp"

namespace torshq::testing {
namespace {

// The result, and the gradients by `inputs`.
Tensors both_passes(MatmulPrecision precision, Mode mode, const Tensors& inputs,
                    const std::function<Tensor()>& forward) {
  const detail::AtExit restore([before = matmul_precision()] { set_matmul_precision(before); });
  set_matmul_precision(precision);
  const ModeScope scope(mode);
  Tensors results;
  {
    Tape tape;
    const Tensor y = forward();
    results = tape.gradients(sum(sin(y)), inputs);
    results.push_back(y);
  }
  drain();
  return results;
}

void check_near_f32(const Tensors& inputs, const std::function<Tensor()>& forward) {
  const Tensors exact = both_passes(MatmulPrecision::f32, Mode::eager, inputs, forward);
  const Tensors eager = both_passes(MatmulPrecision::bf16, Mode::eager, inputs, forward);
  const Tensors planned = both_passes(MatmulPrecision::bf16, Mode::deferred, inputs, forward);
  for (std::size_t at = 0; at < exact.size(); ++at) {
    CAPTURE(at);
    CHECK(norm(eager[at] - exact[at]).item() <= 0.02F * norm(exact[at]).item());
    CHECK(equal(planned[at], eager[at]));
  }
}

TEST_CASE("a transformer block in mixed precision stays near f32, with the same bits in every mode") {
  manual_seed(1);
  nn::TransformerLayerOptions options{1024, 0, [](const Tensor& x) { return gelu(x); }};
  options.batch_first = options.norm_first = options.causal = true;
  nn::TransformerEncoderLayer block(256, 4, options);
  block.to(test_device());
  // Enough rows for a GPU to round whole operands.
  Tensors inputs = block.parameters();
  inputs.push_back(parameter(randn({test_device().is_cuda() ? 16 : 1, 136, 256}, test_device())));
  check_near_f32(inputs, [&] { return block(inputs.back()); });
}

TEST_CASE("attention in mixed precision has gradients for shared heads and for a mask") {
  manual_seed(2);
  Tensors inputs;
  for (const Shape& shape : {Shape{2, 40, 4, 16}, {2, 2, 50, 16}, {2, 2, 50, 8}, {40, 50}})
    inputs.push_back(parameter(randn(shape, test_device())));
  check_near_f32(inputs, [&] {
    return scaled_dot_product_attention(transpose(inputs[0], 1, 2), inputs[1], inputs[2], {inputs[3], true});
  });
}

TEST_CASE("in mixed precision a GPU takes the slope of GELU and SiLU at the rounded input") {
  manual_seed(3);
  const Tensor x = parameter(randn({500}, test_device()));
  const Tensor rounded = parameter(test_device().is_cuda() ? x.to(DType::bf16).to(DType::f32) : x + 0);
  const detail::AtExit restore([before = matmul_precision()] { set_matmul_precision(before); });
  const auto result_and_slope = [](MatmulPrecision precision, const Tensor& at) {
    set_matmul_precision(precision);
    Tape tape;
    const Tensor y = gelu(at) + gelu(at, GeluForm::tanh) + silu(at);
    return Tensors{y, tape.gradients(sum(y), {at})[0]};
  };
  const Tensors mixed = result_and_slope(MatmulPrecision::bf16, x);
  CHECK(equal(mixed[0], result_and_slope(MatmulPrecision::f32, x)[0]));
  CHECK(equal(mixed[1], result_and_slope(MatmulPrecision::f32, rounded)[1]));
}

TEST_CASE("a large quantizer's mask waits on a GPU as bits" * doctest::skip(!test_device().is_cuda())) {
  manual_seed(4);
  const Tensor x = parameter(randn({2049, 2056}, test_device()));
  const detail::Grid grid{full({}, 0.01, DType::f32, test_device()), full({}, 128, DType::f32, test_device())};
  const auto in_use = [] { return static_cast<std::int64_t>(memory_stats(test_device()).bytes_in_use); };
  const std::int64_t before = in_use();
  Tape tape;
  const Tensor total = sum(detail::fake_quantized(x, grid, {}, detail::FakeQuantizeOp::Gradient::masked));
  CHECK(in_use() - before < x.numel() / 4);
  const Tensor slopes = tape.gradients(total, {x})[0], codes = round(x.detach() / grid.scale) + 128;
  CHECK(equal(slopes, logical_and(codes >= 0, codes <= 255).to(DType::f32)));
}

TEST_CASE("attention on tensor cores holds no scores in either pass" * doctest::skip(!test_device().is_cuda())) {
  const Tensor x = parameter(randn({4096, 16}, test_device()));
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  reset_peak_memory(test_device());
  both_passes(MatmulPrecision::bf16, Mode::eager, {x}, [&] { return scaled_dot_product_attention(x, x, tanh(x)); });
  CHECK(memory_stats(test_device()).bytes_peak - before < sizeof(float) * 4096 * 4096 / 10);
}

}  // namespace
}  // namespace torshq::testing
