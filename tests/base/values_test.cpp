#include <doctest/doctest.h>

#include <cmath>
#include <memory>

#include "base/error.hpp"
#include "base/half.hpp"
#include "base/random.hpp"
#include "base/shape.hpp"
#include "base/small_vector.hpp"

namespace torshq::detail {
namespace {

TEST_CASE("half: every pattern survives widening, and ties round to even") {
  int wrong = 0;
  for (unsigned pattern = 0; pattern < 0x10000; ++pattern) {
    const auto bits = static_cast<std::uint16_t>(pattern);
    if (!std::isnan(f16_to_float(bits)) && float_to_f16(f16_to_float(bits)) != bits) ++wrong;
    if (!std::isnan(bf16_to_float(bits)) && float_to_bf16(bf16_to_float(bits)) != bits) ++wrong;
    if (bits >= 0x7BFF) continue;
    const float tie = (f16_to_float(bits) + f16_to_float(static_cast<std::uint16_t>(bits + 1))) / 2;
    if (float_to_f16(tie) != bits + bits % 2) ++wrong;
  }
  CHECK(wrong == 0);
  CHECK(float_to_bf16(1.01171875F) == 0x3F82);
  CHECK(float_to_f16(65520) == 0x7C00);
  CHECK(std::isnan(bf16_to_float(float_to_bf16(bit_cast<float>(0x7F800001U)))));
}

TEST_CASE("random: a seed fixes the keys, and uniform values fill the unit interval evenly") {
  manual_seed(7);
  const std::uint64_t key = next_random_key();
  CHECK(next_random_key() != key);
  manual_seed(7);
  CHECK(next_random_key() == key);
  int tenths[10] = {};
  for (std::uint64_t index = 0; index < 50000; ++index) ++tenths[static_cast<int>(random_uniform(key, index) * 10)];
  for (const int count : tenths) CHECK(std::abs(count - 5000) < 300);
}

TEST_CASE("shape: broadcasting aligns the last axes, and mismatches are refused") {
  CHECK(broadcast_shapes("add", {2, 1, 5}, {3, 1}) == Shape{2, 3, 5});
  CHECK(broadcast_shapes("add", {0, 3}, {1}) == Shape{0, 3});
  CHECK_THROWS_AS(broadcast_shapes("add", {2, 3}, {4}), Error);
  CHECK(checked_axis("sum", -1, {2, 3}) == 1);
  CHECK_THROWS_AS(checked_axis("sum", 2, {2, 3}), Error);
  CHECK_THROWS_AS(check_extents("zeros", {1LL << 40, 1LL << 40}), Error);
}

TEST_CASE("text: numbers, shapes and sizes") {
  CHECK(text("x ", 1200, ' ', 0.5, ' ', Shape{2, 3}) == "x 1200 0.5 [2, 3]");
  CHECK(byte_count(812) == "812 B");
  CHECK(byte_count(999990) == "1.0 MB");
}

TEST_CASE("small vector: elements survive growing, copying and moving, and are destroyed") {
  const auto element = std::make_shared<int>(1);
  for (const long count : {1L, 9L}) {
    SmallVector<std::shared_ptr<int>, 2> original;
    for (long at = 0; at < count; ++at) original.push_back(element);
    auto copy = original;
    const auto moved = std::move(copy);
    CHECK((moved.back() == element));
    CHECK(element.use_count() == 1 + 2 * count);
    copy = moved;
    CHECK(element.use_count() == 1 + 3 * count);
    original = std::move(copy);
    CHECK(element.use_count() == 1 + 2 * count);
  }
  CHECK(element.use_count() == 1);
}

TEST_CASE("small vector: its owner's copy assignment may throw, and its move assignment may not") {
  struct Owner {
    SmallVector<int, 2> numbers;
  };
  CHECK_FALSE(std::is_nothrow_copy_assignable_v<Owner>);
  CHECK(std::is_nothrow_move_assignable_v<Owner>);
}

}  // namespace
}  // namespace torshq::detail
