// The ways in which exporters spell attention out.
#include <cmath>
#include <functional>

#include "base/random.hpp"
#include "onnx/builder.hpp"
#include "ops/shape/views.hpp"
#include "plan/inspect.hpp"
#include "quant/quantized_model.hpp"

namespace torshq::detail::onnx::importing {
namespace {

// The inputs are q, k, v, bias and hidden, which hides the whole of one row.
struct Spelling {
  using Step = std::function<std::string(Builder&, const std::string&)>;

  Step masked = [](Builder&, const std::string& scores) { return scores; };
  Step weighed = masked;
  std::string scores_equation, values_equation;
  Element type = Element::f32;

  // With the weights as an output nothing is recognised, and each node runs as it is written.
  Builder graph(bool gives_weights) const {
    Builder g;
    for (const char* name : {"q", "k", "v"}) g.input(name, {4, 4, 4, 4}, type);
    g.input("bias", {4, 4, 4});
    g.input("hidden", {4, 4}, Element::boolean);
    const auto product = [&](const std::string& equation, const Names& operands) {
      if (equation.empty()) return g.op("MatMul", operands);
      return g.op("Einsum", operands, {AttributeProto::of_string("equation", equation)});
    };
    const std::string scores = g.op("Div", {product(scores_equation, {"q", "k"}), g.number(2, dtype_of(type).value())});
    const std::string weights = g.op("Softmax", {masked(g, scores)});
    g.output(product(values_equation, {weighed(g, weights), "v"}), type);
    if (gives_weights) g.output(weights);
    return g;
  }

  Tensors inputs(double loudness) const {
    const DType dtype = dtype_of(type).value();
    const Shape shape = {4, 4, 4, 4};
    return {(randn(shape) * loudness).to(dtype), randn(shape).to(dtype), randn(shape).to(dtype), randn({4, 4, 4}),
            arange(4) >= unsqueeze(arange(4), 1)};
  }

  void check_recognised(double loudness = 1) const {
    const Builder spelled = graph(false);
    const auto model = spelled.load();
    CHECK(steps_of(*model).back() == ":attention");
    Tensors given = inputs(loudness);
    const double tolerance = type == Element::f32 ? 1e-4 : 1e-2;
    const Tensor expected = outputs_of(graph(true), given)[0], result = outputs_of(spelled, given)[0];
    CHECK(result.dtype() == expected.dtype());
    check_close(result, expected, tolerance);

    for (Tensor& input : given) input = placed(input);
    CHECK(attention_names(*model, given) == Names{"attention:scores", "attention:values"});
    const testing::TemporaryFolder folder;
    save_onnx(folder / "again.onnx", *model, given);
    const auto again = load_onnx(folder / "again.onnx");
    again->to(testing::test_device());
    check_close(again->call(given)[0], expected, tolerance);
  }
  void check_left_alone() const { CHECK(steps_of(*graph(false).load()).back() != ":attention"); }
};

std::string cast_to(Builder& g, const std::string& x, Element type) {
  return g.op("Cast", {x}, {whole("to", static_cast<std::int64_t>(type))});
}

TEST_CASE("attention is recognised through casts") {
  Spelling spelling;
  spelling.masked = [](Builder& g, const std::string& x) { return g.op("Add", {cast_to(g, x, Element::f32), "bias"}); };
  spelling.weighed = [&](Builder& g, const std::string& x) {
    return cast_to(g, cast_to(g, x, Element::f32), spelling.type);
  };
  spelling.check_recognised();
  spelling.type = Element::f16;
  spelling.check_recognised();
  spelling.type = Element::f32;
  spelling.weighed = [](Builder& g, const std::string& x) {
    return cast_to(g, cast_to(g, x, Element::i32), Element::f32);
  };
  spelling.check_left_alone();
}

TEST_CASE("attention is recognised with masked_fill, and a row that is filled whole ignores its scores") {
  Spelling spelling;
  for (const double fill : {-1e4, -1e9, -HUGE_VAL}) {
    CAPTURE(fill);
    spelling.masked = [&](Builder& g, const std::string& x) { return g.op("Where", {"hidden", g.number(fill), x}); };
    spelling.check_recognised(50);
    spelling.masked = [&](Builder& g, const std::string& x) {
      return g.op("Where", {g.op("Not", {"hidden"}), x, g.number(fill)});
    };
    spelling.check_recognised(50);
    spelling.masked = [&](Builder& g, const std::string& x) {
      return g.op("Where", {"hidden", g.number(fill), g.op("Add", {x, "bias"})});
    };
    fill <= -1e9 ? spelling.check_recognised(50) : spelling.check_left_alone();
  }
  spelling.masked = [](Builder& g, const std::string& x) { return g.op("Where", {"hidden", g.number(-3), x}); };
  spelling.check_left_alone();
}

TEST_CASE("attention is recognised as einsum") {
  Spelling spelling;
  for (const Names& equations :
       {Names{"bhid,bhjd->bhij", "bhij,bhjd->bhid"}, Names{"bqhd, bkhd -> bhqk", "bhqk,bkhd->bqhd"},
        Names{"", "bhqk,dbkh->qdbh"}, Names{"...qhd,...khd->...hqk", ""}}) {
    spelling.scores_equation = equations[0];
    spelling.values_equation = equations[1];
    spelling.check_recognised();
  }
  for (const char* equation : {"bhid,bhje->bhij", "bhij,bhij->bhij", "bhii,bhji->bhij", "bhid,bgjd->bhij"}) {
    spelling.scores_equation = equation;
    spelling.check_left_alone();
  }
}

TEST_CASE("attention is recognised with two biases") {
  Spelling spelling;
  spelling.masked = [](Builder& g, const std::string& x) {
    return g.op("Add", {g.stored("slopes", arange(4).to(DType::f32)), g.op("Add", {x, "bias"})});
  };
  spelling.check_recognised();
}

std::string reshaped_to(Builder& g, const std::string& x, const Integers& shape, std::int64_t allows_zero = 0) {
  return g.op("Reshape", {x, g.list(shape)}, {whole("allowzero", allows_zero)});
}

// Whether the ops that it issues hold a softmax of their own.
bool forms_weights(const Spelling& spelling) {
  const Profiler profiler;
  outputs_of(spelling.graph(false), spelling.inputs(1));
  const std::vector<Profiler::Row> rows = profiler.rows();
  return std::any_of(rows.begin(), rows.end(), [](const auto& row) { return row.kernel.rfind("softmax", 0) == 0; });
}

TEST_CASE("attention is recognised with the reshapes around the masks of shifted windows") {
  manual_seed(1);
  Spelling spelling;
  const Tensor windows = randn({2, 1, 4, 4}) * 3;
  for (const std::int64_t allows_zero : {0, 1}) {
    spelling.masked = [&](Builder& g, const std::string& x) {
      const std::string split = reshaped_to(g, g.op("Add", {x, "bias"}), {-1, 2, 4, 4, 4}, allows_zero);
      return reshaped_to(g, g.op("Add", {split, g.stored("windows", windows)}), {-1, 4, 4, 4}, allows_zero);
    };
    spelling.check_recognised();
    if (testing::test_device().is_cpu()) CHECK(!forms_weights(spelling));
  }
  spelling.masked = [](Builder& g, const std::string& x) {
    return reshaped_to(g, g.op("Where", {"hidden", g.number(-1e9), reshaped_to(g, x, {-1, 0, 4})}), {4, 4, 4, 4});
  };
  spelling.check_recognised(50);
  if (testing::test_device().is_cpu()) CHECK(!forms_weights(spelling));
}

TEST_CASE("a reshape that does more than split or join the batch keeps its meaning") {
  manual_seed(1);
  Spelling spelling;
  for (const Integers& shape : {Integers{4, 4, 2, 8}, {2, 8, 4, 4}, {256}}) {
    const Tensor bias = randn(Shape(shape));
    spelling.masked = [&](Builder& g, const std::string& x) {
      return reshaped_to(g, g.op("Add", {reshaped_to(g, x, shape), g.stored("other", bias)}), {4, 4, 4, 4});
    };
    spelling.check_recognised();
  }

  spelling.masked = [](Builder& g, const std::string& x) { return reshaped_to(g, x, {4, 1, 16, 4}); };
  Tensors given = spelling.inputs(1);
  check_close(outputs_of(spelling.graph(false), given)[0], outputs_of(spelling.graph(true), given)[0], 1e-4);
  CHECK(forms_weights(spelling));
  for (Tensor& input : given) input = placed(input);
  CHECK(attention_names(*spelling.graph(false).load(), given).empty());
}

TEST_CASE("a recipe's mistakes about attention are named") {
  Spelling spelling;
  spelling.masked = [](Builder& g, const std::string& x) { return g.op("Tanh", {x}); };
  const auto model = spelling.graph(false).load();
  Tensors given = spelling.inputs(1);
  for (Tensor& input : given) input = placed(input);
  const auto refused = [&](const char* recipe, const Names& parts) {
    check_refused(
        [&] {
          QuantizedModel(model, Recipe::from_json(recipe)).calibrate(std::vector<Batch>{{given, {}}});
        },
        parts);
  };
  refused(R"({"attention": {"*": {}}})", {"no float attention was recognised", "Einsum"});
  refused(R"({"layers": {"*:scores": {}}})", {"under 'attention'"});
  refused(R"({"attention": {"*": "int8"}})", {"attention '*'"});
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
