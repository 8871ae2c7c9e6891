// Defaults, exact resizing, integer arithmetic, random ops, and what is rewritten as a model loads.
#include "base/out_of_memory.hpp"
#include "base/random.hpp"
#include "onnx/builder.hpp"
#include "onnx/import/rewrite/rewrite.hpp"
#include "ops/layers/products.hpp"
#include "ops/shape/views.hpp"
#include "quant/quantized_model.hpp"

namespace torshq::detail::onnx::importing {
namespace {

AttributeProto word(const char* name, const char* value) { return AttributeProto::of_string(name, value); }

Integers nearest_places(std::int64_t extent, Scalar scale_or_size) {
  Builder g;
  const std::string x = g.input("x", {extent});
  const Names inputs = scale_or_size.is_integer() ? Names{x, "", "", g.list({scale_or_size.integer()})}
                                                  : Names{x, "", g.stored("scale", full({1}, scale_or_size))};
  g.output(
      g.op("Resize", inputs, {word("coordinate_transformation_mode", "asymmetric"), word("nearest_mode", "floor")}));
  return outputs_of(g, {arange(extent).to(DType::f32)})[0].to_vector<std::int64_t>();
}

TEST_CASE("Resize takes a ratio of sizes exactly, and a scale as an f32") {
  CHECK(nearest_places(14, 18) == trunc_divide(arange(18) * 14, 18).to_vector<std::int64_t>());
  CHECK(nearest_places(14, 18)[9] == 7);
  CHECK(nearest_places(10, 0.7).size() == 7);
  CHECK(nearest_places(7, 0.6) == Integers{0, 1, 3, 5});
}

TEST_CASE("an initializer that is also an input is a default, and a supplied value replaces it") {
  Builder g;
  const Tensor x = randn({2, 3}), first = randn({3, 4}), second = randn({2, 4}), other = randn({3, 4});
  const std::string hidden =
      g.op("MatMul", {g.input("x", {2, 3}), g.stored(g.input("7", {3, 4}), first)}, {}, "/fc/MatMul");
  const std::string y = g.op("MatMul", {hidden, g.op("Transpose", {g.stored(g.input("head.weight", {2, 4}), second)})});
  const std::string gain = g.op("Neg", {g.stored(g.input("gain", {}), full({}, 2))});
  g.output(g.op("Mul", {y, gain})).output(g.op("Transpose", {"head.weight"}));
  const auto imported = g.load();
  const testing::TemporaryFolder folder;
  save_model(folder / "model.safetensors", *imported, {});
  for (const auto& model : {std::shared_ptr<GraphModel>(imported), load_model(folder / "model.safetensors")}) {
    model->to(testing::test_device());
    const Names outputs = model->output_names();
    CHECK(model->input_names() == Names{"x"});
    CHECK(model->get_parameter("fc.weight").shape() == Shape{4, 3});
    check_close((*model)(placed(x)), linear(matmul(x, first), second) * -2);
    const TensorMap given = model->run(
        {{"x", placed(x)}, {"gain", placed(full({}, 5))}, {"7", placed(other)}, {"head.weight", placed(second + 1)}});
    check_close(given.at(outputs[0]), linear(matmul(x, other), second + 1) * -5);
    check_close(given.at(outputs[1]), transpose(second + 1, 0, 1));
    check_close(model->run({{"x", placed(x)}, {"gain", placed(ones({}))}}).at(outputs[0]),
                -linear(matmul(x, first), second));
    check_refused([&] { model->run({{"x", placed(x)}, {"gain", placed(x)}}); }, {"'gain' must be f32 []"});
  }
  g.model.ir_version = 3;
  check_refused([&] { g.load()->run({{"x", placed(x)}, {"gain", placed(ones({}))}}); }, {"'gain' is not known"});
}

TEST_CASE("MatMul, ReduceMean and Einsum are exact on integers, and Einsum broadcasts a summed axis") {
  Builder g;
  const std::string a = g.input("a", {2, 2}, Element::i64), b = g.input("b", {2, 1}, Element::i64);
  g.output(g.op("MatMul", {a, b}), Element::i64);
  g.output(g.op("ReduceMean", {a, g.list({1})}), Element::i64);
  for (const char* equation : {"ij,jk->ik", "ij,kj->ik"})
    g.output(g.op("Einsum", {a, b}, {word("equation", equation)}), Element::i64);
  g.output(g.op("Einsum", {a}, {word("equation", "ii")}), Element::i64);
  const std::int64_t large = (std::int64_t{1} << 40) + 1;
  const Tensors y = outputs_of(g, {index_tensor({large, 2, -3, -4}, {2, 2}), index_tensor({3, 5}, {2, 1})});
  CHECK(y[0].to_vector<std::int64_t>() == Integers{3 * large + 10, -29});
  CHECK(y[1].to_vector<std::int64_t>() == Integers{(large + 2) / 2, -3});
  CHECK(equal(y[2], y[0]));
  CHECK(y[3].to_vector<std::int64_t>() == Integers{3 * (large + 2), 5 * (large + 2), -21, -35});
  CHECK(y[4].item<std::int64_t>() == large - 4);
}

TEST_CASE("the random ops follow their distributions and manual_seed(), and draw anew at each call") {
  Builder g;
  const std::string x = g.input("x", {4000});
  g.output(g.op("RandomNormalLike", {x}, {Attribute::of_real("mean", 3), Attribute::of_real("scale", 2)}));
  g.output(g.op("RandomUniform", {}, {wholes("shape", {4000}), Attribute::of_real("low", -5)}));
  g.output(g.op("Bernoulli", {x}));
  const std::string logits = g.stored("logits", torshq::log(tensor({0.1F, 0, 0.9F}, {1, 3})));
  g.output(g.op("Multinomial", {logits}, {whole("sample_size", 4000)}), Element::i32);
  const auto model = g.load();
  const Tensors inputs = {placed(full({4000}, 0.2))};
  manual_seed(5);
  const Tensors y = model->call(inputs);
  const auto near = [](const Tensor& value, double expected) {
    return value.item() == doctest::Approx(expected).epsilon(0.04);
  };
  CHECK(near(mean(y[0]), 3));
  CHECK(near(stddev(y[0]), 2));
  CHECK(near(amin(y[1]), -5));
  CHECK(near(amax(y[1]), 1));
  CHECK(near(mean(y[2]), 0.2));
  CHECK(near(mean(y[3].to(DType::f32)), 1.8));
  CHECK_FALSE(any(y[3] == 1).item<bool>());
  CHECK_FALSE(equal(model->call(inputs)[1], y[1]));
  manual_seed(5);
  CHECK(equal(model->call(inputs)[1], y[1]));
}

TEST_CASE("a quantized LSTM or GRU that is exported and loaded again runs on the integer kernels") {
  const testing::TemporaryFolder folder;
  for (const std::int64_t gates : {3, 4}) {
    Builder g;
    const Names inputs = {g.input("x", {5, 2, 6}), g.stored("W", randn({2, 4 * gates, 6}) / 2),
                          g.stored("R", randn({2, 4 * gates, 4}) / 2)};
    g.output(g.op(gates == 4 ? "LSTM" : "GRU", inputs, {whole("hidden_size", 4), word("direction", "bidirectional")}));
    const Tensor x = placed(randn({5, 2, 6}));
    QuantizedModel quantized(g.load(), {Precision::weight_only(Scheme::per_channel_symmetric())});
    quantized.calibrate(std::vector<Batch>{{{x}, {}}});
    quantized.convert();
    save_onnx(folder / "model.onnx", quantized, {});
    const auto again = load_onnx(folder / "model.onnx");
    again->to(testing::test_device());
    check_close((*again)(x), quantized(x));
    CHECK(again->parameters().empty());
    CHECK(QuantizedModel(again).layers().size() == (gates == 4 ? 4 : 6));
    CHECK(QuantizedModel(again).weight_bytes() == quantized.weight_bytes());
  }
}

TEST_CASE("a quantized transposed convolution that is exported and loaded again runs on the integer kernels") {
  const testing::TemporaryFolder folder;
  for (const std::int64_t groups : {1, 2}) {
    for (const Integers& strides : {Integers{2}, Integers{2, 3}}) {
      Builder g;
      const Tensor x = placed(randn(strides.size() == 1 ? Shape{2, 4, 5} : Shape{2, 4, 5, 3}));
      const Tensor weight = randn(strides.size() == 1 ? Shape{4, 3, 4} : Shape{4, 3, 4, 3});
      const Names inputs = {g.input("x", Integers(strides.size() + 2, -1)), g.stored("up.weight", weight)};
      QuantizedModel quantized(
          g.output(g.op("ConvTranspose", inputs, {whole("group", groups), wholes("strides", strides)})).load());
      quantized.calibrate(std::vector<Batch>{{{x}, {}}});
      quantized.convert();
      save_onnx(folder / "model.onnx", quantized, {x});
      const auto again = load_onnx(folder / "model.onnx");
      again->to(testing::test_device());
      CHECK(steps_of(*again) == Names{"ConvTranspose integer", "Identity"});
      check_close((*again)(x), quantized(x));
    }
  }
}

TEST_CASE("a function that calls itself, or that grows without bound, is refused") {
  Builder g;
  g.output(g.op("F0", {g.input("x", {2})}));
  g.model.functions = {{"F0", "", "", {"a"}, {"b"}, {}, {{"F0", {"a"}, {"b"}}}, {}}};
  check_refused([&] { g.load(); }, {"a function calls itself"});
  g.model.functions.clear();
  const AttributeProto ballast = wholes("ballast", Integers(20'000));
  for (int level = 0; level < 40; ++level) {
    const std::string next = text('F', level + 1);
    g.model.functions.push_back(
        {text('F', level), "", "", {"a"}, {"b"}, {}, {{next, {"a"}, {"h"}, {ballast}}, {next, {"h"}, {"b"}}}, {}});
  }
  check_refused([&] { g.load(); }, {"its functions make more than 2000000"});
}

// Each of the words of a row's attributes, with a value of its kind that is made of `number`.
std::vector<AttributeProto> attributes_made_of(std::string words, std::int64_t number, bool required_only) {
  std::vector<AttributeProto> made;
  for (words += ' '; words.size() > 1; words.erase(0, words.find(' ') + 1)) {
    const std::string rule = words.substr(0, words.find(' '));
    const std::size_t start = rule[0] == '!' ? 1 : 0, end = std::min(rule.find_first_of(":="), rule.size());
    const std::string name = rule.substr(start, end - start), kind = rule.substr(end);
    if (required_only && start == 0) continue;
    if (kind.empty()) made.emplace_back(Attribute::of_integer(name, number));
    if (kind == ":f") made.emplace_back(Attribute::of_real(name, static_cast<double>(number)));
    if (kind == ":I" || kind == ":W")
      made.emplace_back(Attribute::of_integers(name, Integers(name == "pads" ? 4 : 2, number)));
  }
  return made;
}

TEST_CASE(
    "a rewritten op, or one that works on the host, gives a result or an Error, whatever its attributes and inputs") {
  std::vector<std::pair<const char*, Expansion>> rows;
  for (const bool of_runtime : {false, true}) {
    for (const auto table :
         {of_runtime ? fused_expansions() : standard_expansions(), quantized_expansions(of_runtime)}) {
      for (const Expansion& row : table) rows.emplace_back(of_runtime ? "com.microsoft" : "", row);
    }
  }
  for (const auto table : {selection_standard_ops, sampling_standard_ops, window_standard_ops, signal_standard_ops,
                           attention_standard_ops, control_standard_ops}) {
    for (const StandardOp& op : table())
      rows.push_back({"", {op.name, op.least_inputs, op.most_inputs, op.attributes, op.most_outputs, "", ""}});
  }
  const Shape shapes[] = {{}, {0}, {2}, {2, 4}, {1, 2, 4}, {1, 2, 2, 2}};
  const std::int64_t numbers[] = {0, 1, 2, -1, INT64_MAX, INT64_MIN};
  const DType dtypes[] = {DType::f32, DType::f32, DType::i64, DType::u8};
  std::uint64_t draws = 0;
  const auto draw = [&](std::size_t count) { return static_cast<std::size_t>(mix_bits(1, draws++) % count); };
  int ran = 0;
  for (const auto& [domain, row] : rows) {
    for (int trial = 0; trial < 6; ++trial) {
      Builder g(std::min(row.before_opset - 1, 24));
      Names inputs(row.least_inputs + draw(std::min<std::size_t>(row.most_inputs, 12) - row.least_inputs + 1U));
      for (std::size_t at = 0; at < inputs.size(); ++at) {
        if (at < row.least_inputs || draw(4) != 0)
          inputs[at] = g.stored(text("input", at), full(shapes[draw(6)], draw(3), dtypes[draw(4)]));
      }
      const auto attributes = attributes_made_of(row.attributes, numbers[draw(6)], draw(2) == 0);
      g.output(g.ops(row.name, inputs, std::min<std::size_t>(row.most_outputs, 1 + draw(4)), attributes)[0]);
      g.model.graph.nodes.back().domain = domain;
      ran += failure_of([&] { g.load()->call({}); }) ? 0 : 1;
    }
  }
  CHECK(ran > 20);
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
