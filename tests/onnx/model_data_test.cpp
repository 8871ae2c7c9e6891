#include "train/model_data.hpp"

#include "base/host.hpp"
#include "onnx/builder.hpp"
#include "runtime/runner.hpp"

namespace torshq::detail::onnx::importing {
namespace {

// Running sums along the first axis of [time, batch].
std::shared_ptr<OnnxModel> running_sums(const char* first_axis, const char* second_axis) {
  Builder graph;
  graph.output(graph.op("CumSum", {graph.input("x", {-1, -1}), graph.number(0, DType::i64)}));
  graph.model.graph.inputs[0].shape = {{-1, first_axis}, {-1, second_axis}};
  return graph.load();
}

TEST_CASE("dataset_for cuts samples and never time, and a plain dataset that cuts time warns") {
  const Tensor x = ones({3, 5});
  DataOptions options;
  options.batch_size = 2;
  for (const auto& model : {running_sums("time", "batch"), running_sums("", "")}) {
    const Dataset data = dataset_for(*model, {{"ones", {{"x", x}}}}, options);
    CHECK(data.size() == 3);
    CHECK(count_samples(*model, data) == 5);
    check_close(predict(*model, data)[0], x * tensor({1, 2, 3}, {3, 1}));
  }
  Names warnings;
  set_log_sink([&](const std::string& warning) { warnings.push_back(warning); });
  const AtExit silence([] { set_log_sink({}); });
  count_samples(*running_sums("time", "batch"), Dataset(x, {}, 2));
  REQUIRE(warnings.size() == 1);
  CHECK(warnings[0].find("\"x\" has its batch along axis 1") != std::string::npos);
}

TEST_CASE("a loaded model's state starts as zeros") {
  Builder graph;
  const std::string total = graph.op("Add", {graph.input("x", {-1, 2}), graph.input("state", {-1, 2})});
  const auto model = graph.output(graph.op("Neg", {total})).output(total).load();
  const Dataset calls(3, [](std::size_t) { return Batch{{ones({4, 2})}, {}}; });
  const Tensors outputs = predict(*model, calls.with_state(total, "state"));
  check_close(outputs[0], ones({3, 4, 2}) * tensor({-1, -2, -3}, {3, 1, 1}));
  check_close(outputs[1], full({4, 2}, 3));
}

TEST_CASE("a Runner names the node that it cannot freeze") {
  Builder graph;
  const std::string x = graph.input("x", {});
  const auto branch = [&](const char* name) {
    return graph.body(name, {}, [&] { return Names{graph.op("Neg", {x})}; });
  };
  const std::string is_high = graph.op("Greater", {x, graph.number(0)});
  const auto model =
      graph.output(graph.op("If", {is_high}, {branch("then_branch"), branch("else_branch")}, "choice")).load();
  model->to(Device::cpu());
  check_refused([&] { const Runner runner(*model, {ones({})}); }, {"If node 'choice'", "values of the model's inputs"});
}

TEST_CASE("a Runner refuses a random node by its name") {
  Builder graph;
  const std::string x = graph.input("x", {4});
  const auto model = graph.output(graph.op("Add", {x, graph.op("RandomNormalLike", {x}, {}, "hiss")})).load();
  model->to(Device::cpu());
  check_refused([&] { const Runner runner(*model, {ones({4})}); }, {"random numbers", "RandomNormalLike node 'hiss'"});
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
