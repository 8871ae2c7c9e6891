// The tape's memory report, and checkpoints.
#include <algorithm>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/losses/losses.hpp"
#include "support/graph_checks.hpp"
#include "tensor/custom_op.hpp"

namespace torshq::testing {
namespace {

TapeMemory memory_of_chain(int ops, std::int64_t width) {
  Tensor y = parameter(computed_randn({3, width}));
  const Tape tape;
  for (int op = 0; op < ops; ++op) y = tanh(y);
  return tape.memory();
}

TEST_CASE("an empty or cleared tape holds nothing") {
  Tape tape;
  for (int round = 0; round < 2; ++round) {
    const TapeMemory memory = tape.memory();
    CHECK(memory.nodes == 0);
    CHECK(memory.bytes_total + memory.bytes_inputs + memory.bytes_snapshots + memory.bytes_fields == 0);
    CHECK(memory.by_op.empty());
    static_cast<void>(exp(parameter(computed_randn({3, 4}))));
    CHECK(tape.memory().nodes == 1);
    tape.clear();
  }
}

TEST_CASE("more ops weigh more, and so do larger operands") {
  CHECK(memory_of_chain(4, 10).bytes_total == 5 * 120);
  CHECK(memory_of_chain(8, 10).bytes_total == 9 * 120);
  CHECK(memory_of_chain(4, 100).bytes_total == 5 * 1200);
  CHECK(memory_of_chain(4, 100).nodes == 4);
}

TEST_CASE("a buffer counts once, by where it came from, whatever holds it and in whatever order") {
  const Tensor w = parameter(computed_randn({3, 4}));
  const Tensor x = computed_randn({3, 4});
  for (const bool views_first : {false, true}) {
    const Tape tape;
    const Tensor y = w + 1;
    const auto through_views = [&] { return transpose(w, 0, 1) * transpose(x, 0, 1) * transpose(y.detach(), 0, 1); };
    if (views_first) through_views();
    static_cast<void>(w * x + w * w);
    static_cast<void>(y * y);
    if (!views_first) through_views();
    CHECK(tape.memory().bytes_inputs == 2 * 48);
    CHECK(tape.memory().bytes_snapshots == 48);
    CHECK(tape.memory().bytes_fields == 0);
  }
}

TEST_CASE("a watched result of another tape is an input") {
  const Tape earlier;
  const Tensor x = -parameter(counting_tensor({3, 5}));
  Tape tape;
  tape.watch(x);
  square(x);
  CHECK(tape.memory().bytes_inputs == 60);
  CHECK(tape.memory().bytes_snapshots == 0);
}

TEST_CASE("what only a derivative needs is a field") {
  const Tensor images = parameter(computed_randn({2, 3, 4, 6}));
  const Tape tape;
  static_cast<void>(max_pool2d(images, 2));
  CHECK(tape.memory().bytes_fields == 2 * 3 * 2 * 3);
}

TEST_CASE("the report runs nothing, adds up, and survives backward") {
  constexpr std::size_t kMatrix = sizeof(float) * 64 * 64;
  const Tensor w = parameter(computed_randn({64, 64}, mock_device()));
  const Tensor x = computed_randn({64, 64}, mock_device());
  const ModeScope deferred(Mode::deferred);
  Tape tape;
  const Tensor loss = mse_loss(matmul(w, x), zeros({64, 64}, mock_device()));
  const std::int64_t calls = mock_counts().calls();
  const TapeMemory memory = tape.memory();
  CHECK(mock_counts().calls() == calls);
  CHECK_FALSE(loss.is_computed());

  CHECK(memory.bytes_total == memory.bytes_inputs + memory.bytes_snapshots + memory.bytes_fields);
  CHECK(memory.bytes_inputs >= 2 * kMatrix);
  CHECK(memory.bytes_snapshots < 3 * kMatrix);
  CHECK(memory.bytes_total < 8 * kMatrix);
  TapeMemory::Op all;
  for (const TapeMemory::Op& op : memory.by_op)
    all = {all.op + " " + op.op, all.nodes + op.nodes, all.bytes + op.bytes};
  CHECK(all.op.find(" matmul") != std::string::npos);
  CHECK(all.nodes == memory.nodes);
  CHECK(all.bytes == memory.bytes_total);
  CHECK(std::is_sorted(memory.by_op.begin(), memory.by_op.end(),
                       [](const auto& a, const auto& b) { return a.bytes > b.bytes; }));
  CHECK(memory.str().find("Gradient tape") == 0);
  CHECK(memory.str().find("Clearing it would free up to 16.4 KB") != std::string::npos);

  tape.backward(loss);
  CHECK(tape.memory().str() == memory.str());
}

TEST_CASE("backward releases what the tape held") {
  const Tensor w = parameter(computed_randn({50, 40}));
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  Tape tape;
  tape.backward(sum(exp(tanh(w))));
  CHECK(memory_stats(test_device()).bytes_in_use - before == sizeof(float) * 50 * 40);  // the gradient
}

struct BlockStack {
  static constexpr std::int64_t kRows = 96, kWidth = 16;

  BlockStack() {
    manual_seed(3);
    for (int layer = 0; layer < 12; ++layer) weights.push_back(parameter(computed_randn({kWidth, kWidth}) * 0.2));
  }

  Tensor block(const Tensor& input, const Tensor& weight) const {
    const Tensor normal = batch_norm(linear(input, weight), running_mean, running_var, {}, {}, true);
    return input + dropout(tanh(gelu(normal)), 0.25F, true);
  }

  // The gradients, then the running mean.
  std::vector<Floats> step(bool checkpointed, BackwardPath path) {
    reset_peak_memory(test_device());
    const std::size_t before = memory_stats(test_device()).bytes_in_use;
    Tape tape;
    Tensor y = computed_randn({kRows, kWidth});
    for (const Tensor& weight : weights) {
      const auto layer = [&](const Tensor& input) { return block(input, weight); };
      y = checkpointed ? checkpoint([&](const Tensor& input) { return checkpoint(layer, input); }, y) : layer(y);
    }
    y = mean(square(y));
    tape.backward(y, path);
    drain();
    peak = memory_stats(test_device()).bytes_peak - before;
    std::vector<Floats> results;
    for (const Tensor& weight : weights) results.push_back(weight.grad()->to_vector());
    results.push_back(running_mean.to_vector());
    return results;
  }

  Tensors weights;
  Tensor running_mean = counting_tensor({kWidth}, 0), running_var = counting_tensor({kWidth});
  std::size_t peak = 0;
};

TEST_CASE("checkpoints give the same gradients and masks, feed statistics once, and take less memory") {
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    for (const BackwardPath path : {BackwardPath::graph, BackwardPath::closures}) {
      const ModeScope scope(mode);
      BlockStack plain;
      const std::vector<Floats> expected = plain.step(false, path);
      BlockStack checkpointed;
      CHECK(checkpointed.step(true, path) == expected);
      CHECK(checkpointed.peak < plain.peak * 2 / 3);
    }
  }
}

TEST_CASE("a checkpoint does not run a user-defined op again, so its noise is that of the forward pass") {
  const CustomOp noisy{"noisy",
                       [](const Tensors& in) {
                         return Tensors{in[0] + rand({2, 3}, test_device())};
                       },
                       [](const Tensors&, const Tensors&, const Tensors& gradients) { return gradients; }};
  const Tensor w = parameter(counting_tensor({2, 3}));
  Tensor noised;
  Tape tape;
  tape.backward(sum(checkpoint([&](const Tensor& x) { return square(noised = noisy({-x})[0]); }, w)));
  CHECK(w.grad()->to_vector() == (noised * -2).to_vector());
}

TEST_CASE("a checkpoint recomputes with the weights that it ran with") {
  Tensor w = parameter(counting_tensor({2, 3}));
  Tape tape;
  const Tensors outputs =
      checkpoint([&](const Tensors& in) { return unbind(square(in[0] * w), 0); }, {ones({2, 3}, test_device())});
  w.assign(w * 5);
  tape.backward(sum(outputs[1]));
  CHECK(w.grad()->to_vector() == Floats{0, 0, 0, 8, 10, 12});
}

}  // namespace
}  // namespace torshq::testing
