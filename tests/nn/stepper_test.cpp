#include "runtime/stepper.hpp"

#include <doctest/doctest.h>

#include "base/random.hpp"
#include "nn/key_value_cache.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "tensor/lowering.hpp"

namespace torshq::testing {
namespace {

class Stepped : public Module {
 public:
  explicit Stepped(std::function<Tensors(const Tensors&)> function) : function_(std::move(function)) { eval(); }

 protected:
  Tensors forward_many(const Tensors& inputs) override { return function_(inputs); }

 private:
  std::function<Tensors(const Tensors&)> function_;
};

const void* address_of(const Tensor& tensor) { return detail::value_of(tensor).buffer->data; }

TEST_CASE("a stepper gives the model's bits, and writes its cache in place unless somebody holds it") {
  manual_seed(1);
  Stepped model([](const Tensors& given) {
    KeyValueCache cache(Tensors(given.begin() + 2, given.end()));
    Tensors outputs = {cache.attend(0, given[0], sin(given[0]), given[0] * 2, given[1])};
    outputs.insert(outputs.end(), cache.tensors().begin(), cache.tensors().end());
    return outputs;
  });
  for (const DType dtype : {DType::f32, DType::f16, DType::i8}) {
    KeyValueCache empty(1, {1, 2, 8}, dtype);
    empty.reserve(6);
    Tensors state = empty.tensors();
    Stepper stepper(model, {zeros({1, 2, 1, 8}), index_tensor({0}, {1})}, state);
    for (std::int64_t time = 0; time < 6; ++time) {
      Tensors inputs = {randn({1, 2, 1, 8}), index_tensor({time}, {1})};
      const Tensors held = time == 3 ? stepper.state() : Tensors();
      const void* const before = address_of(stepper.state()[0]);
      const Tensor output = stepper.step(inputs).at(0);
      CHECK((address_of(stepper.state()[0]) == before) == (time != 0 && time != 3));
      for (std::size_t part = 0; part < held.size(); ++part) CHECK(equal(held[part], state[part]));

      inputs.insert(inputs.end(), state.begin(), state.end());
      const Tensors expected = model.call(inputs);
      state.assign(expected.begin() + 1, expected.end());
      CHECK(equal(output, expected[0]));
      for (std::size_t part = 0; part < state.size(); ++part) CHECK(equal(stepper.state()[part], state[part]));
    }
    CHECK(amax(abs(empty.tensors()[0].to(DType::f32))).item() == 0);
  }
}

TEST_CASE("a stepper's state may be an output too, be read late, or change places") {
  Stepped model([](const Tensors& given) -> Tensors {
    const Tensor next = given[1] + given[0];
    return {given[1], next, sum(given[2] * next), next, given[3] + 1, given[2] * 2};
  });
  Tensors state = {arange(4).to(DType::f32), ones({4}), zeros({4})};
  Stepper stepper(model, {ones({4})}, state);
  std::vector<std::pair<Tensor, Tensor>> kept;
  for (int time = 0; time < 4; ++time) {
    const Tensors outputs = stepper.step({ones({4})}), expected = model.call({ones({4}), state[0], state[1], state[2]});
    state.assign(expected.begin() + 3, expected.end());
    for (std::size_t output = 0; output < 3; ++output) kept.emplace_back(outputs.at(output), expected[output]);
  }
  for (const auto& [output, expected] : kept) CHECK(equal(output, expected));
}

TEST_CASE("a stepper refuses what it could not repeat") {
  const Tensor x = ones({2});
  const auto step = [&](std::function<Tensors(const Tensors&)> function, const Tensor& input) {
    Stepped model(std::move(function));
    Stepper(model, {x}, {x}).step({input});
  };
  const auto draws = [](const Tensors& given) { return Tensors{given[1] + rand({2})}; };
  const auto shrinks = [](const Tensors& given) { return Tensors{sum(given[1])}; };
  const auto reads = [](const Tensors& given) { return Tensors{given[1] * sum(given[0]).item()}; };
  CHECK_THROWS_WITH(step(draws, x), doctest::Contains("random numbers"));
  CHECK_THROWS_WITH(step(shrinks, x), doctest::Contains("comes out as f32 []"));
  CHECK_THROWS_WITH(step(reads, x), doctest::Contains("cannot read"));
  CHECK_THROWS_WITH(step([](const Tensors& given) { return given; }, ones({3})),
                    doctest::Contains("its example was f32 [2]"));
}

}  // namespace
}  // namespace torshq::testing
