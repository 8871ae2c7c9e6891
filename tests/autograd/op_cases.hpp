// The one table of op cases. Each pairs a call with its definition in double precision, written index by index.
#pragma once
#include <cmath>
#include <cstdint>
#include <new>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/span.hpp"
#include "graph/port.hpp"
#include "tensor/tensor.hpp"

namespace torshq::op_cases {

using Index = Shape;
using Row = std::vector<double>;
using Formula = detail::FunctionRef<double(const Index&)>;

struct Array {
  Shape shape;
  Row values;

  // Broadcasts: the index may have more axes, and is ignored where the extent is 1.
  double operator()(const Index& index) const;
  std::int64_t integer(const Index& index) const { return static_cast<std::int64_t>((*this)(index)); }
};
using Arrays = std::vector<Array>;

Array generate(const Shape& shape, Formula formula);
double total(const Shape& shape, Formula formula);
Shape with(Shape index, int axis, std::int64_t value);
Shape common_shape(const Arrays& arrays);
// Combines the elements along the axes, which are positions from the front.
Array reduce(const Array& x, const Shape& axes, bool keepdim, double (*combine)(const Row&));
double sum_of(const Row& row);
double mean_of(const Row& row);
double variance_of(const Row& row);
double logsumexp_of(const Row& row);
Array matrix_product(const Array& a, const Array& b);
Array log_softmax_of(const Array& x, int axis);

// An extent that is 3, and 0 in the runs with no elements.
inline constexpr std::int64_t kBatch = -1;

// Elements are uniform in [lo, hi], or whole numbers from lo to hi.
struct Input {
  Input(std::initializer_list<std::int64_t> extents) : shape(extents) {}
  explicit Input(const Shape& extents, double least = -2, double most = 2, DType type = DType::f32)
      : shape(extents), lo(least), hi(most), dtype(type) {}

  Input without_gradient() const {
    Input input = *this;
    input.differentiated = false;
    return input;
  }

  Shape shape;
  double lo = -2, hi = 2;
  DType dtype = DType::f32;
  bool differentiated = true;
};
inline Input positive(const Shape& shape) { return Input(shape, 0.25, 2); }
inline Input integers(const Shape& shape, double lo, double hi, DType dtype = DType::i64) {
  return Input(shape, lo, hi, dtype);
}
inline Input booleans(const Shape& shape) { return Input(shape, 0, 1, DType::boolean); }

// Holds a lambda whose captures are plain data. Hundreds of std::functions would triple the time to compile the table.
template <class Result, class Argument>
class Lambda {
 public:
  template <class Callable, std::enable_if_t<!std::is_same_v<Callable, Lambda>, int> = 0>
  Lambda(const Callable& callable) : call_(&call<Callable>) {
    static_assert(std::is_trivially_copyable_v<Callable> && sizeof(Callable) <= sizeof storage_);
    new (storage_) Callable(callable);
  }
  Result operator()(const Argument& argument) const { return call_(storage_, argument); }

 private:
  template <class Callable>
  static Result call(const void* callable, const Argument& argument) {
    return (*static_cast<const Callable*>(callable))(argument);
  }

  alignas(8) unsigned char storage_[192] = {};
  Result (*call_)(const void*, const Argument&);
};
using Call = Lambda<Tensor, Tensors>;
using Reference = Lambda<Array, Arrays>;

struct Case {
  std::string name;
  std::vector<Input> inputs;
  Call call;
  Reference reference;
  std::optional<DType> dtype;  // of the result, unless that is the float dtype of the run
};

Tensors random_inputs(const Case& item, std::int64_t batch);
// Names the inputs x0, x1..., and lets their kBatch axes vary at least from 2 to 4.
SaveModelOptions with_dynamic_batch(const Case& item);

struct Table {
  void add(const std::string& name, std::initializer_list<Input> inputs, const Call& call, const Reference& reference,
           std::optional<DType> dtype = std::nullopt);

  std::vector<Case> cases;
};

void add_pointwise_cases(Table& table);
void add_arrangement_cases(Table& table);
void add_layer_cases(Table& table);

}  // namespace torshq::op_cases
