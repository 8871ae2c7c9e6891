// A dynamic axis is carried, or checked at every size that the file takes. It is never guessed.
#include "graph/saved.hpp"

namespace torshq::testing {
namespace {

template <class Body>
std::unique_ptr<Function> function_of(Body body) {
  return std::make_unique<Function>([=](const Tensors& x, const Tensors&) { return Tensors{body(x[0])}; });
}

Tensor run_on_ones(Module& model, const Shape& shape) { return model(ones(shape, test_device())); }

TEST_CASE("a forward that changes its ways at a large size gives the right value or refuses that size") {
  const auto capped =
      function_of([](const Tensor& x) { return sum(narrow(x, 1, 0, std::min<std::int64_t>(x.size(1), 64))); });
  Warnings warnings;
  const auto loaded = reloaded(*capped, {ones({1, 5})}, with_axes({{1, "n"}}));
  CHECK(warnings.text.find("from 1 to 64") != std::string::npos);
  CHECK(run_on_ones(*loaded, {1, 1}).item() == 1);
  CHECK(run_on_ones(*loaded, {1, 64}).item() == 64);
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {1, 65}), "the axis \"n\"");
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {1, 100}), "the axis \"n\"");
  CHECK_ERROR_SAYS(reloaded(*capped, {ones({1, 5})}, with_axes({{1, "n"}}, 100)), "at 65");

  const TemporaryFolder folder;
  save_onnx(folder / "capped.onnx", *capped, {ones({1, 5}, test_device())}, with_axes({{1, "n"}}));
  const auto exported = load_onnx(folder / "capped.onnx");
  CHECK((*exported)(ones({1, 64})).item() == 64);
  CHECK_THROWS_AS((*exported)(ones({1, 100})).item(), Error);
}

TEST_CASE("a single size that is treated apart is found") {
  const auto odd = function_of([](const Tensor& x) { return x.size(0) == 37 ? x * 2 : x * 3; });
  Warnings warnings;
  const auto loaded = reloaded(*odd, {ones({4})});
  CHECK(sum(run_on_ones(*loaded, {36})).item() == 108);
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {37}), "the axis \"batch\"");
}

TEST_CASE("arithmetic on extents is followed within the range that was asked for") {
  const auto scaled = function_of([](const Tensor& x) {
    return reshape(x, {x.size(0) * x.size(1), 2}) / static_cast<double>(x.size(1)) + arange(2, x.device());
  });
  const auto loaded = reloaded(*scaled, {randn({2, 3, 2})}, with_axes({{0, "batch"}, {1, "time"}}, 12));
  CHECK(same_outputs(*scaled, *loaded, {randn({12, 7, 2})}));
  CHECK(same_outputs(*scaled, *loaded, {randn({1, 1, 2})}));
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {13, 1, 2}), "the axis \"batch\"");
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {2, 3, 4}), "must be f32 [batch, time, 2]");
}

TEST_CASE("an axis that nothing reads has no limit, and one that is read but not dynamic is held to its size") {
  const auto pooled = function_of([](const Tensor& x) { return sum(x, {1}) / static_cast<double>(x.size(1)); });
  Warnings warnings;
  const auto loaded = reloaded(*pooled, {ones({2, 4})});
  CHECK(warnings.text.find("takes only [batch, 4]") != std::string::npos);
  CHECK(loaded->inputs()[0].shape == std::vector<std::int64_t>{-1, 4});
  CHECK(loaded->outputs()[0].axis_names == std::vector<std::string>{"batch"});
  CHECK(sum(run_on_ones(*loaded, {100'000, 4})).item() == 100'000);
  CHECK_THROWS_AS(run_on_ones(*loaded, {2, 5}), Error);
}

TEST_CASE("a number of pieces holds the axis to sizes that give it, even if no piece is used") {
  const auto counted = function_of([](const Tensor& x) { return x * static_cast<double>(split(x, 100, 1).size()); });
  const auto loaded = reloaded(*counted, {ones({2, 6})});
  CHECK(sum(run_on_ones(*loaded, {1, 100})).item() == 100);
  CHECK_ERROR_SAYS(run_on_ones(*loaded, {1, 300}), "this size gives 3");
  const TemporaryFolder folder;
  CHECK_ERROR_SAYS(save_onnx(folder / "x.onnx", *counted, {ones({2, 6})}, with_axes({{1, "n"}})), "counts its pieces");
  CHECK_NOTHROW(save_onnx(folder / "x.onnx", *counted, {ones({2, 6})}, with_axes({{0, "batch"}})));
}

TEST_CASE("a table that the first call makes costs no axis, and no warning") {
  Tensor table;
  const auto lazy =
      function_of([&](const Tensor& x) { return x + (table.defined() ? table : table = ones({4}, x.device()) * 2); });
  Warnings warnings;
  CHECK(sum(run_on_ones(*reloaded(*lazy, {ones({2, 4})}), {5, 4})).item() == 60);
  CHECK(warnings.text == "");
}

TEST_CASE("what cannot be a graph is refused by its cause") {
  const auto looping = function_of([](const Tensor& x) {
    Tensor total = select(x, 0, 0);
    for (int row = 1; row < x.size(0); ++row) total = total + select(x, 0, row);
    return total;
  });
  CHECK_ERROR_SAYS(saved_bytes(*looping, {ones({3, 2})}, with_axes({{0, "rows"}})), "as a loop over the axis does");
  Warnings warnings;
  const auto fixed = reloaded(*looping, {ones({3, 2})});
  CHECK(warnings.text.find("the example's batch size alone") != std::string::npos);
  CHECK(run_on_ones(*fixed, {3, 2}).to_vector() == Floats{3, 3});
  CHECK_THROWS_AS(run_on_ones(*fixed, {4, 2}), Error);

  const auto branching = function_of([](const Tensor& x) { return sum(x).item() > 0 ? x : -x; });
  CHECK_ERROR_SAYS(saved_bytes(*branching, {ones({3})}), "depends on");
  CHECK_ERROR_SAYS(saved_bytes(*branching, {}), "needs example inputs");
  const auto noisy = function_of([](const Tensor& x) { return x + randn({3}); });
  CHECK_ERROR_SAYS(saved_bytes(*noisy, {ones({3})}), "random");
}

}  // namespace
}  // namespace torshq::testing
