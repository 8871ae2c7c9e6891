#include "kernels/layout.hpp"

#include <doctest/doctest.h>

#include <set>

#include "kernels/kernel.hpp"

namespace torshq::detail {
namespace {

std::vector<std::int64_t> offsets_in_order(const Layout& layout) {
  std::vector<std::int64_t> offsets{layout.offset};
  for (int axis = 0; axis < layout.rank(); ++axis) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t start : offsets) {
      for (std::int64_t index = 0; index < layout.shape[axis]; ++index)
        longer.push_back(start + index * layout.strides[axis]);
    }
    offsets = longer;
  }
  return offsets;
}

std::vector<Layout> layouts_of_24_elements() {
  return {Layout::dense({2, 3, 4}), Layout::dense({4, 2, 3}).permuted({1, 2, 0}),
          Layout::dense({4}).broadcast_to({2, 3, 4}), Layout::dense({2, 5, 4}).narrowed(1, 1, 3),
          Layout::dense({6, 1, 8}).narrowed(2, 1, 4, 2)};
}

TEST_CASE("layout: coalescing and reshaping keep the walk") {
  int possible = 0;
  for (const Layout& layout : layouts_of_24_elements()) {
    CHECK(offsets_in_order(layout.coalesced()) == offsets_in_order(layout));
    for (const Shape& target : {Shape{24}, Shape{6, 1, 4}, Shape{2, 12}, Shape{2, 3, 2, 2}}) {
      const std::optional<Layout> reshaped = layout.reshaped(target);
      if (!reshaped) continue;
      ++possible;
      CHECK(offsets_in_order(*reshaped) == offsets_in_order(layout));
    }
  }
  CHECK(possible == 4 + 2 + 2 + 2 + 4);
}

TEST_CASE("layout: memory order undoes a permutation") {
  const Layout permuted = Layout::dense({2, 3, 4, 5}).permuted({0, 3, 1, 2});
  CHECK_FALSE(permuted.is_dense());
  CHECK(permuted.memory_order() == inverse_order({0, 3, 1, 2}));
  CHECK(permuted.permuted(permuted.memory_order()).is_dense());
}

TEST_CASE("keys differ whenever descriptors or layouts do") {
  Map clipped{1, 1, 4, {{{Opcode::load}, {Opcode::clip}}, {{1}}}};
  std::vector<Kernel> kernels{Map{1, 4, 1, {}},       Map{1, 1, 4, {}},       clipped,  Softmax{false}, Softmax{true},
                              Normalize{true, 1e-5F}, Normalize{true, 1e-6F}, Gather{}, ScatterAdd{}};
  clipped.program.code[1].hi = 6;
  kernels.emplace_back(clipped);
  std::set<std::vector<std::int64_t>> keys;
  const auto is_new = [&](const auto& described) {
    std::vector<std::int64_t> key;
    append_key(described, key);
    return keys.insert(key).second;
  };
  for (const Kernel& kernel : kernels) CHECK(is_new(kernel));
  for (const Layout& layout : layouts_of_24_elements()) CHECK(is_new(layout));
  CHECK_FALSE(is_new(Kernel{clipped}));
}

}  // namespace
}  // namespace torshq::detail
