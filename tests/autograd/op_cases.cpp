#include "op_cases.hpp"

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::op_cases {

double Array::operator()(const Index& index) const {
  const std::int64_t* position = index.end() - shape.rank();
  std::int64_t place = 0;
  for (const std::int64_t extent : shape) place = place * extent + (extent == 1 ? 0 : *position), ++position;
  return values.at(static_cast<std::size_t>(place));
}

double total(const Shape& shape, Formula formula) {
  Index index;
  for (int axis = 0; axis < shape.rank(); ++axis) index.push_back(0);
  double sum = 0;
  for (std::int64_t left = shape.numel(); left > 0; --left) {
    sum += formula(index);
    for (int axis = shape.rank() - 1; axis >= 0 && ++index[axis] == shape[axis]; --axis) index[axis] = 0;
  }
  return sum;
}

Array generate(const Shape& shape, Formula formula) {
  Array result{shape, {}};
  total(shape, [&](const Index& index) { return result.values.emplace_back(formula(index)); });
  return result;
}

Shape with(Shape index, int axis, std::int64_t value) {
  index[axis] = value;
  return index;
}

Shape common_shape(const Arrays& arrays) {
  Shape shape;
  for (const Array& array : arrays) shape = detail::broadcast_shapes("reference", shape, array.shape);
  return shape;
}

Array reduce(const Array& x, const Shape& axes, bool keepdim, double (*combine)(const Row&)) {
  Shape kept = x.shape;
  Shape range;
  for (const std::int64_t axis : axes) {
    range.push_back(x.shape[static_cast<int>(axis)]);
    kept[static_cast<int>(axis)] = 1;
  }
  Array result = generate(kept, [&](const Index& outer) {
    return combine(generate(range, [&](const Index& inner) {
                     Index index = outer;
                     for (int place = 0; place < axes.rank(); ++place)
                       index[static_cast<int>(axes[place])] = inner[place];
                     return x(index);
                   }).values);
  });
  if (keepdim) return result;
  for (const std::int64_t axis : axes) kept[static_cast<int>(axis)] = -1;
  result.shape = {};
  for (const std::int64_t extent : kept) {
    if (extent >= 0) result.shape.push_back(extent);
  }
  return result;
}

double sum_of(const Row& row) {
  double sum = 0;
  for (const double value : row) sum += value;
  return sum;
}

double mean_of(const Row& row) { return sum_of(row) / static_cast<double>(row.size()); }

double variance_of(const Row& row) {
  const double mean = mean_of(row);
  Row squares;
  for (const double value : row) squares.push_back((value - mean) * (value - mean));
  return mean_of(squares);
}

double logsumexp_of(const Row& row) {
  double sum = 0;
  for (const double value : row) sum += std::exp(value);
  return std::log(sum);
}

Array matrix_product(const Array& a, const Array& b) {
  const Shape shape = detail::broadcast_shapes("reference", with(a.shape, -1, 1), with(b.shape, -2, 1));
  return generate(shape, [&](const Index& i) {
    return total({a.shape[-1]}, [&](const Index& k) { return a(with(i, -1, k[0])) * b(with(i, -2, k[0])); });
  });
}

Array log_softmax_of(const Array& x, int axis) {
  const Array totals = reduce(x, {axis}, true, logsumexp_of);
  return generate(x.shape, [&](const Index& i) { return std::isinf(x(i)) ? x(i) : x(i) - totals(i); });
}

void Table::add(const std::string& name, std::initializer_list<Input> inputs, const Call& call,
                const Reference& reference, std::optional<DType> dtype) {
  cases.push_back({name, inputs, call, reference, dtype});
}

Tensors random_inputs(const Case& item, std::int64_t batch) {
  Tensors inputs;
  for (const Input& input : item.inputs) {
    Shape shape;
    for (const std::int64_t extent : input.shape) shape.push_back(extent == kBatch ? batch : extent);
    const bool real = is_floating(input.dtype);
    const Tensor spread = rand(shape) * (input.hi - input.lo + (real ? 0 : 1));
    inputs.push_back(((real ? spread : floor(spread)) + input.lo).to(input.dtype));
  }
  return inputs;
}

SaveModelOptions with_dynamic_batch(const Case& item) {
  SaveModelOptions options;
  for (const Input& input : item.inputs) {
    const std::string name = options.input_names.emplace_back("x" + std::to_string(options.input_names.size()));
    std::map<int, std::string>& axes = options.dynamic_axes[name];
    for (int axis = 0; axis < input.shape.rank(); ++axis) {
      if (input.shape[axis] != kBatch) continue;
      axes[axis] = "batch";
      options.size_ranges["batch"] = {2, 4};
    }
  }
  return options;
}

}  // namespace torshq::op_cases
