// Cases for products, convolution, pooling, normalization, attention and losses.
#include <algorithm>
#include <limits>

#include "op_cases.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/layers/products.hpp"
#include "ops/losses/losses.hpp"

namespace torshq::op_cases {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor optional(const Tensors& x, std::size_t position) { return position < x.size() ? x[position] : Tensor(); }
double optional(const Arrays& x, std::size_t position, const Index& index, double otherwise) {
  return position < x.size() ? x[position](index) : otherwise;
}

Array transposed(const Array& x) {
  const auto swapped = [](const Shape& i) { return with(with(i, -1, i[-2]), -2, i[-1]); };
  return generate(swapped(x.shape), [&](const Index& i) { return x(swapped(i)); });
}

void add_products(Table& t) {
  const Call multiply = [](const Tensors& x) { return matmul(x[0], x[1]); };
  const Reference product = [](const Arrays& x) { return matrix_product(x[0], x[1]); };
  t.add("matmul", {{kBatch, 5}, {5, 19}}, multiply, product);
  t.add("matmul along the batch", {{4, kBatch}, {kBatch, 2}}, multiply, product);
  t.add("matmul of batches that broadcast", {{kBatch, 1, 4, 5}, {2, 5, 6}}, multiply, product);
  t.add("matmul of a batch by a matrix", {{kBatch, 4, 5}, {5, 2}}, multiply, product);
  t.add("matmul of a matrix by a batch", {{4, 5}, {kBatch, 5, 2}}, multiply, product);
  t.add("matmul by a vector", {{kBatch, 4, 5}, {5}}, multiply, [](const Arrays& x) {
    return reduce(matrix_product(x[0], {{5, 1}, x[1].values}), {2}, false, sum_of);
  });
  t.add("matmul of a vector", {{5}, {kBatch, 5, 4}}, multiply, [](const Arrays& x) {
    return reduce(matrix_product({{1, 5}, x[0].values}, x[1]), {1}, false, sum_of);
  });
  t.add("matmul of two vectors", {{kBatch}, {kBatch}}, multiply, [](const Arrays& x) {
    return Array{{}, {total(x[0].shape, [&](const Index& i) { return x[0](i) * x[1](i); })}};
  });

  const Call layer = [](const Tensors& x) { return linear(x[0], x[1], optional(x, 2)); };
  const Reference affine = [](const Arrays& x) {
    return generate(with(x[0].shape, -1, x[1].shape[0]), [&](const Index& i) {
      return optional(x, 2, i, 0) + total({x[0].shape[-1]}, [&](const Index& k) {
               return x[0](with(i, -1, k[0])) * x[1]({i[-1], k[0]});
             });
    });
  };
  t.add("linear", {{kBatch, 2, 5}, {7, 5}, {7}}, layer, affine);
  t.add("linear of a vector, with no bias", {{5}, {7, 5}}, layer, affine);
  t.add("linear along the batch", {{2, kBatch}, {7, kBatch}, {7}}, layer, affine);
}

// One axis of a sliding window.
struct Slide {
  int size = 1, stride = 1, before = 0, after = 0, dilation = 1;
  std::int64_t results = 1;

  std::int64_t tap(std::int64_t window, std::int64_t place) const {
    return window * stride - before + place * dilation;
  }
};

struct Sliding {
  Slide rows, columns;
  int groups = 1;
  int flag = 0;  // ceil_mode, or the output padding of the width

  Size2d size() const { return {rows.size, columns.size}; }
  Size2d stride() const { return {rows.stride, columns.stride}; }
  Size2d dilation() const { return {rows.dilation, columns.dilation}; }
  Padding2d padding() const { return {rows.before, columns.before, rows.after, columns.after}; }
  Padding1d sides() const { return {columns.before, columns.after}; }
};

// Sequences [n, c, length] are images with a height of 1.
Array as_image(const Array& x) {
  return x.shape.rank() == 4 ? x : Array{{x.shape[0], x.shape[1], 1, x.shape[2]}, x.values};
}
Array image_result(const Array& x, std::int64_t channels, std::int64_t rows, std::int64_t columns, Formula formula) {
  Array y = generate({x.shape[0], channels, rows, columns}, formula);
  if (x.shape.rank() == 3) y.shape = {x.shape[0], channels, columns};
  return y;
}
bool within(const Array& image, std::int64_t row, std::int64_t column) {
  return row >= 0 && row < image.shape[2] && column >= 0 && column < image.shape[3];
}

void add_conv(Table& table, const char* name, std::initializer_list<Input> inputs, const Sliding& s) {
  table.add(
      name, inputs,
      [s](const Tensors& x) {
        return x[0].rank() == 3
                   ? conv1d(x[0], x[1], optional(x, 2), s.columns.stride, s.sides(), s.columns.dilation, s.groups)
                   : conv2d(x[0], x[1], optional(x, 2), s.stride(), s.padding(), s.dilation(), s.groups);
      },
      [s](const Arrays& x) {
        const Array image = as_image(x[0]);
        const Array weight = as_image(x[1]);
        return image_result(x[0], weight.shape[0], s.rows.results, s.columns.results, [&](const Index& i) {
          const std::int64_t first = i[1] / (weight.shape[0] / s.groups) * weight.shape[1];
          return optional(x, 2, {i[1]}, 0) + total(with(weight.shape, 0, 1), [&](const Index& k) {
                   const std::int64_t row = s.rows.tap(i[2], k[2]);
                   const std::int64_t column = s.columns.tap(i[3], k[3]);
                   return within(image, row, column)
                              ? image({i[0], first + k[1], row, column}) * weight(with(k, 0, i[1]))
                              : 0;
                 });
        });
      });
}

void add_conv_transpose(Table& table, const char* name, std::initializer_list<Input> inputs, const Sliding& s) {
  table.add(
      name, inputs,
      [s](const Tensors& x) {
        return x[0].rank() == 3 ? conv_transpose1d(x[0], x[1], optional(x, 2), s.columns.stride, s.sides(), s.flag,
                                                   s.groups, s.columns.dilation)
                                : conv_transpose2d(x[0], x[1], optional(x, 2), s.stride(), s.padding(), {0, s.flag},
                                                   s.groups, s.dilation());
      },
      [s](const Arrays& x) {
        const Array image = as_image(x[0]);
        const Array weight = as_image(x[1]);
        const std::int64_t inputs_of_group = weight.shape[0] / s.groups;
        return image_result(x[0], weight.shape[1] * s.groups, s.rows.results, s.columns.results, [&](const Index& i) {
          return optional(x, 2, {i[1]}, 0) +
                 total({inputs_of_group, weight.shape[2], weight.shape[3]}, [&](const Index& k) {
                   const std::int64_t channel = i[1] / weight.shape[1] * inputs_of_group + k[0];
                   const std::int64_t row = (i[2] - s.rows.tap(0, k[1])) / s.rows.stride;
                   const std::int64_t column = (i[3] - s.columns.tap(0, k[2])) / s.columns.stride;
                   const bool lands = within(image, row, column) && s.rows.tap(row, k[1]) == i[2] &&
                                      s.columns.tap(column, k[2]) == i[3];
                   return lands ? image({i[0], channel, row, column}) *
                                      weight({channel, i[1] % weight.shape[1], k[1], k[2]})
                                : 0;
                 });
        });
      });
}

void add_convolutions(Table& t) {
  add_conv(t, "conv2d", {{kBatch, 2, 4, 5}, {3, 2, 3, 3}, {3}}, {{3, 1, 1, 1, 1, 4}, {3, 1, 1, 1, 1, 5}});
  add_conv(t, "conv2d, strided and padded unevenly", {{kBatch, 2, 6, 7}, {3, 2, 2, 3}},
           {{2, 2, 0, 1, 1, 3}, {3, 3, 2, 0, 1, 3}});
  add_conv(t, "conv2d, dilated, in groups", {{kBatch, 4, 5, 6}, {6, 2, 2, 2}, {6}},
           {{2, 1, 0, 0, 3, 2}, {2, 2, 1, 1, 2, 3}, 2});
  add_conv(t, "conv2d, depthwise", {{kBatch, 3, 4, 5}, {3, 1, 3, 2}, {3}}, {{3, 1, 1, 1, 1, 4}, {2, 1, 0, 0, 1, 4}, 3});
  add_conv(t, "conv2d, pointwise", {{kBatch, 5, 2, 3}, {4, 5, 1, 1}}, {{1, 1, 0, 0, 1, 2}, {1, 1, 0, 0, 1, 3}});
  add_conv(t, "conv2d, padded beyond the kernel", {{kBatch, 1, 2, 3}, {2, 1, 1, 2}, {2}},
           {{1, 1, 2, 0, 1, 4}, {2, 1, 0, 3, 1, 5}});
  add_conv(t, "conv1d, causal", {{kBatch, 4, 7}, {2, 2, 3}, {2}}, {{}, {3, 2, 4, 0, 2, 4}, 2});
  add_conv_transpose(t, "conv_transpose2d", {{kBatch, 2, 3, 4}, {2, 3, 2, 3}, {3}},
                     {{2, 2, 0, 0, 1, 6}, {3, 2, 1, 1, 1, 8}, 1, 1});
  add_conv_transpose(t, "conv_transpose2d, dilated, in groups", {{kBatch, 4, 2, 3}, {4, 1, 2, 2}},
                     {{2, 3, 1, 0, 1, 4}, {2, 1, 0, 1, 3, 7}, 2, 2});
  add_conv_transpose(t, "conv_transpose1d", {{kBatch, 2, 4}, {2, 3, 4}, {3}}, {{}, {4, 2, 1, 1, 1, 8}});
}

enum class Pool { max, average, average_without_padding };

double pooled(Pool kind, const Sliding& s, const Array& image, const Index& i) {
  Row taps;
  total({s.rows.size, s.columns.size}, [&](const Index& k) {
    const std::int64_t row = s.rows.tap(i[2], k[0]);
    const std::int64_t column = s.columns.tap(i[3], k[1]);
    if (within(image, row, column)) return taps.emplace_back(image({i[0], i[1], row, column}));
    const bool in_padding = row < image.shape[2] + s.rows.after && column < image.shape[3] + s.columns.after;
    return kind == Pool::average && in_padding ? taps.emplace_back(0) : 0.0;
  });
  return kind == Pool::max ? *std::max_element(taps.begin(), taps.end()) : mean_of(taps);
}

void add_pool(Table& table, const char* name, const Input& input, Pool kind, const Sliding& s) {
  table.add(
      name, {input},
      [kind, s](const Tensors& x) {
        const Slide& c = s.columns;
        const bool ceil = s.flag != 0;
        if (kind == Pool::max) {
          return x[0].rank() == 3 ? max_pool1d(x[0], c.size, c.stride, s.sides(), c.dilation, ceil)
                                  : max_pool2d(x[0], s.size(), s.stride(), s.padding(), s.dilation(), ceil);
        }
        return x[0].rank() == 3 ? avg_pool1d(x[0], c.size, c.stride, s.sides(), ceil, kind == Pool::average)
                                : avg_pool2d(x[0], s.size(), s.stride(), s.padding(), ceil, kind == Pool::average);
      },
      [kind, s](const Arrays& x) {
        const Array image = as_image(x[0]);
        return image_result(x[0], image.shape[1], s.rows.results, s.columns.results,
                            [&](const Index& i) { return pooled(kind, s, image, i); });
      },
      is_floating(input.dtype) ? std::nullopt : std::optional<DType>(input.dtype));
}

void add_adaptive_pool(Table& table, const char* name, const Input& input, Size2d size) {
  table.add(
      name, {input},
      [size](const Tensors& x) {
        return x[0].rank() == 3 ? adaptive_avg_pool1d(x[0], size.width) : adaptive_avg_pool2d(x[0], size);
      },
      [size](const Arrays& x) {
        const Array image = as_image(x[0]);
        return image_result(x[0], image.shape[1], size.height, size.width, [&](const Index& i) {
          const std::int64_t top = i[2] * image.shape[2] / size.height;
          const std::int64_t left = i[3] * image.shape[3] / size.width;
          const std::int64_t bottom = ((i[2] + 1) * image.shape[2] + size.height - 1) / size.height;
          const std::int64_t right = ((i[3] + 1) * image.shape[3] + size.width - 1) / size.width;
          return mean_of(generate({bottom - top, right - left}, [&](const Index& k) {
                           return image({i[0], i[1], top + k[0], left + k[1]});
                         }).values);
        });
      });
}

// Resizes [batch, 2, 3, 8] to [batch, 2, 7, 5]. `share` is the weight of input j in output i, where `step` inputs make
// one output.
using ResizeShare = double (*)(double i, double j, double step, double last);
void add_resize(Table& table, const char* name, const Call& call, double row_step, double column_step,
                ResizeShare share) {
  table.add(name, {{kBatch, 2, 3, 8}}, call, [=](const Arrays& x) {
    const auto matrix = [&](std::int64_t to, std::int64_t from, double step) {
      return generate({to, from}, [&](const Index& i) {
        return share(static_cast<double>(i[0]), static_cast<double>(i[1]), step, static_cast<double>(from - 1));
      });
    };
    return matrix_product(matrix_product(matrix(7, 3, row_step), x[0]), transposed(matrix(5, 8, column_step)));
  });
}

void add_pooling(Table& t) {
  const Input image = {kBatch, 2, 5, 7};
  add_pool(t, "max_pool2d", image, Pool::max, {{2, 2, 0, 0, 1, 2}, {2, 2, 0, 0, 1, 3}});
  add_pool(t, "max_pool2d, overlapping and dilated", image, Pool::max, {{3, 1, 1, 1, 1, 5}, {2, 2, 1, 0, 2, 3}});
  add_pool(t, "max_pool2d in ceil mode", image, Pool::max, {{2, 2, 1, 1, 1, 3}, {2, 2, 0, 0, 1, 4}, 1, 1});
  add_pool(t, "max_pool2d of bytes", integers(image.shape, 0, 255, DType::u8), Pool::max,
           {{2, 2, 0, 0, 1, 2}, {3, 2, 1, 1, 1, 4}});
  add_pool(t, "max_pool1d", {kBatch, 2, 8}, Pool::max, {{}, {3, 2, 1, 1, 1, 5}, 1, 1});
  add_pool(t, "max_pool1d over more than 256 places", {1, 2, 300}, Pool::max, {{}, {290, 10, 0, 0, 1, 2}});
  add_pool(t, "avg_pool2d in ceil mode", image, Pool::average, {{3, 2, 1, 1, 1, 3}, {3, 4, 1, 1, 1, 2}, 1, 1});
  add_pool(t, "avg_pool2d past the padding", image, Pool::average, {{2, 2, 0, 0, 1, 3}, {4, 2, 1, 1, 1, 4}, 1, 1});
  add_pool(t, "avg_pool2d, padded unevenly", image, Pool::average, {{2, 3, 0, 1, 1, 2}, {3, 2, 1, 0, 1, 4}, 1, 1});
  add_pool(t, "avg_pool2d, not counting the padding", image, Pool::average_without_padding,
           {{3, 2, 1, 1, 1, 3}, {2, 2, 0, 1, 1, 4}});
  add_pool(t, "avg_pool1d", {kBatch, 2, 8}, Pool::average, {{}, {3, 2, 1, 1, 1, 4}});
  add_adaptive_pool(t, "adaptive_avg_pool2d", image, {3, 9});
  add_adaptive_pool(t, "adaptive_avg_pool2d to one pixel", image, 1);
  add_adaptive_pool(t, "adaptive_avg_pool1d", {kBatch, 2, 8}, {1, 3});

  const ResizeShare centred = [](double i, double j, double step, double last) {
    return std::max(0.0, 1 - std::fabs(std::clamp((i + 0.5) * step - 0.5, 0.0, last) - j));
  };
  add_resize(
      t, "interpolate to the nearest",
      [](const Tensors& x) {
        return interpolate(x[0], {7, 5});
      },
      3.0 / 7, 1.6, [](double i, double j, double step, double) { return std::floor(i * step) == j ? 1.0 : 0.0; });
  add_resize(
      t, "interpolate to the nearest centre",
      [](const Tensors& x) {
        return interpolate(x[0], {7, 5}, Interpolation::nearest_exact);
      },
      3.0 / 7, 1.6,
      [](double i, double j, double step, double) { return std::floor((i + 0.5) * step) == j ? 1.0 : 0.0; });
  add_resize(
      t, "interpolate bilinearly",
      [](const Tensors& x) {
        return interpolate(x[0], {7, 5}, Interpolation::bilinear);
      },
      3.0 / 7, 1.6, centred);
  add_resize(
      t, "interpolate with aligned corners",
      [](const Tensors& x) {
        return interpolate(x[0], {7, 5}, Interpolation::bilinear, true);
      },
      2.0 / 6, 7.0 / 4,
      [](double i, double j, double step, double) { return std::max(0.0, 1 - std::fabs(i * step - j)); });
  add_resize(
      t, "interpolate_by",
      [](const Tensors& x) {
        return interpolate_by(x[0], {2.5, 0.7}, Interpolation::bilinear);
      },
      0.4, 1 / 0.7, centred);
}

constexpr float kEpsilon = 0.125F;

// x[0] standardized over the axes of `shape`, times x[1] and plus x[2], which lie along `parameter_axis`.
Array normalized(const Arrays& x, const Shape& shape, const Shape& axes, int parameter_axis, bool centered = true) {
  const Array grouped{shape, x[0].values};
  const Array mean = reduce(grouped, axes, true, mean_of);
  const Array variance = reduce(grouped, axes, true, variance_of);
  Array y = generate(shape, [&](const Index& i) {
    return centered ? (grouped(i) - mean(i)) / std::sqrt(variance(i) + kEpsilon)
                    : grouped(i) / std::sqrt(variance(i) + mean(i) * mean(i) + kEpsilon);
  });
  y.shape = x[0].shape;
  return generate(y.shape, [&](const Index& i) {
    const Index place = detail::sub_shape(i, 0, parameter_axis + 1);
    return y(i) * optional(x, 1, place, 1) + optional(x, 2, place, 0);
  });
}

void add_normalization(Table& t) {
  const Call training = [](const Tensors& x) {
    return batch_norm(x[0], {}, {}, optional(x, 1), optional(x, 2), true, 0.1F, kEpsilon);
  };
  t.add("batch_norm in training", {{kBatch, 4, 2, 5}, {4}, {4}}, training, [](const Arrays& x) {
    return normalized(x, x[0].shape, {0, 2, 3}, 1);
  });
  t.add("batch_norm of rows, with no weight", {{70, 3}}, training,
        [](const Arrays& x) { return normalized(x, x[0].shape, {0}, 1); });
  const Call frozen = [](const Tensors& x) {
    return batch_norm(x[0], x[1], x[2], optional(x, 3), optional(x, 4), false, 0.1F, kEpsilon);
  };
  const Reference by_running_statistics = [](const Arrays& x) {
    return generate(x[0].shape, [&](const Index& i) {
      return (x[0](i) - x[1]({i[1]})) / std::sqrt(x[2]({i[1]}) + kEpsilon) * optional(x, 3, {i[1]}, 1) +
             optional(x, 4, {i[1]}, 0);
    });
  };
  const Input statistic = positive({4}).without_gradient();
  t.add("batch_norm in evaluation", {{kBatch, 4, 2, 5}, statistic, statistic, {4}, {4}}, frozen, by_running_statistics);
  t.add("batch_norm of sequences, with no weight", {{kBatch, 4, 5}, statistic, statistic}, frozen,
        by_running_statistics);

  t.add(
      "layer_norm", {{kBatch, 2, 4, 5}, {4, 5}, {4, 5}},
      [](const Tensors& x) {
        return layer_norm(x[0], {4, 5}, x[1], x[2], kEpsilon);
      },
      [](const Arrays& x) {
        return normalized(x, x[0].shape, {2, 3}, 3);
      });
  t.add(
      "layer_norm of a vector, with no weight", {{19}},
      [](const Tensors& x) { return layer_norm(x[0], {19}, {}, {}, kEpsilon); },
      [](const Arrays& x) { return normalized(x, x[0].shape, {0}, 0); });
  t.add(
      "rms_norm", {{kBatch, 2, 7}, {7}}, [](const Tensors& x) { return rms_norm(x[0], {7}, x[1], kEpsilon); },
      [](const Arrays& x) { return normalized(x, x[0].shape, {2}, 2, false); });
  const Call in_groups = [](const Tensors& x) { return group_norm(x[0], 2, optional(x, 1), optional(x, 2), kEpsilon); };
  t.add("group_norm", {{kBatch, 6, 2, 4}, {6}, {6}}, in_groups, [](const Arrays& x) {
    return normalized(x, {x[0].shape[0], 2, 24}, {2}, 1);
  });
  t.add("group_norm of rows", {{kBatch, 8}}, in_groups, [](const Arrays& x) {
    return normalized(x, {x[0].shape[0], 2, 4}, {2}, 1);
  });

  for (const int axis : {0, 1, 2}) {
    const std::string along = " along axis " + std::to_string(axis);
    t.add(
        "log_softmax" + along, {{kBatch, 4, 5}}, [axis](const Tensors& x) { return log_softmax(x[0], axis); },
        [axis](const Arrays& x) { return log_softmax_of(x[0], axis); });
    t.add(
        "softmax" + along, {{kBatch, 4, 5}}, [axis](const Tensors& x) { return softmax(x[0], axis - 3); },
        [axis](const Arrays& x) {
          const Array logs = log_softmax_of(x[0], axis);
          return generate(logs.shape, [&](const Index& i) { return std::exp(logs(i)); });
        });
  }
}

// Inputs: query, key, value, optional mask.
void add_attention(Table& table, const char* name, std::initializer_list<Input> inputs, bool causal,
                   std::optional<float> scale = std::nullopt) {
  const bool boolean_mask = (inputs.end() - 1)->dtype == DType::boolean;
  table.add(
      name, inputs,
      [causal, scale](const Tensors& x) {
        const AttentionOptions options = {optional(x, 3), causal, 0, scale};
        return scale ? matmul(attention_weights(x[0], x[1], options), x[2])
                     : scaled_dot_product_attention(x[0], x[1], x[2], options);
      },
      [=](const Arrays& x) {
        const Array products = matrix_product(x[0], transposed(x[1]));
        const Array logs = log_softmax_of(
            generate(products.shape,
                     [&](const Index& i) {
                       if (causal && products.shape[-1] - i[-1] < products.shape[-2] - i[-2]) return -kInfinity;
                       const double score = products(i) * (scale ? *scale : 1 / std::sqrt(x[0].shape[-1]));
                       return !boolean_mask ? score + optional(x, 3, i, 0) : x[3](i) != 0 ? score : -kInfinity;
                     }),
            products.shape.rank() - 1);
        return matrix_product(generate(logs.shape, [&](const Index& i) { return std::exp(logs(i)); }), x[2]);
      });
}

void add_attentions(Table& t) {
  add_attention(t, "attention", {{kBatch, 2, 3, 4}, {kBatch, 2, 5, 4}, {kBatch, 2, 5, 2}}, false);
  add_attention(t, "causal attention with earlier keys", {{kBatch, 2, 3, 4}, {kBatch, 1, 5, 4}, {kBatch, 1, 5, 2}},
                true);
  add_attention(t, "causal attention of one query", {{kBatch, 1, 4}, {5, 4}, {5, 2}}, true);
  add_attention(t, "causal attention with too few keys", {{5, 4}, {kBatch, 4}, {kBatch, 2}}, true);
  add_attention(t, "causal attention with a boolean mask",
                {{kBatch, 4, 3}, {kBatch, 4, 3}, {kBatch, 4, 2}, booleans({kBatch, 1, 4})}, true);
  add_attention(t, "attention_weights with an added mask", {{kBatch, 3, 4}, {kBatch, 5, 4}, {kBatch, 5, 2}, {3, 5}},
                false, 0.75F);
}

Array reduced(const Array& terms, Reduction reduction) {
  if (reduction == Reduction::none) return terms;
  const double divisor = reduction == Reduction::sum
                             ? 1
                             : static_cast<double>(reduction == Reduction::mean ? terms.shape.numel() : terms.shape[0]);
  return {{}, {sum_of(terms.values) / divisor}};
}

std::string with_reduction(const char* name, Reduction reduction) {
  constexpr const char* kNames[] = {", mean", ", sum", ", mean over the batch", ", unreduced"};
  return name + std::string(kNames[static_cast<int>(reduction)]);
}

using Loss = Tensor (*)(const Tensors&, Reduction);
void add_loss(Table& table, const char* name, std::initializer_list<Input> inputs, Loss loss,
              double (*term)(const Arrays&, const Index&)) {
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::batch_mean, Reduction::none}) {
    table.add(
        with_reduction(name, reduction), inputs, [=](const Tensors& x) { return loss(x, reduction); },
        [=](const Arrays& x) {
          return reduced(generate(x[0].shape, [&](const Index& i) { return term(x, i); }), reduction);
        });
  }
}

double huber_term(double error, double delta) {
  return std::fabs(error) < delta ? error * error / 2 : delta * (std::fabs(error) - delta / 2);
}
double binary_term(double p, double target, double positive_weight) {
  return -positive_weight * target * std::log(p) - (1 - target) * std::log(1 - p);
}

void add_element_losses(Table& t) {
  using X = const Arrays&;
  using I = const Index&;
  const Input real = {kBatch, 2, 5};
  const Input probability({kBatch, 2, 5}, 0.05, 0.95);
  add_loss(
      t, "mse_loss", {real, real}, [](const Tensors& x, Reduction r) { return mse_loss(x[0], x[1], r); },
      [](X x, I i) { return std::pow(x[0](i) - x[1](i), 2); });
  add_loss(
      t, "l1_loss", {real, real}, [](const Tensors& x, Reduction r) { return l1_loss(x[0], x[1], r); },
      [](X x, I i) { return std::fabs(x[0](i) - x[1](i)); });
  add_loss(
      t, "huber_loss", {real, real}, [](const Tensors& x, Reduction r) { return huber_loss(x[0], x[1], r, 1.5F); },
      [](X x, I i) { return huber_term(x[0](i) - x[1](i), 1.5); });
  add_loss(
      t, "smooth_l1_loss", {real, real},
      [](const Tensors& x, Reduction r) { return smooth_l1_loss(x[0], x[1], r, 0.5F); },
      [](X x, I i) { return huber_term(x[0](i) - x[1](i), 0.5) * 2; });
  add_loss(
      t, "quantile_loss", {{kBatch, 2, 31}, {kBatch, 2}},
      [](const Tensors& x, Reduction r) {
        std::vector<float> quantiles;
        for (int step = 1; step < 32; ++step) quantiles.push_back(static_cast<float>(step) / 32);
        return quantile_loss(x[0], x[1], quantiles, r);
      },
      [](X x, I i) {
        const double error = x[1]({i[0], i[1]}) - x[0](i);
        const double quantile = static_cast<double>(i[2] + 1) / 32;
        return std::max(quantile * error, (quantile - 1) * error);
      });
  add_loss(
      t, "binary_cross_entropy", {probability, probability, positive({5}).without_gradient()},
      [](const Tensors& x, Reduction r) { return binary_cross_entropy(x[0], x[1], r, x[2]); },
      [](X x, I i) { return x[2](i) * binary_term(x[0](i), x[1](i), 1); });
  add_loss(
      t, "binary_cross_entropy_with_logits",
      {real, probability, positive({2, 1}).without_gradient(), positive({5}).without_gradient()},
      [](const Tensors& x, Reduction r) { return binary_cross_entropy_with_logits(x[0], x[1], r, x[2], x[3]); },
      [](X x, I i) { return x[2](i) * binary_term(1 / (1 + std::exp(-x[0](i))), x[1](i), x[3](i)); });
  add_loss(
      t, "kl_div", {real, probability}, [](const Tensors& x, Reduction r) { return kl_div(x[0], x[1], r); },
      [](X x, I i) { return x[1](i) * (std::log(x[1](i)) - x[0](i)); });
  add_loss(
      t, "kl_div with a log target", {real, real},
      [](const Tensors& x, Reduction r) { return kl_div(x[0], x[1], r, true); },
      [](X x, I i) { return std::exp(x[1](i)) * (x[1](i) - x[0](i)); });
}

struct ClassLoss {
  bool from_logits = true;
  float smoothing = 0;
  std::int64_t ignored = -100;
};

Array class_loss_of(const ClassLoss& loss, Reduction reduction, const Arrays& x) {
  const int axis = x[0].shape.rank() == 1 ? 0 : 1;
  const bool labelled = x[1].shape != x[0].shape;
  const Array labels{with(x[0].shape, axis, 1), x[1].values};
  const Array logs = loss.from_logits ? log_softmax_of(x[0], axis) : x[0];
  double total_weight = 0;
  const Array parts = generate(logs.shape, [&](const Index& i) {
    if (labelled && labels.integer(i) == loss.ignored) return 0.0;
    const double share = !labelled ? x[1](i) : labels.integer(i) == i[axis] ? 1 : 0;
    const double weight = optional(x, 2, {i[axis]}, 1);
    total_weight += share * weight;
    return -logs(i) * weight * (share * (1 - loss.smoothing) + loss.smoothing / static_cast<double>(logs.shape[axis]));
  });
  const Array terms = reduce(parts, {axis}, false, sum_of);
  return labelled && reduction == Reduction::mean ? Array{{}, {sum_of(terms.values) / total_weight}}
                                                  : reduced(terms, reduction);
}

void add_class_loss(Table& table, const char* name, std::initializer_list<Input> inputs, const ClassLoss& loss) {
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    table.add(
        with_reduction(name, reduction), inputs,
        [=](const Tensors& x) {
          const ClassLossOptions options = {reduction, optional(x, 2), loss.ignored, loss.smoothing};
          return loss.from_logits ? cross_entropy(x[0], x[1], options) : nll_loss(x[0], x[1], options);
        },
        [=](const Arrays& x) { return class_loss_of(loss, reduction, x); });
  }
}

void add_class_losses(Table& t) {
  const Input weights = positive({4}).without_gradient();
  add_class_loss(t, "cross_entropy", {{kBatch, 7}, integers({kBatch}, 0, 6)}, {});
  add_class_loss(t, "cross_entropy of one row", {{7}, integers({}, 0, 6, DType::i32)}, {});
  add_class_loss(t, "cross_entropy, smoothed", {{9, 4}, integers({9}, 0, 3)}, {true, 0.25F, 2});
  add_class_loss(t, "cross_entropy of images, weighted and smoothed",
                 {{2, 4, 3, 5}, integers({2, 3, 5}, -1, 3), weights}, {true, 0.25F, -1});
  add_class_loss(t, "cross_entropy against probabilities", {{3, 4, 2}, Input({3, 4, 2}, 0, 0.5), weights},
                 {true, 0.25F});
  add_class_loss(t, "nll_loss", {{9, 4}, integers({9}, 0, 4), weights}, {false, 0, 4});
}

}  // namespace

void add_layer_cases(Table& table) {
  add_products(table);
  add_convolutions(table);
  add_pooling(table);
  add_normalization(table);
  add_attentions(table);
  add_element_losses(table);
  add_class_losses(table);
}

}  // namespace torshq::op_cases
