// What a tape records, and the two ways of running it backwards.
#include "autograd/tape.hpp"

#include "ops/losses/losses.hpp"
#include "support/graph_checks.hpp"
#include "tensor/custom_op.hpp"
#include "tensor/op.hpp"

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace torshq::testing {
namespace {

constexpr Mode kEveryMode[] = {Mode::eager, Mode::deferred, Mode::checked};
constexpr BackwardPath kBothPaths[] = {BackwardPath::graph, BackwardPath::closures};

Tensor leaf(const Floats& values, const Shape& shape) { return parameter(tensor(values, shape, test_device())); }

// Doubles its input. Its derivative throws "boom" the first time.
struct FlakyDoubling final : detail::OpOf<FlakyDoubling> {
  std::shared_ptr<int> failures_left = std::make_shared<int>(1);

  const char* name() const override { return "flaky"; }
  void lower(detail::Lowering& call) const override { call.give(call.inputs[0] * 2); }
  void derive(detail::Derivation& step) const override {
    if ((*failures_left)-- > 0) throw std::runtime_error("boom");
    step.add(0, step.grad() * 2);
  }
};

class StrictSetting {
 public:
  explicit StrictSetting(bool strict) : before_(set_backward_strict(strict)) { backward_fallbacks(true); }
  StrictSetting(const StrictSetting&) = delete;
  StrictSetting& operator=(const StrictSetting&) = delete;
  ~StrictSetting() { set_backward_strict(before_); }

 private:
  bool before_;
};

using Counts = std::map<std::string, std::int64_t>;

TEST_CASE("gradients are those of the forward pass that ran, though the weight has moved") {
  for (const Mode mode : kEveryMode) {
    for (const BackwardPath path : kBothPaths) {
      const ModeScope scope(mode);
      Tensor w = leaf({1, 2, 3, -1, -1, -1}, {2, 3});
      const Tensor x = leaf({1, 1, 2}, {3, 1});
      CHECK_FALSE(w.grad());
      Tape tape;
      const Tensor loss = mse_loss(relu(matmul(w, x)), tensor({4, 1}, {2, 1}, test_device()));
      w.assign(5 * w);
      tape.backward(loss, path);
      CHECK(tape.backward_path() == (path == BackwardPath::graph ? "graph" : "closures (forced)"));
      CHECK(w.grad()->shape() == w.shape());
      CHECK(w.grad()->device() == w.device());
      CHECK(w.grad()->to_vector() == Floats{5, 5, 10, 0, 0, 0});
      CHECK(x.grad()->to_vector() == Floats{5, 10, 15});
    }
  }
}

TEST_CASE("broadcasting is undone, and gradients add up across uses and passes") {
  Tensor column = leaf({1, 2}, {2, 1});
  const Tensor row = leaf({10, 20, 30}, {1, 3});
  for (const float passes : {1.0F, 2.0F}) {
    Tape tape;
    tape.backward(sum(column * row));
    CHECK(column.grad()->to_vector() == Floats(2, 60 * passes));
    CHECK(row.grad()->to_vector() == Floats(3, 3 * passes));
  }
  column.clear_grad();
  Tape tape;
  tape.backward(sum(column * column + column));
  CHECK(column.grad()->to_vector() == Floats{3, 5});
}

TEST_CASE("the graph backward is one launch, and in deferred mode none") {
  const Tensor w = parameter(computed_randn({6, 5}));
  const Tensor x = computed_randn({4, 5});
  for (const Mode mode : {Mode::eager, Mode::deferred}) {
    const ModeScope scope(mode);
    Tape tape;
    const Tensor loss = sum(tanh(linear(x, w)));
    reset_launch_stats();
    tape.backward(loss);
    CHECK(launches_at("graph backward") == (mode == Mode::eager ? 1 : 0));
    CHECK(launches_at("op") + launches_at("deferred graph") == 0);
    CHECK(w.grad()->is_computed() == (mode == Mode::eager));
  }
}

#if __has_include(<pthread.h>)
TEST_CASE("a million chained ops are differentiated and freed on a small stack") {
  const auto chain = [](void* answer) -> void* {
    const ModeScope deferred(Mode::deferred);
    const Tensor start = parameter(tensor({0}, {1}));
    {
      Tensor dropped = start;
      for (int step = 0; step < 30000; ++step) dropped = dropped + 1;
    }
    const ModeScope eager(Mode::eager);
    Tape tape;
    Tensor y = start;
    for (int step = 0; step < 1000000; ++step) y = y + 1;
    tape.backward(y);
    *static_cast<Floats*>(answer) = {y.item(), start.grad()->item()};
    return nullptr;
  };
  Floats answer;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  REQUIRE(pthread_attr_setstacksize(&attributes, std::size_t{256} * 1024) == 0);
  pthread_t thread{};
  REQUIRE(pthread_create(&thread, &attributes, chain, &answer) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  CHECK(answer == Floats{1000000, 1});
}
#endif

TEST_CASE("half-precision operands and user-defined ops are refused by name, even in strict mode") {
  const StrictSetting strict(true);
  const Tensor w = leaf({1, 2, 3}, {3});
  {
    Tape tape;
    tape.backward(sum(square(w.to(DType::f16))));
    CHECK(tape.backward_path() == "closures (compute dtype f16)");
    CHECK(w.grad()->dtype() == DType::f32);
    CHECK(w.grad()->to_vector() == Floats{2, 4, 6});
  }
  const CustomOp cube{"cube",
                      [](const Tensors& in) {
                        Floats values = in[0].to_vector();
                        for (float& value : values) value *= value * value;
                        return Tensors{tensor(values, in[0].shape(), in[0].device())};
                      },
                      [](const Tensors& in, const Tensors& out, const Tensors& by_out) {
                        return Tensors{by_out[0] * 3 * out[0] / in[0]};
                      }};
  const ModeScope deferred(Mode::deferred);
  Tape tape;
  tape.backward(sum(cube({w * 1})[0]));
  CHECK(tape.backward_path() == "closures (user-defined op cube)");
  CHECK(w.grad()->to_vector() == Floats{2 + 3, 4 + 12, 6 + 27});
  CHECK(backward_fallbacks(true) ==
        Counts{{"closures (compute dtype f16)", 1}, {"closures (user-defined op cube)", 1}});
  CHECK(backward_fallbacks().empty());
}

TEST_CASE("a user-defined gradient of the wrong shape or number is refused, and nothing is committed") {
  const Tensor w = leaf({1, 2, 3}, {3});
  const auto backward_with = [&](const Tensors& gradients) {
    const CustomOp op{"odd", [](const Tensors& in) { return in; },
                      [&](const Tensors&, const Tensors&, const Tensors&) { return gradients; }};
    Tape tape;
    tape.backward(sum(op({w})[0] + w));
  };
  CHECK_ERROR_SAYS(backward_with({}), "odd: backward returned 0 gradients for 1 inputs");
  CHECK_ERROR_SAYS(backward_with({ones({2}, test_device())}), "odd: the gradient of input 0 is f32 [2]");
  CHECK_FALSE(w.grad());
}

TEST_CASE("an error while building the graph falls back once, and adds no gradient twice") {
  for (const Mode mode : kEveryMode) {
    const StrictSetting lenient(false);
    const ModeScope scope(mode);
    const Tensor w = leaf({1, 2}, {2});
    Tape tape;
    tape.backward(sum(apply_one(FlakyDoubling(), {w}) + w * 10));
    CHECK(tape.backward_path() == "closures (error: boom)");
    CHECK(backward_fallbacks() == Counts{{"closures (error: boom)", 1}});
    CHECK(w.grad()->to_vector() == Floats{12, 12});
  }
}

TEST_CASE("strict mode throws instead, and leaves the tape whole") {
  const StrictSetting strict(true);
  const Tensor w = leaf({1, 2}, {2});
  Tape tape;
  const Tensor loss = sum(apply_one(FlakyDoubling(), {w}) + w * 10);
  const std::string message = message_of([&] { tape.backward(loss); });
  CHECK(message.find("strict mode") != std::string::npos);
  CHECK(message.find("boom") != std::string::npos);
  CHECK_FALSE(w.grad());
  CHECK(backward_fallbacks().empty());
  tape.backward(loss);
  CHECK(w.grad()->to_vector() == Floats{12, 12});
  CHECK(set_backward_strict(false));
}

TEST_CASE("a backward whose launch fails commits nothing, and can be tried again") {
  const Tensor w = parameter(counting_tensor({3, 4}, 1, mock_device()));
  Tape tape;
  const Tensor loss = sum(square(w));
  {
    const MockFailure failure(1, MockFailure::Of::kernel);
    CHECK_ERROR_SAYS(tape.backward(loss), "mock status 700");
  }
  CHECK_FALSE(w.grad());
  tape.backward(loss);
  CHECK(w.grad()->to_vector() == counting(12, 2));
}

TEST_CASE("gradients follow a tensor across devices") {
  const Tensor w = parameter(counting_tensor({3, 4}, 1, Device::cpu()));
  Tape tape;
  tape.backward(sum(square(w.to(mock_device()))));
  CHECK(w.grad()->device() == Device::cpu());
  CHECK(w.grad()->to_vector() == counting(12, 2));
}

TEST_CASE("no gradient flows through detach, assign, a NoGradScope, a stopped tape or a frozen parameter") {
  const Tensor w = leaf({1, 2}, {2});
  Tensor frozen = leaf({3, 4}, {2});
  frozen.set_requires_grad(false);
  Tape tape;
  Tensor assigned = w * 10;
  assigned.assign(w * 100);
  Tensor unrecorded;
  {
    const NoGradScope no_grad;
    unrecorded = w * 1000;
  }
  const Tensor loss = sum(w * frozen + w.detach() + assigned + unrecorded);
  tape.stop();
  const Tensor later = loss * 2;
  CHECK_ERROR_SAYS(tape.backward(later), "this tape did not record the loss");
  tape.backward(loss);
  CHECK(w.grad()->to_vector() == Floats{3, 4});
  CHECK_FALSE(frozen.grad());
  CHECK_ERROR_SAYS(tape.backward(loss), "already run its backward pass");
}

TEST_CASE("a loss of several elements is refused") {
  Tape tape;
  CHECK_ERROR_SAYS(tape.backward(leaf({1, 2}, {2}) * 2), "backward: the loss must be one element, but has shape [2]");
}

TEST_CASE("tapes record side by side, and one made under a NoGradScope records alone") {
  const Tensor w = leaf({3}, {1});
  Tape outer;
  const Tensor doubled = w * 2;
  Tape inner;
  const Tensor loss = doubled * w;
  {
    const NoGradScope no_grad;
    Tape apart;
    CHECK(apart.gradients(w * 7, {w})[0].item() == 7);
  }
  CHECK(inner.gradients(loss, {w})[0].item() == 6);
  CHECK(outer.memory().nodes == 2);
  CHECK(outer.gradients(loss, {w})[0].item() == 12);
  CHECK_FALSE(w.grad());
}

TEST_CASE("gradients are given by watched tensors and by results, and are zero by what the loss does not use") {
  const Tensor x = tensor({1, 2}, {2}, test_device());
  const Tensor unused = leaf({5, 6, 7}, {3});
  Tape tape;
  tape.watch(x);
  const Tensor hidden = x * 3;
  const Tensor loss = sum(square(hidden));
  CHECK_ERROR_SAYS(tape.gradients(loss, {x.detach()}), "watch() it");
  const Tensors gradients = tape.gradients(loss, {x, hidden, unused});
  CHECK(gradients[0].to_vector() == Floats{18, 36});
  CHECK(gradients[1].to_vector() == Floats{6, 12});
  CHECK(gradients[2].to_vector() == Floats{0, 0, 0});
}

TEST_CASE("gradients live outside the pool") {
  for (const Mode mode : kEveryMode) {
    const ModeScope scope(mode);
    const Tensor w = parameter(counting_tensor({3, 4}));
    Pool pool(4096, test_device());
    const PoolScope pooled(pool);
    Tape tape;
    tape.backward(sum(square(w * 2)));
    pool.reset();
    static_cast<void>(zeros({3, 100}, test_device()).to_vector());
    CHECK(w.grad()->to_vector() == counting(12, 8));
  }
}

TEST_CASE("a NaN in a derivative is traced to its op") {
  const Tensor w = leaf({0, 1}, {2});
  const StrictSetting lenient(false);
  const NanCheckScope check;
  Tape tape;
  CHECK_ERROR_SAYS(tape.backward(sum(sqrt(w) * 0)), "gave a NaN in the derivative of sqrt");
  CHECK(backward_fallbacks().empty());
}

TEST_CASE("slicing every time step costs one gradient buffer, not one for each") {
  constexpr std::size_t kSequence = sizeof(float) * 64 * 512;
  const Tensor sequence = parameter(computed_randn({64, 512}));
  const ModeScope deferred(Mode::deferred);
  Tape tape;
  Tensor state = zeros({512}, test_device());
  for (std::int64_t time = 0; time < 64; ++time) state = state + select(sequence, 0, time);
  tape.backward(sum(state));
  CHECK(pending_memory().bytes_temporaries < 2 * kSequence);
  CHECK(sequence.grad()->to_vector() == Floats(std::size_t{64} * 512, 1));
}

}  // namespace
}  // namespace torshq::testing
