// What fuses, and that fusing changes no bits.
#include <functional>
#include <map>

#include "formats/integer_attention.hpp"
#include "formats/quantize_ops.hpp"
#include "graph/capture.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/shape/indexing.hpp"
#include "support/graph_checks.hpp"
#include "support/kernel_harness.hpp"
#include "tensor/custom_op.hpp"

namespace torshq::testing {
namespace {

std::int64_t kernels_for(const std::function<Tensors()>& program) {
  const Tensors expected = program();
  const ModeScope deferred(Mode::deferred);
  const Tensors results = program();
  drain();
  const std::int64_t kernels = launch_stats().last_kernels;
  for (std::size_t place = 0; place < results.size(); ++place) {
    CHECK(results[place].to_vector() == expected[place].to_vector());
  }
  return kernels;
}

struct FusionOperands {
  Tensor x = computed_randn({37, 50}), y = computed_randn({37, 50});
  Tensor weight = computed_randn({19, 50}), bias = computed_randn({19}), residual = computed_randn({37, 19});
};

TEST_CASE_FIXTURE(FusionOperands, "a pointwise chain is one kernel, with its reductions") {
  CHECK(kernels_for([&] { return Tensors{tanh(x * y + 1) / (abs(y) + 2)}; }) == 1);
  CHECK(kernels_for([&] { return Tensors{sum(square(x - y), 0), amax(x, 0), amin(x, 0)}; }) == 1);
  CHECK(kernels_for([&] { return Tensors{sum(x * y, 0), sum(x * y, 1)}; }) == 2);
}

TEST_CASE_FIXTURE(FusionOperands, "a result that is read at other positions ends the fusion") {
  CHECK(kernels_for([&] { return Tensors{contiguous(transpose(x + 1, 0, 1))}; }) == 2);
  CHECK(kernels_for([&] { return Tensors{x - sum(x, 1, true)}; }) == 2);
  CHECK(kernels_for([&] { return Tensors{narrow(x * 2, 0, 1, 36) + narrow(y, 0, 0, 36)}; }) == 2);
}

TEST_CASE_FIXTURE(FusionOperands, "bias, residual and activation move into a product, in that order alone") {
  CHECK(kernels_for([&] { return Tensors{relu(residual + (linear(x, weight) + bias))}; }) == 1);
  CHECK(kernels_for([&] { return Tensors{gelu(linear(x, weight, bias))}; }) == 1);
  CHECK(kernels_for([&] { return Tensors{hardswish(linear(x, weight, bias))}; }) == 1);
  CHECK(kernels_for([&] { return Tensors{silu(linear(x, weight, bias) + linear(y, weight))}; }) == 2);
  CHECK(kernels_for([&] { return Tensors{relu(linear(x, weight)) + bias}; }) == 2);
  CHECK(kernels_for([&] { return Tensors{linear(x, weight) + residual + bias}; }) == 2);
  CHECK(kernels_for([&] {
          const Tensor product = linear(x, weight);
          return Tensors{product + product};
        }) == 2);
}

TEST_CASE_FIXTURE(FusionOperands, "codes are found before a concatenation or a repeat, and so by the products") {
  const detail::Grid grid{full({}, 0.05, DType::f32, x.device()), full({}, 100, DType::f32, x.device())};
  const Tensor other = computed_randn({23, 50}), twice = index_tensor({0, 0, 1, 1, 2, 2, 3, 3}, {8}, x.device());
  const auto codes = [&](const Tensor& values) {
    return detail::apply_one(detail::QuantizeOp(), {values, grid.scale, grid.zero});
  };
  const auto joined = [&] {
    return concat({relu(linear(narrow(x, 0, 0, 4), weight)), linear(narrow(y, 0, 0, 4), other)}, 1);
  };
  CHECK(kernels_for([&] { return Tensors{codes(joined())}; }) == 3);
  CHECK(kernels_for([&] { return Tensors{codes(index_select(joined(), 0, twice))}; }) == 4);
  CHECK(kernels_for([&] {
          const Tensor held = joined();
          return Tensors{codes(held), held};
        }) == 4);
}

TEST_CASE("values that come from bytes are not stored: sums, averages, pools and gathers read the bytes") {
  if (!test_device().is_cpu()) return;
  const auto number = [](double value) { return full({}, value, DType::f32); };
  const detail::Grid grid{number(0.03), number(120)}, next{number(0.02), number(7)};
  const Tensor x = permute(computed_randn({2, 12, 10, 24}), {0, 3, 1, 2}), gate = computed_randn({2, 24, 1, 1});
  const Tensor twice = index_tensor({0, 0, 1, 1, 11, 11}, {6}, x.device());
  const auto codes = [](const Tensor& values, const detail::Grid& on) {
    return detail::apply_one(detail::QuantizeOp(), {values, on.scale, on.zero});
  };
  const auto rounded = [&] { return detail::through_bytes(x, grid); };
  const auto temporary_bytes = [](const std::function<Tensors()>& program) {
    CHECK(kernels_for(program) > 0);
    const ModeScope deferred(Mode::deferred);
    const Tensors results = program();
    const std::size_t bytes = pending_memory().bytes_temporaries;
    drain();
    return bytes;
  };
  const auto floats = static_cast<std::size_t>(x.numel()) * sizeof(float);
  CHECK(equal(rounded(), detail::fake_quantized(x, grid, {})));
  CHECK(temporary_bytes([&] {
          const Tensor y = silu(rounded());
          return Tensors{mean(y, {2, 3}), codes(y * gate, next), narrow(y, 1, 4, 8) + 1};
        }) < floats);
  CHECK(temporary_bytes([&] { return Tensors{adaptive_avg_pool2d(rounded(), 1)}; }) < floats);
  CHECK(temporary_bytes([&] { return Tensors{codes(max_pool2d(relu(rounded()), 2), next)}; }) < floats);
  CHECK(temporary_bytes([&] { return Tensors{index_select(rounded(), 2, twice) * 0.25}; }) < floats);
  CHECK(kernels_for([&] {
          return Tensors{max_pool2d(log(rounded()), 2) > 0, adaptive_avg_pool2d(silu(rounded()), 1)};
        }) > 0);
}

TEST_CASE("a weight of 16 bits is multiplied as it is stored, with the bits of its f32 value") {
  if (!test_device().is_cpu()) return;
  const ExactScope exact;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const std::int64_t rows : {1, 3, 50}) {
      const Tensor x = computed_randn({rows, 300}), bias = computed_randn({129}),
                   half = computed_randn({129, 300}).to(dtype);
      for (const Tensor& weight : {half, transpose(contiguous(transpose(half, 0, 1)), 0, 1)}) {
        CHECK(kernels_for([&] { return Tensors{relu(linear(x, weight, bias))}; }) == 1);
        CHECK(equal(linear(x, weight, bias), linear(x, weight.to(DType::f32), bias)));
      }
    }
  }
}

TEST_CASE("a convolution makes no f32 copy of a weight of 16 bits") {
  if (!test_device().is_cpu()) return;
  manual_seed(1);
  const Tensor x = computed_randn({1, 64, 3, 3}).to(DType::f16), weight = computed_randn({96, 64, 3, 3}).to(DType::f16);
  const Tensor expected = conv2d(x.to(DType::f32), weight.to(DType::f32)).to(DType::f16);
  drain();
  const std::size_t before = memory_stats().bytes_in_use;
  reset_peak_memory();
  CHECK(equal(conv2d(x, weight), expected));
  CHECK(memory_stats().bytes_peak - before < static_cast<std::size_t>(weight.numel()));
}

struct ByteGrid {
  Tensor scale = counting_tensor({}, 0.013F), zero = counting_tensor({}, 117);

  Tensor codes_of(const Tensor& values) const { return detail::apply_one(detail::QuantizeOp(), {values, scale, zero}); }
};

TEST_CASE_FIXTURE(ByteGrid, "a norm writes its codes, in place of its values or beside them") {
  if (!test_device().is_cpu()) return;
  manual_seed(1);
  for (const Shape& shape : {Shape{1, 3}, {203, 83}, {6, 2100}}) {
    const Tensor x = computed_randn(shape), weight = computed_randn({shape[1]}), bias = computed_randn({shape[1]});
    const auto check = [&] {
      CHECK(kernels_for([&] { return Tensors{codes_of(layer_norm(x, {shape[1]}, weight, bias))}; }) == 1);
      CHECK(kernels_for([&] {
              const Tensor y = layer_norm(x, {shape[1]}, weight, bias);
              return Tensors{y, codes_of(y)};
            }) == 1);
      CHECK(kernels_for([&] {
              const Tensor y = layer_norm(x, {shape[1]});
              return Tensors{softmax(y), codes_of(y)};
            }) == 2);
    };
    harness::for_each_isa(check);
    harness::for_each_thread_count(check);
  }
}

TEST_CASE_FIXTURE(ByteGrid, "a norm leaves codes that are in another order, or on a grid that it does not know yet") {
  if (!test_device().is_cpu()) return;
  manual_seed(1);
  const Tensor x = computed_randn({9, 20});
  CHECK(kernels_for([&] {
          const Tensor y = layer_norm(x, {20});
          return Tensors{y, codes_of(flatten(transpose(y, 0, 1))), codes_of(narrow(y, 0, 1, 5))};
        }) == 3);
  CHECK(kernels_for([&] {
          const Tensor y = layer_norm(x, {20});
          return Tensors{y, detail::apply_one(detail::QuantizeOp(), {y, amax(y) / 100, zero})};
        }) > 1);
}

TEST_CASE_FIXTURE(ByteGrid, "attention scales its queries and keys, joins its heads, and writes codes") {
  if (!test_device().is_cpu()) return;
  manual_seed(1);
  for (const std::int64_t tokens : {3, 110}) {
    const Tensor parts = permute(computed_randn({2, tokens, 3, 3, 21}), {2, 0, 3, 1, 4});
    const Tensor seen = reshape(counting_tensor({2}), {2, 1, 1, 1}) > 1;  // the first sample sees nothing
    REQUIRE(seen.to_vector() == Floats{0, 1});
    for (const detail::AttentionBits bits : {detail::AttentionBits{}, {8, 8}, {0, 8}, {8, 0}}) {
      const auto joined = [&](bool has_values) {
        const Tensor query = select(parts, 0, 0) * 0.37, key = select(parts, 0, 1) * -1.3;
        const Tensor value = has_values ? select(parts, 0, 2) : Tensor();
        const Tensor y = bits.any() ? detail::apply_one(detail::on_integers({}, bits), {query, key, seen, value})
                                    : scaled_dot_product_attention(query, key, value, {seen});
        return flatten(transpose(y, 1, 2), 2);
      };
      // The other kernel writes the two factors.
      harness::for_each_isa([&] {
        CHECK(kernels_for([&] { return Tensors{joined(true)}; }) == 2);
        CHECK(kernels_for([&] { return Tensors{codes_of(joined(true))}; }) == 2);
        if (bits.any()) CHECK(kernels_for([&] { return Tensors{codes_of(joined(false))}; }) == 2);
      });
    }
  }
}

TEST_CASE("a column added to a square product is not taken for its bias") {
  const Tensor a = computed_randn({9, 9});
  const Tensor column = computed_randn({9, 1});
  CHECK(kernels_for([&] { return Tensors{matmul(a, a) + column}; }) == 2);
  CHECK(kernels_for([&] { return Tensors{transpose(matmul(a, a), 0, 1) + flatten(column)}; }) == 2);
}

TEST_CASE("a chain longer than a kernel can hold is cut") {
  Tensors terms;
  for (int term = 0; term < 70; ++term) terms.push_back(computed_randn({5, 7}));
  const std::int64_t kernels = kernels_for([&] {
    Tensor total = terms[0];
    for (const Tensor& term : terms) total = total * 0.5 + term;
    return Tensors{total};
  });
  CHECK(kernels > 1);
  CHECK(kernels < 6);
}

TEST_CASE_FIXTURE(FusionOperands, "the pending graph prints as Graphviz text, before and after fusion") {
  const ModeScope deferred(Mode::deferred);
  const Tensor result = sum(relu(linear(x, weight, bias)));
  const std::string before = pending_graph_dot(Fusion::before);
  const std::string after = pending_graph_dot(Fusion::after);
  CHECK_FALSE(result.is_computed());
  CHECK(before.find("digraph torshq {") == 0);
  CHECK(before.find("label=\"relu\\nmap [37, 19]\"") != std::string::npos);
  CHECK(before.find("d0k1 -> d0k2;") != std::string::npos);
  CHECK(after.find("label=\"linear+relu\\nmatmul [37, 19]\"") != std::string::npos);
  CHECK(after.find("d0k2") == std::string::npos);
}

TEST_CASE_FIXTURE(FusionOperands, "the profiler counts kernels under the ops that were fused into them") {
  const Profiler profiler;
  static_cast<void>(exp(x));
  const ModeScope deferred(Mode::deferred);
  for (int step = 0; step < 3; ++step) {
    const Tensor result = relu(linear(x, weight, bias));
    drain();
  }
  std::map<std::string, std::int64_t> calls;
  for (const Profiler::Row& row : profiler.rows()) calls[row.kernel + ": " + row.ops] = row.calls;
  CHECK(calls == std::map<std::string, std::int64_t>{{"map [37, 50]: exp", 1}, {"matmul [37, 19]: linear+relu", 3}});
  CHECK(profiler.str().find("matmul [37, 19]: linear+relu") != std::string::npos);
}

TEST_CASE_FIXTURE(FusionOperands, "a capture replays on new inputs, with the parameters of the moment") {
  Tensor w = parameter(weight);
  const auto model = [&](const Tensors& inputs) { return Tensors{relu(linear(inputs[0], w, bias)), inputs[1] * 2}; };
  const detail::Graph captured = detail::capture(model, {x, x});
  REQUIRE(captured.nodes.size() == 3);
  CHECK(captured.nodes[1].inputs == captured.nodes[0].outputs);
  CHECK(captured.nodes[2].inputs[0] == captured.input_slots[1]);
  w.assign(w * 3);
  const Tensors replayed = captured.run({y, x});
  const Tensors expected = model({y, x});
  CHECK(replayed[0].to_vector() == expected[0].to_vector());
  CHECK(replayed[1].to_vector() == expected[1].to_vector());
  CHECK_ERROR_SAYS(captured.run({residual, x}), "must be f32 [37, 50], but is f32 [37, 19]");
}

TEST_CASE("the first op to give a NaN is named, in every mode") {
  const Tensor x = tensor({4, -1, 9}, {3}, test_device());
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    const ModeScope scope(mode);
    const Tensor tainted = log(x);
    const NanCheckScope check;
    CHECK_ERROR_SAYS(sum(exp(sqrt(x * 2))), "sqrt gave a NaN; none of its inputs has one");
    CHECK_ERROR_SAYS(x + tainted, "add gave a NaN; its input 1 already had one");
    CHECK(sqrt(abs(x)).to_vector() == Floats{2, 1, 3});
  }
}

TEST_CASE("a tensor prints its elements, abridged when there are many") {
  CHECK(tensor({1, -2.5F, 3, 40, 5, 6}, {2, 3}).str() ==
        "tensor([[   1, -2.5,    3],\n        [  40,    5,    6]], shape [2, 3], f32, cpu)");
  CHECK(arange(5000).str() == "tensor([   0,    1,    2, ..., 4997, 4998, 4999], shape [5000], i64, cpu)");
  CHECK((ones({}) > 0).str() == "tensor(true, shape [], boolean, cpu)");
  CHECK(zeros({0, 3}).str() == "tensor([], shape [0, 3], f32, cpu)");
  CHECK(Tensor().str() == "tensor(undefined)");
}

}  // namespace
}  // namespace torshq::testing
