#include <thread>

#include "nn/helpers.hpp"
#include "nn/recurrent.hpp"
#include "plan/memory.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/custom_op.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace {

struct OpenModule : Module {
  using Module::add;
  using Module::add_buffer;
  using Module::add_parameter;
  using Module::adopt;
};

struct TiedModel : Module {
  nn::Embedding& embed = add<nn::Embedding>("embed", 5, 3);
  nn::Linear& head = add<nn::Linear>("head", embed.weight());
  Tensor forward(const Tensor& tokens) override { return head(embed(tokens)); }
};

struct SumAndDifference : Module {
  Tensors forward_many(const Tensors& inputs) override {
    return {inputs[0] + inputs.back(), inputs[0] - inputs.back()};
  }
};

TEST_CASE("every way of calling reaches whichever forward is overridden") {
  const Tensor a = values({1, -2}, {2}), b = values({10, 20}, {2});
  nn::ReLU one;
  for (const Tensor& y : {one(a), one(Tensors{a}), one.call({a})[0]}) CHECK(y.to_vector() == Floats{1, 0});
  SumAndDifference many;
  CHECK(many(a).to_vector() == Floats{2, -4});
  CHECK(many({a, b}).to_vector() == Floats{11, 18});
  CHECK(many.call({a, b})[1].to_vector() == Floats{-9, -22});
  check_error([&] { one({a, b}); }, {"takes 1 input", "given 2"});
  OpenModule neither;
  check_error([&] { neither(a); }, {"overrides neither"});
  check_error([&] { neither.call({a}); }, {"overrides neither"});
}

template <class Layer>
struct Residual : Layer {
  using Layer::Layer;
  Tensor forward(const Tensor& x) override { return x + Layer::forward(x); }
};

TEST_CASE("every way of calling reaches a forward() that overrides a layer's") {
  nn::Sequential outer;
  auto& block = outer.append<Residual<nn::Sequential>>();
  block.append<nn::ReLU>();
  const Tensor x = values({1, -2}, {1, 2});
  for (const Tensor& y : {block(x), block(Tensors{x}), block.call({x})[0], outer(x)}) {
    CHECK(y.to_vector() == Floats{2, -2});
  }
  const Tensors outputs = on_device<Residual<nn::GRU>>(2, 2)->call({x});
  REQUIRE(outputs.size() == 2);
  CHECK(equal(outputs[0], x + outputs[1]));
}

template <class Layer>
struct Doubled : Layer {
  using Layer::Layer;
  Tensors forward_many(const Tensors& inputs) override { return {Layer::forward_many(inputs)[0] * 2, inputs[0]}; }
};

TEST_CASE("every way of calling reaches a forward_many() that overrides a layer's") {
  const Tensor x = values({1, 3}, {1, 2});
  Doubled<nn::Linear> identity(values({1, 0, 0, 1}, {2, 2}));
  Doubled<nn::ReLU> rectifier;
  Doubled<nn::Dropout> keeper(0.0F);
  Doubled<nn::Sequential> empty;
  for (Module* layer : std::initializer_list<Module*>{&identity, &rectifier, &keeper, &empty}) {
    for (const Tensor& y : {(*layer)(x), (*layer)(Tensors{x}), layer->call({x})[0]}) {
      CHECK(y.to_vector() == Floats{2, 6});
    }
    CHECK(layer->call({x}).size() == 2);
  }
}

TEST_CASE("names are dotted paths, in the order of registration") {
  OpenModule root;
  root.add_parameter("scale", ones({2}));
  root.adopt("body", small_network());
  CHECK(names_of(root.named_parameters()) ==
        Names{"scale", "body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias", "body.4.weight", "body.4.bias"});
  CHECK(names_of(root.named_buffers()) == Names{"body.1.running_mean", "body.1.running_var"});
  CHECK(names_of(root.named_modules()) == Names{"", "body", "body.0", "body.1", "body.2", "body.3", "body.4"});
  CHECK(names_of(root.named_children()) == Names{"body"});
  CHECK(root.parameter_count() == 2 + 140 + 40 + 63);
  CHECK(root.submodule("body.4").own_parameters()[1].second.is_same(root.get_parameter("body.4.bias")));
  check_error([&] { root.submodule("body.5"); }, {"'body.5'"});
  check_error([&] { root.get_parameter("body.1.running_var"); }, {"'body.1.running_var'"});
  CHECK(root.state().size() == 9);
}

TEST_CASE("a registration that makes no sense is refused") {
  const auto root = std::make_shared<OpenModule>();
  auto& child = root->add<OpenModule>("child");
  check_error([&] { root->add_buffer("child", ones({1})); }, {"'child' is taken"});
  check_error([&] { root->add_parameter("", ones({1})); }, {"needs a name"});
  check_error([&] { root->add_parameter("w", {}); }, {"'w'", "undefined"});
  check_error([&] { root->add_parameter("w", arange(3)); }, {"'w'", "i64"});
  check_error([&] { root->adopt("none", nullptr); }, {"'none'", "null"});
  check_error([&] { child.adopt("parent", root); }, {"its own descendant"});
  CHECK(root->state().empty());
}

TEST_CASE("a tied weight is one parameter under two names") {
  const auto model = on_device<TiedModel>();
  CHECK(names_of(model->named_parameters()) == Names{"embed.weight"});
  CHECK(names_of(model->state()) == Names{"embed.weight", "head.weight"});
  model->load_state({{"head.weight", full({5, 3}, 2)}});
  CHECK((*model)(index_tensor({4}, {1}, test_device())).to_vector() == Floats(5, 12));
  model->load_state({{"embed.weight", ones({5, 3})}, {"head.weight", ones({5, 3})}});
  check_error(
      [&] {
        model->load_state({{"embed.weight", zeros({5, 3})}, {"head.weight", ones({5, 3})}});
      },
      {"'embed.weight' and 'head.weight' differ"});
  check_error([&] { model->load_state({}); }, {"missing: 'embed.weight'"});
  CHECK(model->head.weight().to_vector() == Floats(15, 1));
}

TEST_CASE("load_state lists every problem at once, and changes nothing") {
  const auto model = small_network();
  const TensorMap before = model->state();
  TensorMap state = small_network()->state();
  state.erase("0.bias");
  state.erase("1.running_var");
  state["9.weight"] = ones({1});
  state["4.weight"] = ones({20, 3});
  state["4.bias"] = arange(3);
  check_error([&] { model->load_state(state); }, {"missing: '0.bias', '1.running_var'", "unexpected: '9.weight'",
                                                  "'4.weight' has shape [20, 3], but [3, 20]", "'4.bias' is i64"});
  CHECK(same_bits(model->state(), before));
}

TEST_CASE("load_state takes a PyTorch state dict of any float dtype, and keeps identities") {
  const auto model = small_network();
  const Tensor weight = model->parameters()[0];
  TensorMap state = small_network(Device::cpu())->state();
  state["0.weight"] = transpose(full({6, 20}, 1.5, DType::bf16), 0, 1);
  state["1.num_batches_tracked"] = index_tensor({7}, {});
  model->load_state(state);
  CHECK(weight.to_vector() == Floats(120, 1.5F));
  CHECK(weight.dtype() == DType::f32);
  CHECK(weight.device() == test_device());
  CHECK(weight.is_parameter());
}

TEST_CASE("a state is a snapshot, and one from a pool outlives the pool") {
  nn::Linear layer(3, 40, false);
  const TensorMap before = layer.state();
  const Floats old = layer.weight().to_vector();
  Pool pool(4096);
  {
    const PoolScope scope(pool);
    layer.load_state({{"weight", ones({40, 3}) * 2}});
  }
  pool.reset();
  CHECK(layer.weight().to_vector() == Floats(120, 2));
  CHECK(before.at("weight").to_vector() == old);
}

TEST_CASE("a model built of shapes alone takes no memory until a load fills it") {
  const auto trained = small_network();
  const std::size_t in_use = memory_stats().bytes_in_use;
  std::shared_ptr<Module> empty;
  {
    const ShapesOnlyScope scope;
    empty = small_network(Device::cpu());
  }
  CHECK(memory_stats().bytes_in_use == in_use);
  empty->to(test_device());
  check_error([&] { trained->load_state(empty->state()); }, {"'0.weight' has a shape but no values"});
  empty->load_state(trained->state());
  const Tensor x = noise({4, 6});
  const detail::TrainingOverride evaluating(false);
  CHECK(equal((*empty)(x), (*trained)(x)));
}

TEST_CASE("values that exist survive a ShapesOnlyScope, and can be loaded and converted inside one") {
  const auto trained = small_network();
  const TensorMap before = trained->state();
  nn::Linear converted(values({1, 2, 3, 4, 5, 6}, {2, 3}));
  std::optional<nn::Linear> loaded;
  {
    const ShapesOnlyScope scope;
    CHECK((*trained)(noise({4, 6})).shape() == Shape{4, 3});
    check_error([&] { converted.weight().assign(converted.weight() * 2); }, {"assign", "no values"});
    converted.to(DType::f16);
    loaded.emplace(3, 2, false).load_state(converted.state());
  }
  CHECK(same_bits(trained->state(), before));
  CHECK(loaded->weight().to_vector() == Floats{1, 2, 3, 4, 5, 6});
}

TEST_CASE("moving or converting a model keeps identities, values and gradients") {
  nn::Linear layer(tensor({1, 2, 3, 4, 5, 6}, {2, 3}));
  const Tensor weight = layer.weight();
  Tape tape;
  tape.backward(sum(layer(tensor({1, 0, 2}, {1, 3}))));
  layer.to(test_device());
  layer.to(DType::f16);
  CHECK(layer.device() == test_device());
  CHECK(weight.dtype() == DType::f16);
  CHECK(weight.to_vector() == Floats{1, 2, 3, 4, 5, 6});
  CHECK(weight.grad()->device() == test_device());
  CHECK(weight.grad()->to_vector() == Floats{1, 0, 2, 1, 0, 2});
  check_error([&] { layer.to(DType::i8); }, {"i8"});
  nn::Sequential stateless_first({std::make_shared<nn::ReLU>(), small_network()});
  CHECK(stateless_first.device() == test_device());
}

TEST_CASE("modes reach descendants, and a scope restores each one") {
  const auto model = small_network();
  CHECK((*model)[3].is_training());
  (*model)[1].eval();
  {
    const ModuleModeScope scope(*model, false);
    CHECK_FALSE((*model)[3].is_training());
  }
  CHECK((*model)[3].is_training());
  CHECK_FALSE((*model)[1].is_training());
}

TEST_CASE("a training override is this thread's alone, and can freeze batch norm") {
  const auto norm = on_device<nn::BatchNorm1d>(1, 0.0F);
  const Tensor x = values({1, 3}, {2, 1});
  norm->eval();
  const detail::TrainingOverride frozen(true, detail::TrainingOverride::Statistics::frozen);
  CHECK(norm->is_training());
  std::thread([&] { CHECK_FALSE(norm->is_training()); }).join();
  CHECK((*norm)(x).to_vector() == Floats{1, 3});
  CHECK(norm->running_mean().item() == 0);
  const detail::TrainingOverride training(true);
  CHECK((*norm)(x).to_vector() == Floats{-1, 1});
  CHECK(norm->running_mean().item() == doctest::Approx(0.2));
}

// Keeps a number that is not a registered tensor, and cannot be trained.
struct Extended : Module {
  float extra = 1;
  Device moved_to = Device::cpu();
  void before_mode_change(bool training) override {
    if (training) detail::fail("no training");
  }
  void after_move(Device device) override { moved_to = device; }
  void save_own_state(const std::string& prefix, TensorMap& state) const override {
    state[prefix + "extra"] = tensor({extra}, {});
  }
  void load_own_state(const std::string& prefix, detail::StateLoader& loader) override {
    const Tensor given = loader.require(prefix + "extra", {});
    if (given.defined()) loader.on_commit([this, value = given.item()] { extra = value; });
  }
};

TEST_CASE("a descendant's hooks take part in mode changes, moves, saves and loads") {
  OpenModule root;
  auto& child = root.add<Extended>("child");
  root.eval();
  check_error([&] { root.train(); }, {"no training"});
  CHECK_FALSE(root.is_training());
  root.to(test_device());
  CHECK(child.moved_to == test_device());
  check_error([&] { root.load_state({{"child.extra", tensor({5}, {})}, {"other", ones({1})}}); }, {"'other'"});
  CHECK(root.state().at("child.extra").item() == 1);
  root.load_state({{"child.extra", tensor({5}, {})}});
  CHECK(child.extra == 5);
}

TEST_CASE("ops know the module that issues them, and an error leaves none behind") {
  nn::Sequential model;
  auto& inner = model.add<nn::Sequential>("block");
  const Module* seen = nullptr;
  const Module& probe = inner.add<nn::Lambda>("probe", [&](const Tensor& x) {
    seen = detail::op_hooks().module;
    return log(x);
  });
  const NanCheckScope checking;
  check_error([&] { model(values({-1}, {1})); }, {"log", "block.probe"});
  CHECK(seen == &probe);
  CHECK(detail::op_hooks().module == nullptr);
}

TEST_CASE("several threads run one model in eval() at once") {
  const auto model = small_network();
  model->eval();
  const Tensor x = noise({7, 6});
  const Floats expected = (*model)(x).to_vector();
  std::vector<std::thread> threads;
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::deferred}) {
    threads.emplace_back([&, mode] {
      const ModeScope scope(mode);
      for (int repeat = 0; repeat < 20; ++repeat) CHECK((*model)(x).to_vector() == expected);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace torshq
