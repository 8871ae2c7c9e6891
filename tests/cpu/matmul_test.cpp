#include "product_checks.hpp"

namespace {

using product_checks::Array;
using product_checks::strided;
using torshq::Shape;
using torshq::detail::Matmul;

enum class Order { rows, columns, padded_rows, scattered };

Array matrix(std::int64_t rows, std::int64_t columns, Order order, std::uint64_t seed) {
  const Shape strides = order == Order::rows          ? Shape{columns, 1}
                        : order == Order::columns     ? Shape{1, rows}
                        : order == Order::padded_rows ? Shape{columns + 3, 1}
                                                      : Shape{2, 2 * rows + 1};
  return strided({rows, columns}, strides, seed);
}

Shape product_shape(const Array& a, const Array& b) {
  Shape shape = a.layout.shape;
  shape[-1] = b.layout.shape[-1];
  return shape;
}

std::int64_t matrix_offset(const torshq::detail::Layout& layout, std::int64_t index) {
  std::int64_t offset = 0;
  for (int axis = layout.rank() - 3; axis >= 0; index /= layout.shape[axis--]) {
    offset += index % layout.shape[axis] * layout.strides[axis];
  }
  return offset;
}

void check_matmul(const Array& a, const Array& b) {
  INFO(a.layout.shape.str(), " by ", a.layout.strides.str(), " times ", b.layout.shape.str(), " by ",
       b.layout.strides.str());
  product_checks::Reference reference(product_shape(a, b));
  const std::int64_t m = a.layout.shape[-2], depth = a.layout.shape[-1], n = b.layout.shape[-1];
  const std::int64_t a_step = a.layout.strides[-1], b_step = b.layout.strides[-2];
  const std::vector<float> left = a.values(), right = b.values();
  for (std::int64_t place = 0; place < reference.shape.numel() && depth > 0; ++place) {
    const float* row = left.data() + matrix_offset(a.layout, place / n / m) + place / n % m * a.layout.strides[-2];
    const float* column = right.data() + matrix_offset(b.layout, place / n / m) + place % n * b.layout.strides[-1];
    for (std::int64_t k = 0; k < depth; ++k) reference.add(place, double{row[k * a_step]} * column[k * b_step]);
  }
  product_checks::check_product(Matmul{}, a, b, reference);
}

void check_each_orientation(std::int64_t m, std::int64_t k, std::int64_t n) {
  for (const Order a : {Order::rows, Order::columns}) {
    for (const Order b : {Order::rows, Order::columns}) check_matmul(matrix(m, k, a, 1), matrix(k, n, b, 2));
  }
}

}  // namespace

TEST_CASE("matmul gives a product worked by hand") {
  const Array a({2, 3}, std::vector<float>{1, 2, 3, 4, 5, 6}), b({3, 1}, std::vector<float>{1, -10, 100});
  harness::for_each_isa([&] {
    CHECK(product_checks::product_of(Matmul{}, a, b, {2, 1}) == std::vector<float>{281, 554});
  });
}

TEST_CASE("matmul is right at every edge of a tile, with any strides and alignment") {
  product_checks::Chooser choose(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int m = choose.between(1, 20), k = choose.among({1, 2, 7, 16, 17, 40, 67});
    const int n = choose.among({1, 3, 4, 8, 10, 16, 21, 32, 47, 48, 63, 64, 65, 96, 130});
    Array a = matrix(m, k, static_cast<Order>(choose.between(0, 3)), 3);
    Array b = matrix(k, n, static_cast<Order>(choose.between(0, 3)), 4);
    a.misaligned = b.misaligned = trial % 2 == 1;
    check_matmul(a, b);
  }
}

TEST_CASE("matmul is right across cache blocks and tasks") {
  check_each_orientation(55, 530, 75);
  check_each_orientation(26, 20, 1610);
  check_each_orientation(1610, 20, 26);
  check_matmul(matrix(25, 500, Order::rows, 5), matrix(500, 300, Order::columns, 6));
}

TEST_CASE("matmul is right for vectors and thin matrices in either orientation") {
  check_each_orientation(1, 301, 523);
  check_each_orientation(523, 301, 1);
  check_each_orientation(1, 3001, 1);
  check_each_orientation(1, 530, 1003);
  check_each_orientation(7, 203, 411);
  check_each_orientation(411, 203, 7);
}

TEST_CASE("matmul keeps f32's precision over a very long sum") {
  check_each_orientation(2, 40000, 3);
  check_each_orientation(1, 20000, 70);
}

TEST_CASE("matmul over no depth gives zeros") { check_each_orientation(5, 0, 19); }

TEST_CASE("matmul walks batches with any strides") {
  SUBCASE("many small matrices") {
    check_matmul(strided({50, 9, 32}, {288, 32, 1}, 1), strided({50, 32, 33}, {1056, 33, 1}, 2));
  }
  SUBCASE("heads of attention, interleaved in memory") {
    check_matmul(strided({2, 3, 21, 16}, {1008, 16, 48, 1}, 1), strided({2, 3, 16, 35}, {1680, 16, 1, 48}, 2));
  }
  SUBCASE("a few large matrices") {
    check_matmul(strided({3, 70, 60}, {4200, 60, 1}, 1), strided({3, 60, 130}, {7800, 1, 60}, 2));
  }
  SUBCASE("a shared right operand") {
    check_matmul(strided({2, 3, 5, 20}, {300, 100, 20, 1}, 1), strided({2, 3, 20, 7}, {0, 0, 7, 1}, 2));
    check_matmul(strided({2, 3, 5, 20}, {400, 100, 20, 1}, 1), strided({2, 3, 20, 7}, {0, 0, 7, 1}, 2));
    check_matmul(strided({2, 3, 5, 20}, {300, 100, 20, 1}, 1), strided({2, 3, 20, 7}, {140, 0, 7, 1}, 2));
    check_matmul(strided({4, 1, 20}, {25, 0, 1}, 1), strided({4, 20, 7}, {0, 1, 20}, 2));
  }
  SUBCASE("a shared left operand, and repeated rows and columns") {
    check_matmul(strided({3, 5, 20}, {0, 20, 1}, 1), strided({3, 20, 7}, {140, 7, 1}, 2));
    check_matmul(strided({3, 5, 20}, {20, 0, 1}, 1), strided({3, 20, 37}, {20, 1, 0}, 2));
    check_matmul(strided({3, 5, 20}, {5, 1, 0}, 1), strided({3, 20, 37}, {80, 0, 2}, 2));
  }
  SUBCASE("column-major matrices times vectors") {
    check_matmul(strided({3, 21, 10}, {210, 1, 21}, 1), strided({3, 10, 1}, {10, 1, 1}, 2));
  }
}

TEST_CASE("matmul's epilogue is exact on every route") {
  const auto check = [](const Array& a, const Array& b) {
    INFO(product_shape(a, b).str());
    product_checks::check_epilogue(Matmul{}, a, b, product_shape(a, b));
  };
  check(matrix(53, 520, Order::rows, 1), matrix(520, 83, Order::columns, 2));
  check(matrix(3, 200, Order::rows, 1), matrix(200, 403, Order::columns, 2));
  check(matrix(2, 200, Order::rows, 1), matrix(200, 403, Order::rows, 2));
  check(matrix(403, 200, Order::columns, 1), matrix(200, 1, Order::rows, 2));
  check(matrix(403, 700, Order::columns, 1), matrix(700, 1, Order::rows, 2));
  check(matrix(5, 4100, Order::columns, 1), matrix(4100, 21, Order::rows, 2));
  check(matrix(4, 0, Order::rows, 1), matrix(0, 9, Order::rows, 2));
  check(strided({5, 7, 9}, {63, 9, 1}, 1), strided({5, 9, 18}, {162, 18, 1}, 2));
}

TEST_CASE("an infinity in a matmul reaches only its own row") {
  std::vector<float> left(7 * 21, 1);
  left[3 * 21 + 20] = INFINITY;
  for (const Shape& strides : {Shape{19, 1}, Shape{1, 21}}) {
    const Array b = Array({21, 19}, std::vector<float>(21 * 19, 2)).viewed({{21, 19}, strides});
    std::vector<float> expected(7 * 19, 42);
    std::fill_n(expected.begin() + 3 * 19, 19, INFINITY);
    harness::for_each_isa([&] {
      CHECK(product_checks::product_of(Matmul{}, Array({7, 21}, left), b, {7, 19}) == expected);
    });
  }
}
