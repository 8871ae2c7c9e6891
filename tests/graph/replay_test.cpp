// From its third call at some shapes, a loaded model replays a plan. Nothing but the time may show that.
#include <thread>

#include "autograd/op_cases.hpp"
#include "graph/saved.hpp"
#include "onnx/builder.hpp"
#include "plan/plan_cache.hpp"
#include "plan/queue.hpp"

namespace torshq::detail::onnx::importing {
namespace {

using testing::same_bits;

std::uint64_t ops_issued_by(const std::function<void()>& work) {
  const std::uint64_t before = graph_thread().op_serial;
  work();
  return graph_thread().op_serial - before;
}

std::shared_ptr<OnnxModel> warmed(const Builder& g, const Tensors& inputs) {
  std::shared_ptr<OnnxModel> model = g.load();
  model->to(Device::cpu());
  for (int call = 0; call < 4; ++call) model->call(inputs);
  return model;
}

Tensor on_cpu(const Tensor& x) { return x.to(Device::cpu()); }

Builder layer_of(const Tensor& weight) {
  Builder g;
  g.output(g.op("Relu", {g.op("MatMul", {g.input("x", {-1, weight.size(0)}), g.stored("fc.weight", weight)})}));
  return g;
}

TEST_CASE("replay: every op and every kind of layer gives the bits of its first call, on other values") {
  manual_seed(1);
  const auto check_replay = [](Module& loaded, const Tensors& first, const Tensors& second) {
    loaded.to(Device::cpu());
    const Tensors expected = loaded.call(first);
    for (int call = 0; call < 2; ++call) loaded.call(second);
    const Tensors again = loaded.call(first);
    CHECK(std::equal(again.begin(), again.end(), expected.begin(), expected.end(), same_bits));
  };
  const auto cpu_inputs = [](const op_cases::Case& item) {
    Tensors inputs = random_inputs(item, 3);
    for (Tensor& input : inputs) input = on_cpu(input);
    return inputs;
  };
  op_cases::Table table;
  add_pointwise_cases(table);
  add_arrangement_cases(table);
  add_layer_cases(table);
  for (const op_cases::Case& item : table.cases) {
    INFO(item.name);
    const auto names = [&](const char* word) { return item.name.find(word) != std::string::npos; };
    if (names("loss") || names("kl_div") || names("entropy")) continue;  // a model file cannot hold them
    testing::Function model([&](const Tensors& inputs, const Tensors&) { return Tensors{item.call(inputs)}; });
    check_replay(*testing::reloaded(model, random_inputs(item, 3)), cpu_inputs(item), cpu_inputs(item));
  }
  for (const export_models::Subject& subject : export_models::subjects()) {
    INFO(subject.name);
    subject.model->eval();
    const Tensors first = {on_cpu(subject.other)}, second = {flip(first[0], {-1}) + 0};
    check_replay(*testing::reloaded(*subject.model, {subject.other}), first, second);
    for (const auto& entry : export_models::recipes()) {
      const auto quantized =
          export_models::calibrated(subject.model, entry.second, subject.other.to(testing::test_device()));
      check_replay(*testing::reloaded(*quantized, {subject.other}), first, second);
    }
  }
}

TEST_CASE("replay: weights that are packed once give the bits of those packed in each call") {
  manual_seed(2);
  Builder g;
  std::string x = g.input("x", {-1, 24, -1, -1});
  const auto convolve = [&](const char* name, const Shape& shape, std::int64_t groups) {
    const Integers pads(4, shape[2] / 2);
    x = g.op("Conv", {x, g.stored(name, randn(shape) * 0.1)},
             {whole("group", groups), AttributeProto::of_integers("pads", pads)});
  };
  convolve("a.weight", {80, 24, 3, 3}, 1);
  convolve("b.weight", {80, 1, 5, 5}, 80);
  convolve("c.weight", {72, 40, 3, 3}, 2);
  convolve("d.weight", {600, 72, 1, 1}, 1);
  x = g.op("Transpose", {x}, {AttributeProto::of_integers("perm", {0, 2, 3, 1})});
  g.output(g.op("MatMul", {x, g.stored("e.weight", randn({600, 203}))}));
  const auto model = g.load();
  model->to(Device::cpu());
  for (const Shape& shape : {Shape{1, 24, 3, 2}, Shape{1, 24, 9, 8}, Shape{2, 24, 21, 19}}) {
    const Tensor input = on_cpu(randn(shape)), expected = (*model)(input);
    for (int call = 0; call < 2; ++call) CHECK(same_bits((*model)(input), expected));
  }
}

TEST_CASE("replay: an integer layer that writes over its residual gives the same bits") {
  manual_seed(9);
  Builder g;
  std::string x = g.op("Neg", {g.input("x", {-1, 83})});
  for (const char* activation : {"Relu", "Gelu", "HardSwish"}) {
    const std::string product = g.op("MatMul", {x, g.stored(text(activation, ".weight"), randn({83, 83}) * 0.1)});
    x = g.op(activation, {g.op("Add", {product, x})});
  }
  g.output(g.op("Neg", {x}));
  const Tensor input = on_cpu(randn({61, 83}));
  for (const auto& entry : export_models::recipes()) {
    INFO(entry.first);
    const auto quantized = export_models::calibrated(g.load(), entry.second, input.to(testing::test_device()));
    const auto loaded = testing::reloaded(*quantized, {});
    loaded->to(Device::cpu());
    const Tensor expected = (*loaded)(input);
    for (int call = 0; call < 2; ++call) CHECK(same_bits((*loaded)(input), expected));
  }
}

TEST_CASE("replay: no op is issued, a batch of a larger tensor has the same plan, and results are the caller's own") {
  manual_seed(3);
  const Tensor weight = on_cpu(randn({8, 8})), data = on_cpu(randn({12, 8}));
  const Tensor first = narrow(data, 0, 0, 4), later = narrow(data, 0, 8, 4),
               turned = transpose(on_cpu(randn({8, 4})), 0, 1);
  const auto model = warmed(layer_of(weight), {first});
  Tensor a, b;
  CHECK(ops_issued_by([&] { a = (*model)(first), b = (*model)(later); }) == 0);
  CHECK(allclose(a, relu(matmul(first, weight))));
  CHECK(allclose(b, relu(matmul(later, weight))));
  for (int call = 0; call < 3; ++call) CHECK(allclose((*model)(turned), relu(matmul(turned, weight))));
}

TEST_CASE("replay: outputs may be inputs, constants, or views of each other") {
  Builder g;
  const std::string x = g.input("x", {2, 3}), negated = g.op("Neg", {x});
  g.output(g.op("Transpose", {x}))
      .output(negated)
      .output(g.op("Transpose", {negated}))
      .output(g.op("Abs", {g.number(-2)}));
  const Tensor both = on_cpu(reshape(arange(12).to(DType::f32), {4, 3})), second = narrow(both, 0, 2, 2);
  const Tensors outputs = warmed(g, {narrow(both, 0, 0, 2)})->call({second});
  CHECK(outputs[0].to_vector() == std::vector<float>{6, 9, 7, 10, 8, 11});
  CHECK(equal(outputs[1], -second));
  CHECK(equal(outputs[2], -outputs[0]));
  CHECK(outputs[3].item() == 2);
}

TEST_CASE("replay: an input may be empty, as a decoder's first cache is") {
  Builder g;
  const std::string past = g.op("Neg", {g.input("past", {-1, 2})});
  g.output(g.op("Concat", {past, g.input("x", {1, 2})}, {whole("axis", 0)})).output(past);
  const Tensors inputs = {on_cpu(zeros({0, 2})), on_cpu(tensor({1.0F, 2.0F}, {1, 2}))};
  const Tensors outputs = warmed(g, inputs)->call(inputs);
  CHECK(equal(outputs[0], inputs[1]));
  CHECK(outputs[1].shape() == Shape{0, 2});
}

TEST_CASE("replay: a weight that is assigned takes effect at once") {
  manual_seed(4);
  const Tensor x = on_cpu(randn({40, 200})), next = on_cpu(randn({200, 100}));
  const auto model = warmed(layer_of(randn({200, 100})), {x});
  Tensor weight = model->get_parameter("fc.weight");
  weight.assign(weight.size(0) == 200 ? next : transpose(next, 0, 1));
  for (int call = 0; call < 3; ++call) CHECK(allclose((*model)(x), relu(matmul(x, next)), 1e-3, 1e-3));
}

TEST_CASE("replay: indices are checked as in a first call, and may count from the end") {
  Builder g;
  const std::string table = g.stored("table", reshape(arange(12).to(DType::f32), {3, 4}));
  g.output(g.op("GatherND", {table, g.input("places", {1, 2}, Element::i64)}));
  const auto places = [](std::int64_t row, std::int64_t column) {
    return Tensors{on_cpu(index_tensor({row, column}, {1, 2}))};
  };
  const auto model = warmed(g, places(0, 0));
  CHECK(model->call(places(-1, 1))[0].item() == 9);
  CHECK_ERROR_SAYS(model->call(places(0, 5)), "but element 0 is 5");  // it would still lie within the table
  CHECK_ERROR_SAYS(model->call(places(7, 0)), "but element 0 is 7");
}

TEST_CASE("replay: a branch on a scalar input has a plan for each value, and one on computed values has none") {
  const auto branching = [](bool on_scalar) {
    Builder g;
    const std::string x = g.input("x", {2}), rate = g.input("rate", {}, Element::i64);
    const std::string condition = on_scalar
                                      ? g.op("Equal", {rate, g.number(8, DType::i64)})
                                      : g.op("Greater", {g.op("ReduceSum", {x}, {whole("keepdims", 0)}), g.number(0)});
    g.output(g.op("If", {condition},
                  {g.body("then_branch", {}, [&] { return Names{g.op("Neg", {x})}; }), g.body("else_branch", {}, [&] {
                     return Names{g.op("Add", {x, x})};
                   })}));
    return g;
  };
  const Tensor x = on_cpu(tensor({1.0F, 2.0F}, {2})), eight = on_cpu(index_tensor({8}, {})),
               nine = on_cpu(index_tensor({9}, {}));
  const auto by_scalar = warmed(branching(true), {x, eight});
  CHECK(ops_issued_by([&] { by_scalar->call({x, eight}); }) == 0);
  for (int call = 0; call < 3; ++call) {
    CHECK(by_scalar->call({x, nine})[0].to_vector() == std::vector<float>{2, 4});
    CHECK(by_scalar->call({x, eight})[0].to_vector() == std::vector<float>{-1, -2});
  }
  CHECK(warmed(branching(false), {x, eight})->call({-x, eight})[0].to_vector() == std::vector<float>{-2, -4});
}

TEST_CASE("replay: random numbers are drawn afresh") {
  manual_seed(5);
  Builder g;
  g.output(g.op("RandomUniformLike", {g.input("x", {8})}));
  const Tensor x = on_cpu(zeros({8}));
  const auto model = warmed(g, {x});
  CHECK_FALSE(equal((*model)(x), (*model)(x)));
}

TEST_CASE("replay: all shapes share one packed copy, which goes with the model or on request") {
  manual_seed(6);
  constexpr std::size_t kWeightBytes = 4 * 512 * 512;
  auto model = layer_of(randn({512, 512})).load();
  model->to(Device::cpu());
  const Tensor weight = model->get_parameter("fc.weight");
  const std::size_t before = memory_stats().bytes_in_use;
  const auto held = [&] { return (memory_stats().bytes_in_use - before + kWeightBytes / 2) / kWeightBytes; };
  const auto run_many_shapes = [&] {
    for (std::int64_t call = 0; call < 12; ++call) (*model)(on_cpu(randn({60 + call / 3, 512})));
  };
  run_many_shapes();
  CHECK(held() == 1);
  release_cached_memory();
  CHECK(held() == 0);
  run_many_shapes();
  model = nullptr;
  CHECK(held() == 0);
}

TEST_CASE("replay: the plans of many lengths are bounded in bytes") {
  manual_seed(7);
  Builder g;
  const std::string x = g.input("x", {-1, 1, 2}), weight = g.stored("w", randn({2, 2}));
  const AttributeProto body = g.body("body", {"state", "row"}, [&] {  // a Scan is planned turn by turn
    return Names{g.op("Tanh", {g.op("Add", {g.op("MatMul", {"state", weight}), "row"})})};
  });
  g.output(g.op("Scan", {g.stored("first", randn({1, 2})), x}, {body, whole("num_scan_inputs", 1)}));
  const auto model = g.load();
  release_cached_memory();
  for (std::int64_t length = 1500; length < 1520; ++length) (*model)(zeros({length, 1, 2}, testing::test_device()));
  CHECK(cached_plan_bytes() <= kMostCachedPlanBytes);
  CHECK(cached_plan_bytes() > kMostCachedPlanBytes / 2);
  release_cached_memory();
  CHECK(cached_plan_bytes() == 0);
}

#ifndef TORSHQ_NO_THREADS
TEST_CASE("replay: several threads record and replay one model at once") {
  manual_seed(8);
  const Tensor x = on_cpu(randn({50, 200}));
  const auto model = layer_of(randn({200, 130})).load();
  model->to(Device::cpu());
  const Tensor expected = (*model)(x);
  std::atomic<int> right{0};
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      for (int call = 0; call < 5; ++call) right += same_bits((*model)(x), expected) ? 1 : 0;
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == 15);
}
#endif

}  // namespace
}  // namespace torshq::detail::onnx::importing
