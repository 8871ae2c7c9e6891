#include "runtime/runner.hpp"

#include <thread>

#include "base/host.hpp"
#include "nn/helpers.hpp"
#include "nn/recurrent.hpp"
#include "nn/tft.hpp"
#include "plan/memory.hpp"

namespace torshq {
namespace {

// Checks a runner made on other inputs against the model in eval(), bit for bit, and that it allocates nothing.
void check_runner(Module& model, const std::vector<Shape>& shapes) {
  Tensors examples, inputs;
  std::vector<Floats> given, taken;
  std::vector<const void*> sources;
  std::vector<void*> targets;
  for (const Shape& shape : shapes) {
    examples.push_back(zeros(shape));
    inputs.push_back(randn(shape));
    sources.push_back(given.emplace_back(inputs.back().to_vector()).data());
  }
  Runner runner(model, examples);
  for (const Runner::Port& port : runner.outputs())
    targets.push_back(taken.emplace_back(port.bytes / sizeof(float)).data());
  bool succeeded = false;
  CHECK(allocations_during([&] { succeeded = runner.run(sources.data(), targets.data()); }) == 0);
  CHECK(succeeded);
  CHECK(model.is_training());
  const ModuleModeScope evaluating(model, false);
  const Tensors expected = model.call(inputs);
  REQUIRE(taken.size() == expected.size());
  for (std::size_t index = 0; index < taken.size(); ++index) CHECK(taken[index] == expected[index].to_vector());
}

TEST_CASE("the allocation counter sees the heap and tensor memory") {
  CHECK(allocations_during([] { CHECK(Shape{1, 2, 3, 4, 5, 6, 7}.str().size() == 21); }) > 0);
  CHECK(allocations_during([] { detail::host_release(detail::host_allocate(100)); }) > 0);
}

TEST_CASE("a runner gives the model's bits in eval(), and allocates nothing from its first run on") {
  nn::Sequential images;
  images.append<nn::Conv2d>(2, 5, 3, 1, 1);
  images.append<nn::BatchNorm2d>(5);
  images.append<nn::ReLU>();
  images.append<nn::MaxPool2d>(2);
  check_runner(images, {{2, 2, 6, 8}});
  check_runner(*small_network(Device::cpu()), {{3, 6}});
  nn::LSTM with_state(3, 4);
  check_runner(with_state, {{5, 2, 3}, {1, 2, 4}, {1, 2, 4}});
  nn::TemporalFusionTransformer forecaster({2, 3, 1, 8, 2});
  check_runner(forecaster, {{2, 2}, {2, 6, 3}, {2, 4, 1}});
}

struct OddOutputs : Module {
  Tensor constant = add_buffer("constant", randn({4}));
  Tensors forward_many(const Tensors& inputs) override {
    const Tensor doubled = inputs[0] * 2;
    return {inputs[0], doubled, doubled, transpose(doubled, 0, 1), select(doubled + 1, 0, 1), constant, constant * 3};
  }
};

TEST_CASE("a runner's outputs may be inputs, repeats, views or constants") {
  OddOutputs model;
  check_runner(model, {{2, 3}});
}

TEST_CASE("runners share the weights as they were, outlive the model, and run side by side") {
  auto model = std::make_unique<nn::Linear>(ones({300, 400}));
  Runner first(*model, {zeros({1, 400})});
  const std::size_t in_use = memory_stats().bytes_in_use;
  std::vector<Runner> others;
  others.emplace_back(*model, Tensors{zeros({1, 400})});
  Runner second = std::move(others[0]);
  CHECK_FALSE(others[0].run(nullptr, nullptr));
  CHECK(memory_stats().bytes_in_use - in_use < 300 * 400);
  model->weight().assign(zeros({300, 400}));
  model.reset();
  const auto work = [](Runner* runner, float level) {
    const Floats x(400, level);
    Floats y(300);
    const void* source = x.data();
    void* target = y.data();
    for (int repeat = 0; repeat < 20; ++repeat) CHECK(runner->run(&source, &target));
    CHECK(y == Floats(300, 400 * level));
  };
  std::thread other(work, &second, 2.0F);
  work(&first, 1);
  other.join();
}

TEST_CASE("a runner answers bad buffers or tokens with false, and goes on working") {
  nn::Embedding model(tensor({1, 2, 3, 4, 5, 6}, {3, 2}));
  Runner runner(model, {index_tensor({0}, {1})});
  std::int64_t token = 3;
  Floats y(3);
  const void* source = &token;
  void *target = y.data(), *missing = nullptr, *misaligned = reinterpret_cast<char*>(y.data()) + 1;
  CHECK_FALSE(runner.run(&source, &target));
  token = 2;
  CHECK_FALSE(runner.run(nullptr, &target));
  CHECK_FALSE(runner.run(&source, &missing));
  CHECK_FALSE(runner.run(&source, &misaligned));
  CHECK(runner.run(&source, &target));
  CHECK(y == Floats{5, 6, 0});
}

struct Accumulator : Module {
  Tensor total = add_buffer("total", zeros({2}));
  Tensor forward(const Tensor& x) override {
    total.assign(total + x);
    return total * 1;
  }
};

TEST_CASE("a model that cannot be frozen is refused, and stays as it was") {
  Accumulator stateful;
  check_error([&] { Runner(stateful, {ones({2})}); }, {"Runner"});
  CHECK(stateful.total.to_vector() == Floats{0, 0});
  nn::Lambda branching([](const Tensor& x) { return sum(x).item() > 0 ? x : -x; });
  check_error([&] { Runner(branching, {ones({2})}); }, {"Runner"});
  check_error([&] { Runner(branching, {Tensor()}); }, {"input 0 is undefined"});
  if (!test_device().is_cpu()) check_error([&] { Runner(*small_network(), {ones({2, 6})}); }, {"must be on the CPU"});
}

}  // namespace
}  // namespace torshq
