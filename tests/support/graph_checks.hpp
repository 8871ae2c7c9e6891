// What the tests of the graph and the tape share.
#pragma once
#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "ops/layers/products.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/inspect.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "support/devices.hpp"

namespace torshq::testing {

using Floats = std::vector<float>;

// first, first + 1, ... times `factor`.
inline Floats counting(std::int64_t count, float factor = 1, float first = 1) {
  Floats values;
  for (std::int64_t index = 0; index < count; ++index) values.push_back((first + static_cast<float>(index)) * factor);
  return values;
}

// Computed in every mode.
inline Tensor counting_tensor(const Shape& shape, float factor = 1, Device device = test_device()) {
  return tensor(counting(shape.numel(), factor), shape, device);
}

inline Tensor computed_randn(const Shape& shape, Device device = test_device()) {
  const ModeScope eager(Mode::eager);
  return randn(shape, device);
}

inline std::int64_t launches_at(const char* site) { return launch_stats().by_site[site]; }

// The message of the Error that `action` throws.
template <class Action>
std::string message_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace torshq::testing

#define CHECK_ERROR_SAYS(expression, words)                                                             \
  CHECK(doctest::String(torshq::testing::message_of([&] { static_cast<void>(expression); }).c_str()) == \
        doctest::Contains(words))
