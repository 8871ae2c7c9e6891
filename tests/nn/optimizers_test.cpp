#include "nn/helpers.hpp"
#include "plan/memory.hpp"

namespace torshq {
namespace {

using MakeOptimizer = std::function<std::unique_ptr<Optimizer>(const Tensors&)>;

// The textbook form of a rule, for one element.
struct Element {
  double value, first = 0, second = 0, velocity = 0;
};
using Rule = std::function<void(Element&, double gradient, double rate, int step)>;

void step_on_quartic(Optimizer& optimizer) {
  Tape tape;
  Tensor loss = zeros({}, test_device());
  for (const Tensor& weight : optimizer.parameters()) loss = loss + sum(square(square(weight.to(DType::f32)))) / 4;
  tape.backward(loss);
  optimizer.step();
  optimizer.zero_grad();
}

void check_rule(const MakeOptimizer& make, const Rule& rule) {
  const Floats start = {0.5F, -1.25F, 0.75F, 0, 1, -0.03125F};
  Doubles expected;
  for (const float value : start) {
    Element element{value};
    for (int step = 1; step <= 6; ++step) rule(element, std::pow(element.value, 3), 0.05 / step, step);
    expected.push_back(element.value);
  }
  Floats of_first_mode;
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    const ModeScope scope(mode);
    const Tensor weight = parameter(values(start, {2, 3}));
    const auto optimizer = make({weight});
    for (int step = 1; step <= 6; ++step) {
      optimizer->set_learning_rate(0.05F / static_cast<float>(step));
      step_on_quartic(*optimizer);
      drain();
    }
    check_near(weight, expected);
    if (of_first_mode.empty()) of_first_mode = weight.to_vector();
    CHECK(weight.to_vector() == of_first_mode);
  }
}

template <class Kind, class Options>
MakeOptimizer maker(const Options& options) {
  return [=](const Tensors& parameters) { return std::make_unique<Kind>(parameters, 1.0F, options); };
}

TEST_CASE("SGD follows its rule, with the same bits in every mode") {
  for (const SGDOptions options : {SGDOptions{}, SGDOptions{0.9F, 0.1F}, SGDOptions{0.5F, 0, true}}) {
    check_rule(maker<SGD>(options), [&](Element& x, double gradient, double rate, int) {
      gradient += options.weight_decay * x.value;
      x.velocity = options.momentum * x.velocity + gradient;
      x.value -= rate * (options.nesterov ? gradient + options.momentum * x.velocity : x.velocity);
    });
  }
}

Rule adam_rule(const AdamOptions& options, double coupled_decay, double decoupled_decay) {
  return [=](Element& x, double gradient, double rate, int step) {
    gradient += coupled_decay * x.value;
    x.first = options.beta1 * x.first + (1 - options.beta1) * gradient;
    x.second = options.beta2 * x.second + (1 - options.beta2) * gradient * gradient;
    x.value -= rate * (decoupled_decay * x.value +
                       x.first / (1 - std::pow(options.beta1, step)) /
                           (std::sqrt(x.second / (1 - std::pow(options.beta2, step))) + options.eps));
  };
}

TEST_CASE("Adam and AdamW follow their rules, with the same bits in every mode") {
  const AdamOptions other{0.5, 0.9, 0.01, 0.25F};
  check_rule(maker<Adam>(AdamOptions{}), adam_rule({}, 0, 0));
  check_rule(maker<Adam>(other), adam_rule(other, 0.25, 0));
  check_rule(maker<AdamW>(AdamOptions{}), adam_rule({}, 0, 0.01));
  check_rule(maker<AdamW>(other), adam_rule(other, 0, 0.25));
}

TEST_CASE("RMSprop follows its rule, with the same bits in every mode") {
  for (const RMSpropOptions options : {RMSpropOptions{}, RMSpropOptions{0.9, 0.01, 0.5F, 0.1F, true}}) {
    check_rule(maker<RMSprop>(options), [&](Element& x, double gradient, double rate, int) {
      gradient += options.weight_decay * x.value;
      x.second = options.alpha * x.second + (1 - options.alpha) * gradient * gradient;
      if (options.centered) x.first = options.alpha * x.first + (1 - options.alpha) * gradient;
      x.velocity = options.momentum * x.velocity + gradient / (std::sqrt(x.second - x.first * x.first) + options.eps);
      x.value -= rate * x.velocity;
    });
  }
}

// Gives each parameter the gradient `slope`.
void set_gradients(const Tensors& parameters, const Tensor& slope) {
  Tape tape;
  Tensor loss = zeros({}, test_device());
  for (const Tensor& weight : parameters) loss = loss + sum(weight * slope);
  tape.backward(loss);
}

TEST_CASE("a deferred update is one kernel, in place, and a new rate reuses its plan") {
  const Tensor weight = parameter(noise({64, 48}));
  AdamW optimizer({weight});
  set_gradients({weight}, noise({64, 48}));
  const ModeScope deferred(Mode::deferred);
  for (int step = 0; step < 4; ++step) {
    optimizer.set_learning_rate(0.1F / static_cast<float>(step + 1));
    reset_launch_stats();
    reset_peak_memory(test_device());
    const std::size_t in_use = memory_stats(test_device()).bytes_in_use;
    optimizer.step();
    drain();
    if (step < 2) continue;
    CHECK(launch_stats().last_kernels == 1);
    CHECK(launch_stats().plans_built == 0);
    CHECK(memory_stats(test_device()).bytes_peak == in_use);
  }
}

TEST_CASE("groups have their own rate and decay, and frozen or unreached parameters stay") {
  Tensors weights;
  for (int index = 0; index < 4; ++index) weights.push_back(parameter(values({1}, {1})));
  SGD optimizer({weights[0], weights[2], weights[3]}, 0.25F, {0, 1});
  optimizer.add_group({{weights[1]}, 0.5F, 0.0F});
  set_gradients({weights[0], weights[1], weights[2]}, values({2}, {1}));
  weights[2].set_requires_grad(false);
  optimizer.step();
  CHECK(concat(weights, 0).to_vector() == Floats{0.25F, 0.75F, 1, 1});
}

TEST_CASE("a step is not recorded, and leaves nothing in a pool") {
  const Tensor weight = parameter(ones({30, 5}, test_device()));
  SGD optimizer({weight}, 0.5F, {0.5F});
  set_gradients({weight}, values({1}, {1}));
  Pool pool(4096, test_device());
  const PoolScope scope(pool);
  const Tape tape;
  for (int step = 0; step < 2; ++step) {
    optimizer.step();
    CHECK(pool.bytes_in_use() == 0);
    pool.reset();
  }
  CHECK(tape.memory().nodes == 0);
  CHECK(weight.to_vector() == Floats(150, -0.25F));
}

TEST_CASE("moments follow a model to its new device and dtype") {
  nn::Linear layer(ones({2, 3}));
  SGD optimizer(layer.parameters(), 0.25F, {0.5F});
  Tape tape;
  tape.backward(sum(layer.weight()));
  optimizer.step();
  layer.to(test_device());
  layer.to(DType::bf16);
  optimizer.step();
  CHECK(layer.weight().dtype() == DType::bf16);
  CHECK(layer.weight().to_vector() == Floats(6, 0.375F));
}

TEST_CASE("an optimizer's state carries on in another, and one that does not fit changes nothing") {
  const Tensor first = parameter(noise({2, 3}));
  Adam original({first}, 0.1F);
  step_on_quartic(original);
  const Tensor second = parameter(first.detach());
  Adam copy({second}, 0.1F);
  copy.load_state(original.state());
  TensorMap broken = original.state();
  broken["0.square_sum"] = ones({3, 2});
  broken["0.step"] = index_tensor({9}, {});
  check_error([&] { copy.load_state(broken); }, {"Adam", "'0.square_sum' has shape [3, 2]"});
  check_error([&] { RMSprop({second}).load_state(original.state()); }, {"unexpected: '0.gradient_sum'"});
  step_on_quartic(original);
  step_on_quartic(copy);
  CHECK(equal(first, second));
}

TEST_CASE("settings that no optimizer can have are refused by name") {
  const Tensor weight = parameter(ones({2}));
  check_error([&] { Adam({weight}, -1); }, {"Adam", "learning rate", "-1"});
  check_error([&] { Adam({weight}, 1, {1.0}); }, {"beta1"});
  check_error([&] { Adam({weight, ones({2})}); }, {"tensor 1 is not a parameter"});
  check_error([&] { AdamW({weight, weight}); }, {"AdamW", "twice"});
  check_error([&] { SGD({weight}, 1, {0, 0, true}); }, {"Nesterov"});
  check_error([&] { RMSprop({weight}, NAN); }, {"RMSprop", "learning rate"});
}

TEST_CASE("clipping scales or clamps the gradients, and reads nothing") {
  const Tensors weights = {parameter(noise({2})), parameter(noise({2, 2})), parameter(noise({7}))};
  set_gradients({weights[0], weights[1]}, values({3, -4}, {2}));
  const ModeScope deferred(Mode::deferred);
  reset_launch_stats();
  const Tensor before = clip_grad_norm(weights, 100);
  clip_grad_norm({weights[0], weights[1], weights[0]}, std::sqrt(3.0F));
  clip_grad_value(weights, 0.7F);
  CHECK(launches() == 0);
  check_near(before, Doubles{std::sqrt(75.0)});
  check_near(*weights[1].grad(), {0.6, -0.7, 0.6, -0.7});
  CHECK_FALSE(weights[2].grad().has_value());
  check_error([&] { clip_grad_norm(weights, 0); }, {"clip_grad_norm", "0"});
}

void check_factors(const Schedule& schedule, const Doubles& expected) {
  const auto total = static_cast<std::int64_t>(expected.size());
  for (std::int64_t step = 0; step < total; ++step) {
    CHECK(schedule(step, total) == doctest::Approx(expected[static_cast<std::size_t>(step)]));
  }
}

TEST_CASE("schedules give their factors") {
  check_factors({}, {1, 1});
  check_factors(Schedule::step(2, 0.5), {1, 1, 0.5, 0.5, 0.25});
  check_factors(Schedule::cosine(0.2), {1, 0.8, 0.4});
  check_factors(Schedule::warm_up(2, Schedule::cosine()), {0.5, 1, 1, 0.75, 0.25});
  check_factors(Schedule::one_cycle(0.5, 5, 2), {0.2, 0.6, 1, 0.775, 0.325, 0.1});
  check_factors(Schedule::one_cycle(), {1});
  CHECK(Schedule::cosine(0.2)(9, 3) == 0.2);
  check_error([] { Schedule::step(0); }, {"period"});
  check_error([] { Schedule([](std::int64_t, std::int64_t) { return -1.0; })(4, 9); }, {"step 4", "-1"});
}

}  // namespace
}  // namespace torshq
