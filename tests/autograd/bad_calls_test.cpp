// A bad call throws at once, names the op and the values, and leaves everything usable.
#include <doctest/doctest.h>

#include <string>

#include "all_ops.hpp"
#include "support/devices.hpp"

namespace torshq {
namespace {

using testing::test_device;

struct BadCall {
  const char* op;
  const char* values;  // parts of the message, with bars between them
  Tensor (*call)();
};
#define TORSHQ_BAD(op, values, ...)             \
  {                                             \
#op, values, [] { return op(__VA_ARGS__); } \
  }

Tensor floats(const Shape& shape) { return ones(shape, test_device()); }
Tensor typed(DType dtype, const Shape& shape) { return full(shape, 1, dtype, test_device()); }
Tensor places(const std::vector<std::int64_t>& values) {
  return index_tensor(values, {static_cast<std::int64_t>(values.size())}, test_device());
}
Tensor matrix() { return floats({2, 3}); }
Tensor images() { return floats({2, 4, 5, 6}); }

const BadCall kBasicCalls[] = {
    TORSHQ_BAD(tensor, "[2, 3]|6|2", {1, 2}, {2, 3}),
    TORSHQ_BAD(from_memory, "[2]|null", nullptr, {2}, DType::f32),
    TORSHQ_BAD(zeros, "[2, -3]|negative", {2, -3}),
    TORSHQ_BAD(randn, "too many", {1 << 30, 1 << 30, 1 << 30}),
    TORSHQ_BAD(arange, "1|5|0", 1, 5, 0),
    TORSHQ_BAD(randint, "4|3", 4, 3, {2}),
    TORSHQ_BAD(add, "[2, 3]|[4]", matrix(), floats({4})),
    TORSHQ_BAD(mul, "tensor", 2, 3),
    TORSHQ_BAD(relu, "undefined", Tensor()),
    TORSHQ_BAD(where, "[2, 3]|[2]", matrix() > 0, floats({2}), 0),
    TORSHQ_BAD(hardtanh, "2|1", matrix(), 2, 1),
    TORSHQ_BAD(glu, "[2, 3]", matrix()),
    TORSHQ_BAD(dropout, "1.5", matrix(), 1.5F, true),
    TORSHQ_BAD(reshape, "[2, 3]|[4, -1]", matrix(), {4, -1}),
    TORSHQ_BAD(reshape, "[-1, -1]", matrix(), {-1, -1}),
    TORSHQ_BAD(flatten, "axis 1|axis 0", matrix(), 1, 0),
    TORSHQ_BAD(unflatten, "[2, 2]", matrix(), 1, {2, 2}),
    TORSHQ_BAD(squeeze, "axis 2|[2, 3]", matrix(), 2),
    TORSHQ_BAD(unsqueeze, "axis 3|[2, 3]", matrix(), 3),
    TORSHQ_BAD(transpose, "axis -3|[2, 3]", matrix(), 0, -3),
    TORSHQ_BAD(permute, "twice", matrix(), {1, -1}),
    TORSHQ_BAD(expand, "[2, 3]|[4, 3]", matrix(), {4, 3}),
    TORSHQ_BAD(slice, "step|0", matrix(), 0, 0, 2, 0),
    TORSHQ_BAD(narrow, "[2, 3]", matrix(), 1, 2, 2),
    TORSHQ_BAD(select, "index 3|[2, 3]", matrix(), 1, 3),
    TORSHQ_BAD(repeat, "[2, 3]|[2]", matrix(), {2}),
    TORSHQ_BAD(concat, "[2, 3]|[2, 4]", {matrix(), floats({2, 4})}, 0),
    TORSHQ_BAD(concat, "", {}, 0),
    TORSHQ_BAD(stack, "[2, 3]|[3]", {matrix(), floats({3})}),
    TORSHQ_BAD(slice_update, "[2, 3]|[2, 2]", matrix(), floats({2, 2}), 1, 2),
    TORSHQ_BAD(slice_update, "0 to 1|is 2", matrix(), floats({2, 2}), 1, places({2})),
    TORSHQ_BAD(sum, "twice", matrix(), {1, -1}),
    TORSHQ_BAD(mean, "axis 2|[2, 3]", matrix(), 2),
    TORSHQ_BAD(amax, "[2, 0]", floats({2, 0}), 1),
    TORSHQ_BAD(argmin, "[0]", floats({0})),
    TORSHQ_BAD(matmul, "[2, 3]", matrix(), matrix()),
    TORSHQ_BAD(matmul, "[2, 1, 3]|[5, 3, 1]", floats({2, 1, 3}), floats({5, 3, 1})),
    TORSHQ_BAD(matmul, "f32|f16", matrix(), typed(DType::f16, {3, 2})),
    TORSHQ_BAD(linear, "[2, 3]|[3, 4]", matrix(), floats({3, 4})),
    TORSHQ_BAD(linear, "bias|[3]|[4, 3]", matrix(), floats({4, 3}), floats({3})),
};

const BadCall kWindowCalls[] = {
    TORSHQ_BAD(conv2d, "[2, 4, 5, 6]|[7, 3, 2, 2]", images(), floats({7, 3, 2, 2})),
    TORSHQ_BAD(conv2d, "[2, 3]|height", matrix(), floats({7, 3, 2, 2})),
    TORSHQ_BAD(conv2d, "[7, 4, 2]|4 axes", images(), floats({7, 4, 2})),
    TORSHQ_BAD(conv2d, "bias|[4]|[7]", images(), floats({7, 4, 2, 2}), floats({4})),
    TORSHQ_BAD(conv2d, "stride|is 0", images(), floats({7, 4, 2, 2}), {}, 0),
    TORSHQ_BAD(conv2d, "padding|is -1", images(), floats({7, 4, 2, 2}), {}, 1, {0, 0, -1, 0}),
    TORSHQ_BAD(conv2d, "spans 7|height, 5", images(), floats({7, 4, 3, 2}), {}, 1, 0, 3),
    TORSHQ_BAD(conv2d, "7|2 groups", images(), floats({7, 2, 2, 2}), {}, 1, 0, 1, 2),
    TORSHQ_BAD(conv2d, "0 groups", images(), floats({7, 2, 2, 2}), {}, 1, 0, 1, 0),
    TORSHQ_BAD(conv2d, "u8", typed(DType::u8, {1, 1, 2, 2}), floats({1, 1, 1, 1})),
    TORSHQ_BAD(conv2d, "f32|bf16", images(), typed(DType::bf16, {7, 4, 2, 2})),
    TORSHQ_BAD(conv1d, "spans 4|3", matrix(), floats({1, 2, 4})),
    TORSHQ_BAD(conv_transpose2d, "4 channels|takes 3", images(), floats({3, 4, 2, 2})),
    TORSHQ_BAD(conv_transpose2d, "output padding, 2", images(), floats({4, 3, 2, 2}), {}, 2, 0, 2),
    TORSHQ_BAD(conv_transpose1d, "extent of -2", matrix(), floats({2, 1, 2}), {}, 1, 3),
    TORSHQ_BAD(max_pool2d, "spans 6|height, 5", images(), 6),
    TORSHQ_BAD(max_pool2d, "kernel size|is 0", images(), 0),
    TORSHQ_BAD(max_pool2d, "covers nothing", images(), 2, 2, 2),
    TORSHQ_BAD(max_pool1d, "dilation 4|covers nothing", matrix(), 2, 1, 1, 4),
    TORSHQ_BAD(avg_pool2d, "i32", typed(DType::i32, {1, 1, 2, 2}), 2),
    TORSHQ_BAD(adaptive_avg_pool2d, "[2, 4, -1, 3]", images(), {-1, 3}),
    TORSHQ_BAD(adaptive_avg_pool1d, "nothing to pool", floats({2, 0}), 1),
    TORSHQ_BAD(interpolate, "[2, 4, 5, 6]|got 1", images(), {7}),
    TORSHQ_BAD(interpolate, "[2, 4, 7, 0]", images(), {7, 0}),
    TORSHQ_BAD(interpolate, "align_corners", images(), {7, 8}, Interpolation::nearest, true),
};

const BadCall kLayerCalls[] = {
    TORSHQ_BAD(batch_norm, "running mean|[3]|[4]", images(), floats({3}), floats({4})),
    TORSHQ_BAD(batch_norm, "both", images(), {}, {}),
    TORSHQ_BAD(batch_norm, "more than one|[1, 3]", floats({1, 3}), {}, {}, {}, {}, true),
    TORSHQ_BAD(batch_norm, "[3]|channels", floats({3}), floats({3}), floats({3})),
    TORSHQ_BAD(layer_norm, "[2, 3]|[2]", matrix(), {2}),
    TORSHQ_BAD(layer_norm, "bias|[2]|[3]", matrix(), {3}, {}, floats({2})),
    TORSHQ_BAD(rms_norm, "eps must|-1", matrix(), {3}, {}, -1),
    TORSHQ_BAD(group_norm, "4 channels|3 groups", images(), 3),
    TORSHQ_BAD(softmax, "axis 2|[2, 3]", matrix(), 2),
    TORSHQ_BAD(log_softmax, "i64", places({1})),
    TORSHQ_BAD(mse_loss, "[2, 1]|[2]", floats({2, 1}), floats({2})),
    TORSHQ_BAD(l1_loss, "target|i64", floats({1}), places({1})),
    TORSHQ_BAD(huber_loss, "delta|0", matrix(), matrix(), Reduction::mean, 0),
    TORSHQ_BAD(smooth_l1_loss, "beta|-1", matrix(), matrix(), Reduction::mean, -1),
    TORSHQ_BAD(quantile_loss, "[2, 3]|2 quantiles", matrix(), floats({2}), {0.1F, 0.9F}),
    TORSHQ_BAD(quantile_loss, "90", matrix(), floats({2}), {0.1F, 0.5F, 90}),
    TORSHQ_BAD(binary_cross_entropy, "[4, 1, 1]|[2, 3]", matrix(), matrix(), Reduction::mean, floats({4, 1, 1})),
    TORSHQ_BAD(cross_entropy, "0 to 2|element 1 is 3", matrix(), places({0, 3})),
    TORSHQ_BAD(cross_entropy, "element 1 is -1", matrix(), places({-100, -1})),
    TORSHQ_BAD(cross_entropy, "element 0 is 4", matrix(), places({4, 255}), {Reduction::mean, {}, 255}),
    TORSHQ_BAD(cross_entropy, "is 3", matrix(), places({0, 2}) + 1),
    TORSHQ_BAD(cross_entropy, "[2, 3]|[2]|[3]", matrix(), places({0, 1, 2})),
    TORSHQ_BAD(cross_entropy, "[2, 3]|[2]|i64", matrix(), floats({2})),
    TORSHQ_BAD(cross_entropy, "u8", matrix(), typed(DType::u8, {2})),
    TORSHQ_BAD(cross_entropy, "smoothing|2", matrix(), places({0, 1}), {Reduction::mean, {}, -100, 2}),
    TORSHQ_BAD(nll_loss, "[2]|3 classes", matrix(), places({0, 1}), {Reduction::mean, floats({2})}),
    TORSHQ_BAD(scaled_dot_product_attention, "[2, 3]|[2, 4]", matrix(), floats({2, 4}), matrix()),
    TORSHQ_BAD(scaled_dot_product_attention, "value [5, 3]|[2, 3]", matrix(), matrix(), floats({5, 3})),
    TORSHQ_BAD(attention_weights, "[4, 1, 2]|[2, 2]", matrix(), matrix(), {floats({4, 1, 2})}),
    TORSHQ_BAD(attention_weights, "mask|i64", matrix(), matrix(), {places({1, 0})}),
    TORSHQ_BAD(attention_weights, "dropout|2", matrix(), matrix(), {{}, false, 2}),
};

const BadCall kIndexingCalls[] = {
    TORSHQ_BAD(gather, "[1]|[2, 3]", matrix(), 0, places({0})),
    TORSHQ_BAD(gather, "[3, 1]|[2, 3]", matrix(), 1, typed(DType::i64, {3, 1})),
    TORSHQ_BAD(gather, "is 3", floats({3}), 0, places({3})),
    TORSHQ_BAD(index_select, "is -1", matrix(), 0, places({-1})),
    TORSHQ_BAD(index_select, "f32", matrix(), 0, floats({1})),
    TORSHQ_BAD(embedding, "0 to 1|is 2", places({2}), matrix()),
    TORSHQ_BAD(embedding, "[3]|rows", places({0}), floats({3})),
    TORSHQ_BAD(embedding, "padding index 2", places({0}), matrix(), 2),
    TORSHQ_BAD(scatter_add, "[1]|[2]", floats({3}), 0, places({0, 1}), floats({1})),
    TORSHQ_BAD(scatter_add, "is 3", floats({3}), 0, places({3}), floats({1})),
    TORSHQ_BAD(one_hot, "is 4", places({4}), 4),
    TORSHQ_BAD(one_hot, "-1", places({0}), -1),
    TORSHQ_BAD(pad, "3 amounts", matrix(), {1, 1, 1}),
    TORSHQ_BAD(pad, "-2 and -2|cuts", matrix(), {-2, -2}),
    TORSHQ_BAD(pad, "3 and 0|reflection", matrix(), {3, 0}, PadMode::reflect),
    TORSHQ_BAD(pad, "0 and 4|once", matrix(), {0, 4}, PadMode::circular),
    TORSHQ_BAD(pad, "[2, 0]|replicate", floats({2, 0}), {1, 0}, PadMode::replicate),
    TORSHQ_BAD(flip, "twice", matrix(), {0, -2}),
    TORSHQ_BAD(roll, "axis 2", matrix(), 1, 2),
    TORSHQ_BAD(tril, "[3]|2 axes", floats({3})),
    TORSHQ_BAD(cumsum, "axis -3", matrix(), -3),
};
#undef TORSHQ_BAD

std::string message_of(const BadCall& bad) {
  try {
    bad.call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

void check_message(const BadCall& bad) {
  const std::string message = message_of(bad);
  INFO(std::string(bad.op), " with ", std::string(bad.values), " said: ", message);
  CHECK(message.rfind(bad.op + std::string(":"), 0) == 0);
  const std::string parts = bad.values + std::string("|");
  for (std::size_t first = 0; first < parts.size(); first = parts.find('|', first) + 1) {
    CHECK(message.find(parts.substr(first, parts.find('|', first) - first)) != std::string::npos);
  }
}

TEST_CASE("a bad call throws at once, names the op and the values, and leaves the mode and the tape usable") {
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    const ModeScope scope(mode);
    const Tensor weight = parameter(floats({2}));
    Tape tape;
    const Tensor before = weight * 3;
    for (const BadCall& bad : kBasicCalls) check_message(bad);
    for (const BadCall& bad : kWindowCalls) check_message(bad);
    for (const BadCall& bad : kLayerCalls) check_message(bad);
    for (const BadCall& bad : kIndexingCalls) check_message(bad);
    CHECK(current_mode() == mode);
    tape.backward(sum(before * before));
    CHECK(weight.grad().value().to_vector() == std::vector<float>{18, 18});
  }
}

}  // namespace
}  // namespace torshq
