// What changes when a model is frozen: noise, inputs that are compiled in, and ops that read their inputs.
#include "codegen/compiled.hpp"
#include "onnx/builder.hpp"

namespace torshq::testing {
namespace {

Function of_one_input(const std::function<Tensor(const Tensor&)>& body) {
  return Function([body](const Tensors& in, const Tensors&) { return Tensors{body(in[0])}; });
}

TEST_CASE("noise that reaches an output is refused by name") {
  manual_seed(1);
  const TemporaryFolder folder;
  const Tensors x = {zeros({4})};
  const std::pair<const char*, Tensor (*)(const Tensor&)> cases[] = {
      {"randn", [](const Tensor& in) { return in + randn({4}) * 0.1F; }},
      {"rand", [](const Tensor&) { return narrow(rand({4}), 0, 1, 2); }},
      {"rand", [](const Tensor& in) { return in * (rand({4}) < 1e-6F) * ones({4}); }},
      {"dropout", [](const Tensor& in) { return dropout(in, 0.5F, true); }}};
  for (const auto& item : cases) {
    Function model = of_one_input(item.second);
    const std::string words = detail::text("random numbers (", item.first, ')');
    CHECK_ERROR_SAYS(Runner(model, x), words.c_str());
    CHECK_ERROR_SAYS(save_c(folder / "net.c", model, x), words.c_str());
  }
  CHECK(folder.file_count() == 0);
}

TEST_CASE("random numbers that are the same in every call, or count for nothing, are frozen") {
  manual_seed(2);
  Tensor late;
  const std::function<Tensor(const Tensor&)> bodies[] = {
      [](const Tensor& in) { return manual_seed(3), in + randn({4}); },
      [&](const Tensor& in) { return in * (late.defined() ? late : late = randn({4})); },
      [](const Tensor& in) {
        return Tensors{in + randn({4}), -in}[1];
      },
      [](const Tensor& in) { return in + randn({4}) * 0.0F; },
      [](const Tensor& in) { return in + zeros({1}) * randn({4}); }};
  const std::vector<float> x = {1, 2, 3, 4};
  for (const auto& body : bodies) {
    Function model = of_one_input(body);
    std::vector<float> y(4);
    const void* const from = x.data();
    void* const to = y.data();
    REQUIRE(Runner(model, {zeros({4})}).run(&from, &to));
    CHECK(y == body(tensor(x, {4})).to_vector());
  }
}

TEST_CASE("a fixed input is compiled in, and may be branched on") {
  Function model([](const Tensors& in, const Tensors&) {
    const Tensor next = in[0].item<std::int64_t>() == 8 ? in[2] + in[1] : in[2] - in[1];
    return Tensors{next * 2, next};
  });
  const Tensors examples = {index_tensor({8}, {}), zeros({2}), ones({2})};
  const std::vector<StateLink> state = {{1, 2}};
  Compiled compiled;
  compiled.add("net", model, examples, {state, {0}});
  compiled.build(c_compilers().back());
  CHECK(compiled.run("net", {tensor({1, 2}, {2})}, {zeros({2})}).at(0).to_vector() == std::vector<float>{4, 6});
  CHECK_ERROR_SAYS(save_c(compiled.folder / "no.c", model, examples, {state, {3}}), "has 3 inputs");
  CHECK_ERROR_SAYS(save_c(compiled.folder / "no.c", model, examples, {state, {0, 2}}), "both fixed and state");
}

TEST_CASE("TopK keeps its order as C, with ties, infinities and NaN") {
  using namespace detail::onnx::importing;
  const auto top = [](std::int64_t count, std::int64_t width) {
    Builder graph;
    const std::string x = graph.input("x", {width, -1});
    for (const std::string& values :
         {x, graph.op("Cast", {graph.op("Floor", {graph.input("n", {width, -1})})}, {whole("to", 7)})}) {
      for (const int largest : {0, 1}) {
        const auto results =
            graph.ops("TopK", {values, graph.list({count})}, 2, {whole("axis", 0), whole("largest", largest)});
        graph.output(results[1], detail::Element::i64);
      }
    }
    auto model = graph.load();
    model->to(Device::cpu());
    return model;
  };
  const Tensor x =
      transpose(tensor({2, NAN, -INFINITY, 2, INFINITY, NAN, -3, -1, -3, NAN, -INFINITY, -INFINITY}, {2, 6}), 0, 1);
  const Tensors inputs = {x, tensor({3, -1, 3, -1, 0, -5, 7, -5, 7, -2, -9, -1}, {6, 2})};
  const auto model = top(6, 6);
  Compiled compiled;
  compiled.add("net", *model, inputs);
  compiled.build(c_compilers().back());
  CHECK(compiled.first_difference("net", *model, inputs) == -1);
  CHECK_ERROR_SAYS(Runner(*top(65, 70), {zeros({70, 1}), zeros({70, 1})}), "at most 64");
}

}  // namespace
}  // namespace torshq::testing
