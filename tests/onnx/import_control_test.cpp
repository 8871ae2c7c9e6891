#include "onnx/builder.hpp"
#include "ops/layers/products.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail::onnx::importing {
namespace {

using Reals = std::vector<float>;

TEST_CASE("a Loop carries and gathers values, reads those around it, and has the weights in its body") {
  Builder g;
  const Tensor weight = randn({3, 3}), x = randn({2, 3});
  const std::string turns = g.input("turns", {}, Element::i64), shift = g.op("Neg", {g.input("x", {2, 3})});
  const AttributeProto body = g.body("body", {"turn", "going", "state"}, [&] {
    const std::string product = g.op("MatMul", {"state", g.op("Transpose", {g.stored("cell.weight", weight)})});
    return Names{"going", g.op("Add", {product, shift}), g.op("Cast", {"turn"}, {whole("to", 1)})};
  });
  for (const std::string& name : g.ops("Loop", {turns, "", "x"}, 2, {body})) g.output(name);
  const Tensors outputs = outputs_of(g, {full({}, 3, DType::i64), x});
  check_close(outputs[0], linear(linear(linear(x, weight) - x, weight) - x, weight) - x);
  CHECK(outputs[1].to_vector() == Reals{0, 1, 2});
  const Tensors none = outputs_of(g, {full({}, 0, DType::i64), x});
  check_close(none[0], x, 0);
  CHECK(none[1].shape() == Shape{0});

  const auto model = g.load();
  check_close(model->get_parameter("cell.weight"), weight, 0);
  const testing::TemporaryFolder folder;
  save_onnx(folder / "again.onnx", *model, {});
  check_close(load_onnx(folder / "again.onnx")->call({full({}, 3, DType::i64), x})[0], outputs[0]);
}

TEST_CASE("a Loop ends on its condition, inside another, and fills a sequence") {
  Builder g;
  const std::string limit = g.input("limit", {}), yes = g.number(1, DType::boolean);
  const AttributeProto outer = g.body("body", {"turn", "going", "found", "start"}, [&] {
    const AttributeProto inner = g.body("body", {"step", "still", "value"}, [&] {
      const std::string twice = g.op("Add", {"value", "value"});
      return Names{g.op("Less", {twice, limit}), twice};
    });
    return Names{"going", g.op("SequenceInsert", {"found", g.op("Loop", {"", yes, "start"}, {inner})}),
                 g.op("Add", {"start", g.number(2)})};
  });
  const std::string found =
      g.ops("Loop", {g.number(3, DType::i64), yes, g.op("SequenceEmpty", {}), g.number(1)}, 2, {outer})[0];
  g.output(g.op("ConcatFromSequence", {found}, {whole("axis", 0), whole("new_axis", 1)}));
  g.output(g.op("SequenceAt", {g.op("SequenceErase", {found}), g.number(-1, DType::i64)}));
  const Tensors outputs = outputs_of(g, {full({}, 11)});
  CHECK(outputs[0].to_vector() == Reals{16, 12, 20});
  CHECK(outputs[1].item() == 12);

  g.output(g.op("Relu", {found}));
  check_refused([&] { outputs_of(g, {full({}, 11)}); }, {"Relu node", "is a sequence"});
  g.model.graph.nodes.back() = {"SequenceAt", {found, g.number(3, DType::i64)}, g.model.graph.nodes.back().outputs};
  check_refused([&] { outputs_of(g, {full({}, 11)}); }, {"a sequence of 3 has no position 3"});
}

TEST_CASE("a Scan follows its axes and directions, and a body that does not fit is refused") {
  Builder g;
  const AttributeProto body = g.body("body", {"total", "column"}, [&] {
    const std::string next = g.op("Add", {"total", "column"});
    return Names{next, next};
  });
  const Names given = g.ops("Scan", {g.stored("start", zeros({2})), g.input("x", {2, -1})}, 2,
                            {whole("num_scan_inputs", 1), body, wholes("scan_input_axes", {-1}),
                             wholes("scan_input_directions", {1}), wholes("scan_output_axes", {1})});
  const Tensor x = randn({2, 5});
  const Tensors outputs = outputs_of(g.output(given[0]).output(given[1]), {x});
  check_close(outputs[0], sum(x, 1));
  check_close(outputs[1], cumsum(flip(x, 1), 1));
  for (const std::int64_t count : {-1, 3}) {
    g.model.graph.nodes.back().attributes[0] = whole("num_scan_inputs", count);
    check_refused([&] { g.load(); }, {"Scan node", "its body does not fit"});
  }
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
