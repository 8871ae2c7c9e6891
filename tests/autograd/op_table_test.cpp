// Runs the table of op cases in every mode, layout and dtype, on every instruction set and device.
#include <doctest/doctest.h>

#include <algorithm>
#include <limits>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "cpu/cpu_isa.hpp"
#include "op_cases.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "support/devices.hpp"

namespace torshq::op_cases {
namespace {

using testing::mock_device;
using testing::test_device;

const std::vector<Case>& all_cases() {
  static const Table table = [] {
    Table filled;
    add_pointwise_cases(filled);
    add_arrangement_cases(filled);
    add_layer_cases(filled);
    return filled;
  }();
  return table.cases;
}

enum class Arrangement { dense, strided, reversed, channels_last };

struct Setting {
  Device device = test_device();
  Mode mode = Mode::eager;
  BackwardPath path = BackwardPath::graph;
  Arrangement arrangement = Arrangement::dense;
  DType floats = DType::f32;
  std::int64_t batch = 3;
  int only_input = -1;  // the one input that is asked for its gradient; -1: all
};

Array random_array(const Shape& shape, double lo, double hi, DType dtype, std::uint64_t seed) {
  std::uint64_t count = 0;
  Array array = generate(shape, [&](const Index&) {
    const double uniform = detail::random_uniform(seed, count++);
    return is_floating(dtype) ? lo + uniform * (hi - lo) : lo + std::floor(uniform * (hi - lo + 1));
  });
  array.values = tensor({array.values.begin(), array.values.end()}, shape).to(dtype).to_vector<double>();
  return array;
}

DType dtype_in(const Setting& setting, const Input& input) {
  return is_floating(input.dtype) ? setting.floats : input.dtype;
}

Arrays draw_inputs(const Case& item, const Setting& setting) {
  Arrays arrays;
  for (const Input& input : item.inputs) {
    Shape shape;
    for (const std::int64_t extent : input.shape) shape.push_back(extent == kBatch ? setting.batch : extent);
    arrays.push_back(random_array(shape, input.lo, input.hi, dtype_in(setting, input), 100 + arrays.size()));
  }
  return arrays;
}

Tensor uploaded(const Array& array, DType dtype, Device device) {
  const Tensor cast = tensor({array.values.begin(), array.values.end()}, array.shape).to(dtype);
  std::vector<std::int64_t> memory(array.values.size() + 1);
  cast.copy_to(memory.data());
  return from_memory(memory.data(), array.shape, dtype, device);
}

// A view with these elements. The gaps of a strided float hold NaN, so that reading one shows.
Tensor arranged(const Array& array, DType dtype, const Setting& setting) {
  const int rank = array.shape.rank();
  if (setting.arrangement == Arrangement::dense || rank == 0) return uploaded(array, dtype, setting.device);
  if (setting.arrangement == Arrangement::strided) {
    const Array spaced = generate(with(array.shape, -1, 2 * array.shape[-1] + 1), [&](const Index& i) {
      if (i[-1] % 2 == 1) return array(with(i, -1, i[-1] / 2));
      return is_floating(dtype) ? std::numeric_limits<double>::quiet_NaN() : 0;
    });
    return slice(uploaded(spaced, dtype, setting.device), -1, 1, spaced.shape[-1], 2);
  }
  std::vector<int> places;  // of each axis, in memory
  for (int axis = 0; axis < rank; ++axis) {
    const int with_channels_last = axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1;
    places.push_back(setting.arrangement == Arrangement::reversed ? rank - 1 - axis : with_channels_last);
  }
  Shape stored = array.shape;
  for (int axis = 0; axis < rank; ++axis) stored[places[static_cast<std::size_t>(axis)]] = array.shape[axis];
  const Array memory = generate(stored, [&](const Index& i) {
    Index index;
    for (const int place : places) index.push_back(i[place]);
    return array(index);
  });
  return permute(uploaded(memory, dtype, setting.device), places);
}

// The loss is the sum of the result times these.
Array result_weights(const Shape& shape) { return random_array(shape, 0.5, 1.5, DType::bf16, 7); }

struct Outcome {
  Array result;
  DType dtype = DType::f32;
  std::vector<std::optional<Array>> gradients;
};

// Any NaN is as good as another.
bool same_bits(const Array& a, const Array& b) {
  return std::equal(a.values.begin(), a.values.end(), b.values.begin(), b.values.end(), [](double x, double y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  });
}

Array downloaded(const Tensor& value, const Setting& setting) {
  CHECK(value.device() == setting.device);
  return {value.shape(), value.to_vector<double>()};
}

bool wants_gradient(const Case& item, std::size_t input, const Setting& setting) {
  return is_floating(item.inputs[input].dtype) && item.inputs[input].differentiated &&
         (setting.only_input < 0 || static_cast<std::size_t>(setting.only_input) == input);
}

Outcome run(const Case& item, const Setting& setting) {
  const Arrays arrays = draw_inputs(item, setting);
  Tensors inputs;
  for (const Input& input : item.inputs)
    inputs.push_back(arranged(arrays[inputs.size()], dtype_in(setting, input), setting));

  const ModeScope mode(setting.mode);
  Outcome outcome;
  const Tensor unrecorded = item.call(inputs);
  outcome.result = downloaded(unrecorded, setting);
  outcome.dtype = unrecorded.dtype();
  outcome.gradients.resize(inputs.size());

  Tape tape;
  Tensors watched;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (wants_gradient(item, input, setting)) tape.watch(watched.emplace_back(inputs[input]));
  }
  if (watched.empty() || !is_floating(outcome.dtype)) return outcome;
  const Tensor result = item.call(inputs);
  const Tensor weights = arranged(result_weights(result.shape()), result.dtype(), setting);
  const Tensors gradients = tape.gradients(sum(result * weights), watched, setting.path);
  if (setting.floats == DType::f32) CHECK((tape.backward_path() == "graph") == (setting.path == BackwardPath::graph));
  auto gradient = gradients.begin();
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (!wants_gradient(item, input, setting)) continue;
    CHECK(gradient->dtype() == inputs[input].dtype());
    outcome.gradients[input] = downloaded(*gradient++, setting);
  }
  CHECK_MESSAGE(same_bits(downloaded(result, setting), outcome.result), "recording changed the result");
  return outcome;
}

double largest_magnitude(const Array& array) {
  double largest = 0;
  for (const double value : array.values) largest = std::max(largest, std::isfinite(value) ? std::fabs(value) : 0);
  return largest;
}

// Relative to each element, and to a tenth of the largest, since sums cancel.
void check_close(const Array& actual, const Array& expected, double tolerance) {
  REQUIRE(actual.shape.str() == expected.shape.str());
  const double floor = largest_magnitude(expected) / 10;
  for (std::size_t index = 0; index < actual.values.size(); ++index) {
    const double found = actual.values[index];
    const double wanted = expected.values[index];
    if (found == wanted || (std::isnan(found) && std::isnan(wanted))) continue;
    if (std::fabs(found - wanted) <= tolerance * (std::fabs(wanted) + floor)) continue;
    FAIL_CHECK("element " << index << " is " << found << ", but should be " << wanted);
    return;
  }
}

constexpr double kTolerance = 2e-5;

// The central difference of the reference's loss along a direction of one input.
double slope_along(const Case& item, const Arrays& inputs, std::size_t input, const Row& direction,
                   const Array& weights) {
  constexpr double kStep = 1e-6;
  const auto loss_at = [&](double step) {
    Arrays moved = inputs;
    for (std::size_t index = 0; index < direction.size(); ++index)
      moved[input].values[index] += step * direction[index];
    const Array result = item.reference(moved);
    return total(result.shape, [&](const Index& i) { return result(i) * weights(i); });
  };
  return (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
}

// Two directions that move every element, and the first, the middle and the last element alone.
void check_against_differences(const Case& item, const Arrays& inputs, std::size_t input, const Array& gradient,
                               const Array& weights) {
  INFO("input ", input);
  REQUIRE(gradient.shape.str() == inputs[input].shape.str());
  const std::size_t count = gradient.values.size();
  for (std::size_t probe = 0; probe < 5 && count > 0; ++probe) {
    Row direction(count);
    if (probe < 3) {
      direction[probe * (count - 1) / 2] = 1;
    } else {
      direction = random_array(gradient.shape, -1, 1, DType::f32, probe).values;
    }
    double slope = 0;
    double squares = std::pow(largest_magnitude(gradient), 2);
    for (std::size_t index = 0; index < count; ++index) {
      slope += gradient.values[index] * direction[index];
      squares += std::pow(gradient.values[index] * direction[index], 2);
    }
    const double difference = slope_along(item, inputs, input, direction, weights);
    CHECK_MESSAGE(std::fabs(slope - difference) <= kTolerance * std::sqrt(squares) + 1e-7, "probe ", probe, ": ", slope,
                  " against ", difference);
  }
}

void check_result(const Case& item, const Setting& setting, const Outcome& outcome, double tolerance) {
  CHECK(std::string(dtype_name(outcome.dtype)) == dtype_name(item.dtype.value_or(setting.floats)));
  check_close(outcome.result, item.reference(draw_inputs(item, setting)), is_floating(outcome.dtype) ? tolerance : 0);
}

void check_against_definition(const Case& item, const Setting& setting) {
  const Outcome outcome = run(item, setting);
  check_result(item, setting, outcome, kTolerance);
  const Arrays inputs = draw_inputs(item, setting);
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    const std::optional<Array>& gradient = outcome.gradients[input];
    if (gradient) check_against_differences(item, inputs, input, *gradient, result_weights(outcome.result.shape));
  }
}

// A tolerance of 0 asks for the same bits.
void check_agree(const Outcome& actual, const Outcome& expected, double tolerance) {
  const auto compare = [&](const Array& found, const Array& wanted) {
    check_close(found, wanted, tolerance);
    if (tolerance == 0) CHECK(same_bits(found, wanted));
  };
  compare(actual.result, expected.result);
  for (std::size_t input = 0; input < actual.gradients.size(); ++input) {
    INFO("the gradient of input ", input);
    const std::optional<Array>& found = actual.gradients[input];
    if (found) compare(*found, expected.gradients[input].value());
  }
}

// One case's exception does not hide the rest.
void for_each_case(void (*check)(const Case&)) {
  for (const Case& item : all_cases()) {
    INFO(item.name);
    CHECK_NOTHROW(check(item));
  }
}

TEST_CASE("every op gives its definition, and its derivative the finite differences") {
  for_each_case([](const Case& item) { check_against_definition(item, {}); });
}

TEST_CASE("every op and derivative works on tensors with no elements") {
  for_each_case([](const Case& item) {
    const auto has_batch = [](const Input& input) {
      return std::count(input.shape.begin(), input.shape.end(), kBatch) > 0;
    };
    if (std::none_of(item.inputs.begin(), item.inputs.end(), has_batch)) return;
    Setting setting;
    setting.batch = 0;
    check_against_definition(item, setting);
    const Outcome eager = run(item, setting);
    setting.mode = Mode::deferred;
    check_agree(run(item, setting), eager, 0);
  });
}

TEST_CASE("every op and derivative gives the same bits in every mode and on both backward paths") {
  for_each_case([](const Case& item) {
    const Outcome expected = run(item, {});
    for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
      for (const BackwardPath path : {BackwardPath::graph, BackwardPath::closures}) {
        INFO("mode ", static_cast<int>(mode), ", path ", static_cast<int>(path));
        check_agree(run(item, {test_device(), mode, path}), expected, 0);
      }
    }
  });
}

TEST_CASE("a gradient is the same whichever other gradients are asked for") {
  for_each_case([](const Case& item) {
    if (item.inputs.size() < 2) return;
    Setting setting;
    const Outcome expected = run(item, setting);
    for (setting.only_input = 0; setting.only_input < static_cast<int>(item.inputs.size()); ++setting.only_input) {
      check_agree(run(item, setting), expected, kTolerance);
    }
  });
}

TEST_CASE("every op and derivative takes strided, transposed and channels-last operands") {
  for_each_case([](const Case& item) {
    const Outcome expected = run(item, {});
    for (const Arrangement arrangement : {Arrangement::strided, Arrangement::reversed, Arrangement::channels_last}) {
      INFO("arrangement ", static_cast<int>(arrangement));
      const Outcome eager = run(item, {test_device(), Mode::eager, BackwardPath::closures, arrangement});
      check_agree(eager, expected, kTolerance);
      check_agree(run(item, {test_device(), Mode::deferred, BackwardPath::graph, arrangement}), eager, 0);
    }
  });
}

TEST_CASE("every op and derivative takes f16 and bf16") {
  for_each_case([](const Case& item) {
    for (const DType floats : {DType::f16, DType::bf16}) {
      INFO(std::string(dtype_name(floats)));
      Setting setting;
      setting.floats = floats;
      const Outcome outcome = run(item, setting);
      check_result(item, setting, outcome, floats == DType::f16 ? 0x1p-7 : 0x1p-4);
      for (const std::optional<Array>& gradient : outcome.gradients)
        CHECK(std::isfinite(gradient ? sum_of(gradient->values) : 0));
      setting.mode = Mode::deferred;
      check_agree(run(item, setting), outcome, 0);
    }
  });
}

TEST_CASE("every op and derivative agrees on every instruction set, and on a device with its own memory") {
  for_each_case([](const Case& item) {
    const Outcome expected = run(item, {Device::cpu()});
    check_agree(run(item, {mock_device(), Mode::eager}), expected, 0);
    check_agree(run(item, {mock_device(), Mode::deferred}), expected, 0);
    const detail::AtExit restore([best = cpu_isa()] { set_cpu_isa(best); });
    for (const std::string& isa : available_cpu_isas()) {
      INFO(isa);
      set_cpu_isa(isa);
      const Outcome eager = run(item, {Device::cpu(), Mode::eager, BackwardPath::closures});
      check_agree(eager, expected, kTolerance);
      check_agree(run(item, {Device::cpu(), Mode::deferred}), eager, 0);
    }
  });
}

TEST_CASE("every op refuses operands on different devices") {
  for_each_case([](const Case& item) {
    const Arrays arrays = draw_inputs(item, {});
    for (std::size_t stray = 0; stray < arrays.size() && arrays.size() > 1; ++stray) {
      Tensors inputs;
      for (const Input& input : item.inputs) {
        inputs.push_back(
            uploaded(arrays[inputs.size()], input.dtype, inputs.size() == stray ? Device::cpu() : mock_device()));
      }
      const ModeScope deferred(Mode::deferred);
      CHECK_THROWS_WITH_AS(item.call(inputs), doctest::Contains("different devices"), Error);
    }
  });
}

TEST_CASE("no op or derivative moves anything between the host and a device") {
  for_each_case([](const Case& item) {
    const Setting setting{mock_device()};
    const Arrays arrays = draw_inputs(item, setting);
    Tensors inputs;
    for (const Input& input : item.inputs) inputs.push_back(arranged(arrays[inputs.size()], input.dtype, setting));
    reset_launch_stats();
    Tape tape;
    Tensors watched;
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      if (wants_gradient(item, input, setting)) tape.watch(watched.emplace_back(inputs[input]));
    }
    const Tensor result = item.call(inputs);
    if (!watched.empty() && is_floating(result.dtype())) tape.gradients(sum(result), watched);
    CHECK(launch_stats().downloads == 0);
    CHECK(launch_stats().uploads == (item.name == "index_tensor" ? 1 : 0));
  });
}

}  // namespace
}  // namespace torshq::op_cases
