#include "autograd/tape.hpp"
#include "io/file.hpp"
#include "onnx/builder.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/products.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "quant/quantized_model.hpp"
#include "runtime/runner.hpp"
#include "support/temporary_folder.hpp"
#include "train/optimizers.hpp"

namespace torshq::detail::onnx::importing {
namespace {

Names names_in(const NamedTensors& named) {
  Names names;
  for (const auto& entry : named) names.push_back(entry.first);
  return names;
}

// As the TorchScript exporter writes it, with the weights of the convolution and of the first product anonymous.
struct SmallNetwork : Builder {
  SmallNetwork() {
    std::string x = input("images", {-1, 2, 5, 4});
    x = op("Conv", {x, stored("onnx::Conv_7", kernel)}, {wholes("pads", {1, 0, 0, 1})}, "/layer1/layer1.0/conv1/Conv");
    x = op("BatchNormalization", {x, stored("bn.weight", scale), stored("bn.bias", scale * 2),
                                  stored("bn.running_mean", scale - 1), stored("bn.running_var", scale + 1)});
    const std::string batch = op("Unsqueeze", {op("Gather", {op("Shape", {x}), number(0, DType::i64)}), list({0})});
    x = op("Reshape", {op("Relu", {x}), op("Concat", {batch, list({-1})}, {whole("axis", 0)})});
    x = op("Add", {stored("mlp.0.bias", bias), op("MatMul", {x, stored("onnx::MatMul_8", transpose(weight, 0, 1))})});
    output(op("Gemm", {x, stored("head.weight", head)}, {whole("transB", 1)}));
  }

  Tensor expected(const Tensor& images) const {
    const Tensor maps = conv2d(images.to(Device::cpu()), kernel, {}, 1, {1, 0, 0, 1});
    return linear(linear(flatten(relu(batch_norm(maps, scale - 1, scale + 1, scale, scale * 2)), 1), weight, bias),
                  head);
  }

  Tensor kernel = randn({3, 2, 3, 2}), scale = rand({3}), weight = randn({7, 48}) / 7, bias = randn({7});
  Tensor head = randn({2, 7});
};

TEST_CASE("run() takes inputs by name, and gives every output by name") {
  Builder graph;
  const std::string z = graph.input("z", {2}), a = graph.input("a", {2});
  const std::string difference = graph.op("Sub", {z, a}), product = graph.op("Mul", {z, a});
  const auto model = graph.output(product).output(difference).load();
  const Tensor tens = placed(tensor({10, 20}, {2})), units = placed(tensor({1, 2}, {2}));
  const TensorMap outputs = model->run({{"a", units}, {"z", tens}});
  REQUIRE(outputs.size() == 2);
  CHECK(outputs.at(difference).to_vector() == std::vector<float>{9, 18});
  CHECK(outputs.at(product).to_vector() == std::vector<float>{10, 40});
  check_refused([&] { model->run({{"z", tens}}); }, {"'a' is missing", "takes 'z', 'a'"});
  check_refused([&] { model->run({{"a", units}, {"y", tens}}); }, {"'y' is not known", "takes 'z', 'a'"});
}

TEST_CASE("a loaded model has its file's inputs, PyTorch's names and shapes, and any batch size") {
  const SmallNetwork network;
  const auto model = network.load();
  CHECK(model->opset() == 21);
  CHECK(model->input_names() == Names{"images"});
  CHECK(model->inputs()[0].shape == Integers{-1, 2, 5, 4});
  CHECK(model->inputs()[0].axis_names == Names{"axis0", "", "", ""});
  CHECK_FALSE(model->is_training());
  CHECK(model->device() == testing::test_device());
  CHECK(names_in(model->named_parameters()) ==
        Names{"layer1.0.conv1.weight", "bn.weight", "bn.bias", "mlp.0.weight", "mlp.0.bias", "head.weight"});
  CHECK(names_in(model->named_buffers()) == Names{"bn.running_mean", "bn.running_var"});
  check_close(model->get_parameter("mlp.0.weight"), network.weight, 0);
  for (const std::int64_t batch : {1, 6}) {
    const Tensor x = placed(randn({batch, 2, 5, 4}));
    check_close((*model)(x), network.expected(x));
    CHECK(layer_names(*model, {x}) == Names{"layer1.0.conv1", "mlp.0", "head"});
  }
}

TEST_CASE("inputs that do not fit the file's are refused by name") {
  const auto model = SmallNetwork().load();
  const Tensor x = placed(zeros({1, 2, 4, 5}));
  check_refused([&] { (*model)(x); }, {"'images' must be f32 [axis0, 2, 5, 4]", "is f32 [1, 2, 4, 5]"});
  check_refused([&] { (*model)(transpose(x, 2, 3).to(DType::i64)); }, {"is i64"});
  check_refused([&] { model->call({x, x}); }, {"takes 1 inputs ('images')", "given 2"});
}

TEST_CASE("a forward is one launch, and its shape arithmetic reads nothing") {
  const auto model = SmallNetwork().load();
  const Tensor x = placed(randn({3, 2, 5, 4}));
  reset_launch_stats();
  CHECK((*model)(x).is_computed());
  CHECK(launch_stats().by_site.at("deferred graph") == 1);
  CHECK(launch_stats().by_site.at("op") == 0);
  CHECK(launch_stats().downloads == 0);
  CHECK(launch_stats().uploads == 0);

  Builder chain;
  chain.output(chain.op("Neg", {chain.op("Exp", {chain.op("Relu", {chain.input("x", {3, 2, 5, 4})})})}));
  (*chain.load())(x);
  CHECK(launch_stats().last_kernels == 1);
  const ModeScope deferred(Mode::deferred);
  CHECK_FALSE((*model)(x).is_computed());
}

TEST_CASE("a loaded model trains, and batch norm follows its mode") {
  const auto model = SmallNetwork().load();
  const Tensor x = placed(randn({8, 2, 5, 4})), target = placed(randn({8, 2}));
  const TensorMap before = model->state();
  model->train();
  Adam optimizer(model->parameters(), 0.02F);
  std::vector<float> losses;
  for (int step = 0; step < 40; ++step) {
    model->zero_grad();
    Tape tape;
    const Tensor loss = mse_loss((*model)(x), target);
    tape.backward(loss);
    optimizer.step();
    losses.push_back(loss.item());
  }
  CHECK(losses.back() < losses.front() / 5);
  for (const auto& now : model->state()) CHECK_MESSAGE(!equal(now.second, before.at(now.first)), now.first);
}

TEST_CASE("a loaded model can be quantized, frozen by a Runner, halved and moved") {
  const SmallNetwork network;
  const auto model = network.load();
  const Tensor x = placed(randn({16, 2, 5, 4})), expected = network.expected(x);
  QuantizedModel quantized(model);
  quantized.calibrate(Dataset(x, Tensor(), 8));
  quantized.eval();
  CHECK(quantized.layers().size() == 3);
  check_close(quantized(x), expected, 0.1);
  quantized.to(testing::mock_device());
  check_close(quantized(x.to(testing::mock_device())), expected, 0.1);

  model->to(Device::cpu());
  Runner runner(*model, {zeros(x.shape())});
  const std::vector<float> given = x.to_vector();
  std::vector<float> result(32);
  const void* inputs[] = {given.data()};
  void* outputs[] = {result.data()};
  REQUIRE(runner.run(inputs, outputs));
  check_close(tensor(result, {16, 2}), expected);

  model->to(DType::f16);
  model->to(testing::mock_device());
  check_close((*model)(x.to(testing::mock_device())), expected, 0.02);
}

TEST_CASE("a tied weight is one parameter, and a sliced table keeps its name and shape") {
  Builder graph;
  const Tensor table = randn({9, 4}), positions = randn({1, 6, 4});
  std::string x = graph.op("Gather", {graph.stored("wte.weight", table), graph.input("tokens", {2, 3}, Element::i64)});
  const std::string first =
      graph.op("Slice", {graph.stored("pos_embed", positions), graph.list({0}), graph.list({3}), graph.list({1})});
  x = graph.op("Add", {graph.op("Add", {x, first}), graph.stored("mask", ones({3, 4}))});
  graph.output(graph.op("MatMul", {x, graph.op("Transpose", {"wte.weight"})}));
  graph.model.graph.nodes.back().metadata = {{"pkg.torch.onnx.name_scopes", "['', 'lm.head', 'linear']"}};
  const auto model = graph.load();
  CHECK(names_in(model->named_parameters()) == Names{"pos_embed", "wte.weight"});
  CHECK(model->get_parameter("lm.head.weight").is_same(model->get_parameter("wte.weight")));
  CHECK(model->get_parameter("pos_embed").shape() == positions.shape());

  const Tensor tokens = placed(index_tensor({0, 8, -1, 3, -9, 2}, {2, 3}));
  CHECK(layer_names(*model, {tokens}) == Names{"wte", "lm.head"});
  const Tensor rows = embedding(index_tensor({0, 8, 8, 3, 0, 2}, {2, 3}), table);
  check_close((*model)(tokens), linear(rows + slice(positions, 1, 0, 3) + 1, table));
  check_refused([&] { (*model)(tokens + 1); }, {"Gather node", "is 9"});
}

TEST_CASE("weights in f16 and bf16 run as they are, or behind a cast as f32") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const bool widened : {false, true}) {
      const Tensor weight = randn({5, 3}).to(dtype), x = randn({2, 5}).to(dtype).to(DType::f32);
      const Element type = widened ? Element::f32 : element_of_dtype(dtype);
      Builder graph;
      std::string stored = graph.stored("fc.weight", weight);
      if (widened) stored = graph.op("Cast", {stored}, {whole("to", 1)});
      const auto model = graph.output(graph.op("MatMul", {graph.input("x", {2, 5}, type), stored}), type).load();
      CHECK(model->get_parameter("fc.weight").dtype() == (widened ? DType::f32 : dtype));
      check_close((*model)(placed(x)), matmul(x, weight.to(DType::f32)), widened ? 1e-5 : 1e-2);
      const testing::TemporaryFolder folder;
      save_onnx(folder / "again.onnx", *model, {});
      const GraphProto exported = parse(map_file(folder / "again.onnx")).graph;
      CHECK(steps_of(*model).size() == 1);
      REQUIRE(exported.initializers.size() == 1);
      CHECK(exported.initializers[0].name == "fc.weight");
      CHECK(exported.initializers[0].type == type);
    }
  }
}

// The ops that remain of a graph over x [2, 3, 5], whose result must be `expected`.
Names recognised(FunctionRef<std::string(Builder&, const std::string&)> spell,
                 FunctionRef<Tensor(const Tensor&)> expected) {
  Builder graph(17);
  const auto model = graph.output(spell(graph, graph.input("x", {2, 3, 5}))).load();
  const Tensor x = randn({2, 3, 5});
  check_close((*model)(placed(x)), expected(x));
  return steps_of(*model);
}

TEST_CASE("spelled-out activations are recognised, and near misses are run as written") {
  const auto exact = [](double half) {
    return [half](Builder& g, const std::string& x) {
      const std::string gate = g.op("Add", {g.op("Erf", {g.op("Div", {x, g.number(1.4142135)})}), g.number(1)});
      return g.op("Mul", {g.op("Mul", {x, gate}), g.number(half)});
    };
  };
  CHECK(recognised(exact(0.5), [](const Tensor& x) { return gelu(x); }) == Names{"Gelu"});
  CHECK(recognised(exact(0.6), [](const Tensor& x) { return gelu(x) * 1.2; }).size() == 5);
  const auto approximate = [](Builder& g, const std::string& x) {
    const std::string cubic = g.op("Add", {x, g.op("Mul", {g.op("Pow", {x, g.number(3)}), g.number(0.044715)})});
    const std::string curve = g.op("Tanh", {g.op("Mul", {cubic, g.number(0.79788456)})});
    return g.op("Mul", {g.op("Mul", {g.number(0.5), x}), g.op("Add", {g.number(1), curve})});
  };
  CHECK(recognised(approximate, [](const Tensor& x) { return gelu(x, GeluForm::tanh); }) == Names{"Gelu"});
  const auto gated = [](Builder& g, const std::string& x) { return g.op("Mul", {g.op("Sigmoid", {x}), x}); };
  CHECK(recognised(gated, [](const Tensor& x) { return silu(x); }) == Names{"Swish"});
  const auto normalized = [](Builder& g, const std::string& x) {
    return g.op("Sub", {x, g.op("Log", {g.op("ReduceSum", {g.op("Exp", {x}), g.list({1})})})});
  };
  CHECK(recognised(normalized, [](const Tensor& x) { return log_softmax(x, 1); }) == Names{"LogSoftmax"});
}

TEST_CASE("spelled-out layer norm is recognised along the last axis alone") {
  const Tensor weight = randn({5}), bias = randn({5});
  for (const int axis : {-1, 1}) {
    const auto spell = [&](Builder& g, const std::string& x) {
      const std::string centered = g.op("Sub", {x, g.op("ReduceMean", {x}, {wholes("axes", {axis})})});
      const std::string spread = g.op("ReduceMean", {g.op("Pow", {centered, g.number(2)})}, {wholes("axes", {axis})});
      const std::string unit = g.op("Div", {centered, g.op("Sqrt", {g.op("Add", {spread, g.number(0.01)})})});
      return g.op("Add", {g.op("Mul", {unit, g.stored("ln.weight", weight)}), g.stored("ln.bias", bias)});
    };
    const Names steps = recognised(spell, [&](const Tensor& x) {
      return (x - mean(x, axis, true)) * rsqrt(variance(x, axis, true) + 0.01) * weight + bias;
    });
    CHECK((steps == Names{"LayerNormalization"}) == (axis == -1));
  }
}

TEST_CASE("spelled-out group norm is recognised, so that its own weights train") {
  const Tensor weight = randn({6}), bias = randn({6}), x = randn({2, 6, 5});
  Builder g;
  const std::string groups = g.op("Reshape", {g.input("x", {2, 6, 5}), g.list({0, 2, -1})});
  const std::string unit =
      g.op("InstanceNormalization", {groups, g.stored("val_a", ones({2})), g.stored("val_b", zeros({2}))}, {},
           "/norm/InstanceNormalization");
  const std::string scaled =
      g.op("Mul", {g.op("Reshape", {unit, g.op("Shape", {"x"})}), g.stored("onnx::Mul_3", unsqueeze(weight, 1))});
  const auto model = g.output(g.op("Add", {scaled, g.stored("onnx::Add_4", unsqueeze(bias, 1))})).load();
  CHECK(names_in(model->named_parameters()) == Names{"norm.weight", "norm.bias"});
  check_close(flatten(model->get_parameter("norm.weight")), weight, 0);
  check_close((*model)(placed(x)), group_norm(x, 2, weight, bias));
}

TEST_CASE("spelled-out attention is recognised, and keeps its softmax's axis") {
  const Tensor mask = randn({3, 3});
  for (const int axis : {-1, 1}) {
    const auto spell = [&](Builder& g, const std::string& x) {
      const std::string scores = g.op("MatMul", {x, g.op("Transpose", {x}, {wholes("perm", {0, 2, 1})})});
      const std::string masked = g.op("Add", {g.op("Div", {scores, g.number(3)}), g.stored("mask", mask)});
      const std::string weights = g.op("Softmax", {masked}, {whole("axis", axis)});
      return g.op("MatMul", {g.op("Where", {g.op("IsNaN", {weights}), g.number(0), weights}), x});
    };
    CHECK(recognised(spell, [&](const Tensor& x) {
            return matmul(softmax(matmul(x, transpose(x, 1, 2)) / 3 + mask, axis), x);
          }) == Names{"Transpose", ":attention"});
  }
}

TEST_CASE("spelled-out attention is recognised under filled masks, several masks and casts") {
  const Tensor hidden = triu(ones({3, 3}), 1) > 0, bias = randn({3, 3});
  for (const float fill : {-HUGE_VALF, -1e9F, -2.0F}) {
    for (const bool expands : {false, true}) {
      const auto spell = [&](Builder& g, const std::string& x) {
        std::string scores = g.op("MatMul", {x, g.op("Transpose", {x}, {wholes("perm", {0, 2, 1})})});
        if (expands) {
          const std::string mask = g.op("Expand", {g.stored("hidden", hidden), g.op("Shape", {scores})});
          scores = g.op("Where", {g.op("Cast", {mask}, {whole("to", 9)}), g.number(fill), scores});
          scores = g.op("Add", {scores, g.stored("bias", bias)});
        } else {
          scores = g.op("Add", {g.stored("bias", bias), scores});
          scores = g.op("Where", {g.stored("seen", logical_not(hidden)), scores, g.number(fill)});
        }
        return g.op("MatMul", {g.op("Cast", {g.op("Softmax", {scores})}, {whole("to", 1)}), x});
      };
      const Names steps = recognised(spell, [&](const Tensor& x) {
        const Tensor scores = matmul(x, transpose(x, 1, 2));
        return matmul(
            softmax(expands ? masked_fill(scores, hidden, fill) + bias : masked_fill(scores + bias, hidden, fill)), x);
      });
      CHECK(std::count(steps.begin(), steps.end(), "MatMul") == (fill == -2 ? 2 : 0));
    }
  }
}

TEST_CASE("arithmetic on known numbers agrees with the kernels") {
  const Tensor a = index_tensor({7, -7, 7, -7, 0, 5, INT64_MAX}, {7}), b = index_tensor({2, 2, -2, -2, 3, -1, 2}, {7});
  for (const char* op : {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less", "GreaterOrEqual"}) {
    for (const DType dtype : {DType::i64, DType::f32}) {
      INFO(op, " ", dtype_name(dtype));
      const Element type = element_of_dtype(dtype);
      Builder graph;
      for (const std::string& left : {graph.stored("a", a.to(dtype)), graph.input("x", {7}, type)}) {
        const std::string result = graph.op(op, {left, graph.stored(left + "b", b.to(dtype))});
        graph.output(graph.op("Cast", {result}, {whole("to", static_cast<int>(type))}), type);
      }
      const Tensors results = graph.load()->call({placed(a.to(dtype))});
      CHECK(equal(results[0], results[1]));
    }
  }
}

TEST_CASE("a constant too large to fold is made at each run, and a slice may run backwards") {
  Builder graph;
  const std::string sevens = graph.op("Expand", {graph.number(7), graph.list({1 << 20, 1 << 20})});
  const std::string corner = graph.op("Slice", {sevens, graph.list({0, -3}), graph.list({1, INT64_MAX})});
  const std::string x = graph.input("x", {7});
  const std::string odd = graph.op("Slice", {x, graph.list({-2}), graph.list({INT64_MIN}), "", graph.list({-2})});
  const auto model = graph.output(graph.op("Mul", {corner, odd})).load();
  CHECK((*model)(placed(arange(7.0))).to_vector() == std::vector<float>{35, 21, 7});
}

Tensor repeated_along(const Tensor& values, int axis, std::int64_t block, std::int64_t extent) {
  return index_select(values, axis, trunc_divide(arange(extent), block));
}

TEST_CASE("products in QDQ form run on the integer kernels") {
  struct Form {
    Element type;
    std::int64_t lo, hi, block;
    bool has_zeros;
  };
  for (const Form& form : {Form{Element::i8, -128, 128, 0, false}, Form{Element::u8, 0, 256, 0, true},
                           Form{Element::i4, -8, 8, 0, true}, Form{Element::i4, -8, 8, 16, false},
                           Form{Element::u4, 0, 16, 16, true}, Form{Element::i8, -128, 128, 32, false}}) {
    for (const DType input_codes : {DType::u8, DType::i8, DType::f32}) {
      INFO(element_name(form.type), " in blocks of ", form.block, ", input ", dtype_name(input_codes));
      Builder graph;
      const auto store = [&](const char* name, const Tensor& codes) {
        return element_bits(form.type) == 4 ? graph.nibbles(name, form.type, codes)
                                            : graph.stored(name, codes.to(*dtype_of(form.type)));
      };
      const Shape shape = form.block == 0 ? Shape{5} : Shape{(41 + form.block - 1) / form.block, 5};
      const Tensor codes = randint(form.lo, form.hi, {41, 5}), scales = rand(shape) + 0.1, bias = randn({5});
      const Tensor zero_points = form.has_zeros ? randint(form.lo, form.hi, shape) : zeros(shape).to(DType::i64);
      const std::string weight =
          graph.op("DequantizeLinear", {store("w", codes), graph.stored("s", scales), store("z", zero_points)},
                   {whole("axis", form.block == 0 ? 1 : 0), whole("block_size", form.block)});
      const Tensor x = randn({2, 3, 41});
      Tensor rounded = x;
      std::string input = graph.input("x", {2, 3, 41});
      if (input_codes != DType::f32) {
        const int zero = input_codes == DType::u8 ? 125 : -3;
        const std::string step = graph.number(0.015625), point = graph.number(zero, input_codes);
        input = graph.op("DequantizeLinear", {graph.op("QuantizeLinear", {input, step, point}), step, point});
        rounded = clamp(torshq::round(x * 64), -125, 130) / 64;
      }
      const auto model =
          graph.output(graph.op("Add", {graph.op("MatMul", {input, weight}), graph.stored("b", bias)})).load();
      CHECK(steps_of(*model) == Names{":linear integer"});
      const auto spread = [&](const Tensor& each) {
        return form.block == 0 ? each : repeated_along(each, 0, form.block, 41);
      };
      check_close((*model)(placed(x)), matmul(rounded, (codes - spread(zero_points)) * spread(scales)) + bias);
    }
  }
}

TEST_CASE("convolutions and embeddings in QDQ form run on the integer kernels, and scales along the input in float") {
  const Tensor codes = randint(-128, 128, {4, 6, 3, 2}), table = randint(-128, 128, {7, 5});
  const Tensor x = randint(0, 256, {2, 12, 5, 6}), rows = index_tensor({6, 0, 2}, {3});
  for (const auto& [axis, block] : {std::pair(0, 0), std::pair(1, 3), std::pair(1, 0)}) {
    Builder graph;
    const Tensor scales = rand(block != 0 ? Shape{4, 2, 3, 2} : Shape{codes.size(axis)}) + 0.1;
    const std::string weight =
        graph.op("DequantizeLinear", {graph.stored("w", codes.to(DType::i8)), graph.stored("s", scales)},
                 {whole("axis", axis), whole("block_size", block)});
    const std::string input = graph.op("DequantizeLinear", {graph.input("x", {2, 12, 5, 6}, Element::u8),
                                                            graph.number(0.3), graph.number(9, DType::u8)});
    graph.output(
        graph.op("Conv", {input, weight}, {whole("group", 2), AttributeProto::of_string("auto_pad", "SAME_LOWER")}));
    const std::string words = graph.op("DequantizeLinear", {graph.stored("t", table.to(DType::i8)), graph.number(0.5)});
    const auto model = graph.output(graph.op("Gather", {words, graph.input("rows", {3}, Element::i64)})).load();
    CHECK(steps_of(*model) ==
          Names{"DequantizeLinear", axis == 1 && block == 0 ? "Conv" : "Conv integer", "Gather integer"});

    const Tensor spread = block != 0 ? repeated_along(scales, 1, block, 6) : reshape(scales, shape_along(axis, 4));
    for (const Device device : {testing::test_device(), testing::mock_device()}) {
      model->to(device);
      const Tensors results = model->call({x.to(DType::u8).to(device), rows.to(device)});
      check_close(results[0], conv2d((x - 9) * 0.3, codes * spread, {}, 1, {1, 1, 1, 0}, 1, 2));
      check_close(results[1], embedding(rows, table * 0.5));
    }
  }
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
