// Cases for views, joins, indexing and padding.
#include <algorithm>

#include "op_cases.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::op_cases {
namespace {

Shape with_batch(const Array& x, const Shape& rest) { return detail::joined({x.shape[0]}, rest); }

// On x [batch, 4, 6]. The result is [batch, rest...], and `source` gives the index in x of each of its elements.
void add_move(Table& table, const std::string& name, Tensor (*op)(const Tensor&), const Shape& rest,
              Index (*source)(const Index&)) {
  const Call call = [op](const Tensors& x) { return op(x[0]); };
  const Reference reference = [rest, source](const Arrays& x) {
    return generate(with_batch(x[0], rest), [&](const Index& i) { return x[0](source(i)); });
  };
  table.add(name, {{kBatch, 4, 6}}, call, reference);
  table.add(name + " of bytes", {integers({kBatch, 4, 6}, -100, 100, DType::i8)}, call, reference, DType::i8);
}

void add_views(Table& t) {
  using I = const Index&;
  add_move(
      t, "reshape",
      [](const Tensor& x) {
        return reshape(x, {-1, 8, 3});
      },
      {8, 3},
      [](I i) {
        return Index{i[0], i[1] / 2, i[1] % 2 * 3 + i[2]};
      });
  add_move(
      t, "flatten", [](const Tensor& x) { return flatten(x, 1); }, {24},
      [](I i) {
        return Index{i[0], i[1] / 6, i[1] % 6};
      });
  add_move(
      t, "unflatten",
      [](const Tensor& x) {
        return unflatten(x, -1, {2, 3});
      },
      {4, 2, 3},
      [](I i) {
        return Index{i[0], i[1], i[2] * 3 + i[3]};
      });
  add_move(
      t, "unsqueeze", [](const Tensor& x) { return unsqueeze(x, -2); }, {4, 1, 6},
      [](I i) {
        return Index{i[0], i[1], i[3]};
      });
  add_move(
      t, "squeeze", [](const Tensor& x) { return squeeze(narrow(x, 1, 2, 1)); }, {6},
      [](I i) {
        return Index{i[0], 2, i[1]};
      });
  add_move(
      t, "squeeze of one axis", [](const Tensor& x) { return squeeze(squeeze(narrow(x, 2, 5, 1), -1), 1); }, {4},
      [](I i) {
        return Index{i[0], i[1], 5};
      });
  add_move(
      t, "transpose", [](const Tensor& x) { return transpose(x, -1, 1); }, {6, 4},
      [](I i) {
        return Index{i[0], i[2], i[1]};
      });
  add_move(
      t, "permute",
      [](const Tensor& x) {
        return permute(unflatten(x, 2, {2, 3}), {0, 2, -1, 1});
      },
      {2, 3, 4},
      [](I i) {
        return Index{i[0], i[3], i[1] * 3 + i[2]};
      });
  add_move(
      t, "expand",
      [](const Tensor& x) {
        return expand(unsqueeze(x, 1), {-1, 2, 4, -1});
      },
      {2, 4, 6},
      [](I i) {
        return Index{i[0], i[2], i[3]};
      });
  add_move(
      t, "contiguous", [](const Tensor& x) { return contiguous(transpose(x, 1, 2)); }, {6, 4},
      [](I i) {
        return Index{i[0], i[2], i[1]};
      });
  add_move(
      t, "slice", [](const Tensor& x) { return slice(x, 2, -5, 99, 2); }, {4, 3},
      [](I i) { return with(i, 2, 1 + 2 * i[2]); });
  add_move(
      t, "select", [](const Tensor& x) { return select(x, 1, -3); }, {6},
      [](I i) {
        return Index{i[0], 1, i[1]};
      });
  add_move(
      t, "split", [](const Tensor& x) { return split(x, 4, 2).at(1); }, {4, 2},
      [](I i) { return with(i, 2, 4 + i[2]); });
  add_move(
      t, "chunk", [](const Tensor& x) { return chunk(x, 3, 1).at(1); }, {2, 6},
      [](I i) { return with(i, 1, 2 + i[1]); });
  add_move(
      t, "split_with_sizes and concat",
      [](const Tensor& x) {
        const Tensors pieces = split_with_sizes(x, {1, 0, 5}, -1);
        return concat({pieces[2], pieces[1], pieces[0]}, -1);
      },
      {4, 6}, [](I i) { return with(i, 2, (i[2] + 1) % 6); });
  add_move(
      t, "unbind and stack", [](const Tensor& x) { return stack(unbind(x, 1), 2); }, {6, 4},
      [](I i) {
        return Index{i[0], i[2], i[1]};
      });
  add_move(
      t, "repeat",
      [](const Tensor& x) {
        return repeat(x, {1, 2, 3});
      },
      {8, 18},
      [](I i) {
        return Index{i[0], i[1] % 4, i[2] % 6};
      });
  add_move(
      t, "flip",
      [](const Tensor& x) {
        return flip(x, {-1, 1});
      },
      {4, 6},
      [](I i) {
        return Index{i[0], 3 - i[1], 5 - i[2]};
      });
  add_move(
      t, "roll", [](const Tensor& x) { return roll(x, 8, -1); }, {4, 6},
      [](I i) { return with(i, 2, (i[2] + 4) % 6); });
  add_move(
      t, "roll backwards", [](const Tensor& x) { return roll(x, -1, 1); }, {4, 6},
      [](I i) { return with(i, 1, (i[1] + 1) % 4); });
  add_move(
      t, "pad by reflection",
      [](const Tensor& x) {
        return pad(x, {2, 3, -1, 0}, PadMode::reflect);
      },
      {3, 11},
      [](I i) {
        constexpr std::int64_t kColumns[] = {2, 1, 0, 1, 2, 3, 4, 5, 4, 3, 2};
        return Index{i[0], i[1] + 1, kColumns[i[2]]};
      });
  add_move(
      t, "pad by replication",
      [](const Tensor& x) {
        return pad(x, {0, 2, 5, 1}, PadMode::replicate);
      },
      {10, 8},
      [](I i) {
        return Index{i[0], std::clamp<std::int64_t>(i[1] - 5, 0, 3), std::min<std::int64_t>(i[2], 5)};
      });
  add_move(
      t, "pad circularly",
      [](const Tensor& x) {
        return pad(x, {2, 1}, PadMode::circular);
      },
      {4, 9}, [](I i) { return with(i, 2, (i[2] + 4) % 6); });
}

void add_joins(Table& t) {
  t.add(
      "concat", {{kBatch, 2, 5}, {kBatch, 4, 5}},
      [](const Tensors& x) {
        return concat({x[0], x[1], x[0]}, 1);
      },
      [](const Arrays& x) {
        return generate(with(x[0].shape, 1, 8), [&](const Index& i) {
          return i[1] % 6 < 2 ? x[0](with(i, 1, i[1] % 6)) : x[1](with(i, 1, i[1] - 2));
        });
      });
  t.add(
      "overlapping slices", {{kBatch, 6}},
      [](const Tensors& x) { return narrow(x[0], 1, 0, 4) * narrow(x[0], 1, 2, 4); },
      [](const Arrays& x) {
        return generate(with(x[0].shape, 1, 4), [&](const Index& i) { return x[0](i) * x[0](with(i, 1, i[1] + 2)); });
      });
  t.add(
      "slice_update", {{kBatch, 7, 4}, {kBatch, 2, 4}},
      [](const Tensors& x) { return slice_update(x[0], x[1], 1, 2, 3); },
      [](const Arrays& x) {
        return generate(x[0].shape,
                        [&](const Index& i) { return i[1] % 3 == 2 ? x[1](with(i, 1, i[1] / 3)) : x[0](i); });
      });
  t.add(
      "slice_update at an offset that is data", {{kBatch, 7, 4}, {kBatch, 2, 4}, integers({1}, 1, 5)},
      [](const Tensors& x) { return slice_update(x[0], x[1], -2, x[2]); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) {
          const std::int64_t row = i[1] - x[2].integer({0});
          return row == 0 || row == 1 ? x[1](with(i, 1, row)) : x[0](i);
        });
      });
  t.add(
      "pad with a constant", {{kBatch, 4, 6}},
      [](const Tensors& x) {
        return pad(x[0], {2, -1, 0, 3}, PadMode::constant, 1.5);
      },
      [](const Arrays& x) {
        return generate(with_batch(x[0], {7, 7}),
                        [&](const Index& i) { return i[1] >= 4 || i[2] < 2 ? 1.5 : x[0](with(i, 2, i[2] - 2)); });
      });
}

void add_indexing(Table& t) {
  t.add(
      "gather", {{kBatch, 5, 4}, integers({kBatch, 7, 2}, 0, 4)},
      [](const Tensors& x) { return gather(x[0], 1, x[1]); },
      [](const Arrays& x) {
        return generate(x[1].shape, [&](const Index& i) { return x[0](with(i, 1, x[1].integer(i))); });
      });
  t.add(
      "gather of integers", {integers({4, 6}, -99, 99), integers({kBatch, 2}, 0, 5, DType::i32)},
      [](const Tensors& x) { return gather(x[0], -1, x[1]); },
      [](const Arrays& x) {
        return generate(x[1].shape, [&](const Index& i) { return x[0](with(i, 1, x[1].integer(i))); });
      },
      DType::i64);
  t.add(
      "index_select", {{2, 5, 4}, integers({kBatch, 3}, 0, 4)},
      [](const Tensors& x) { return index_select(x[0], 1, x[1]); },
      [](const Arrays& x) {
        return generate({2, x[1].shape[0], 3, 4}, [&](const Index& i) {
          return x[0]({i[0], x[1].integer({i[1], i[2]}), i[3]});
        });
      });
  t.add(
      "index_select by one number", {{kBatch, 5}, integers({}, 0, 4)},
      [](const Tensors& x) { return index_select(x[0], -1, x[1]); },
      [](const Arrays& x) {
        return generate({x[0].shape[0]}, [&](const Index& i) { return x[0]({i[0], x[1].integer({})}); });
      });
  t.add(
      "embedding", {integers({kBatch, 4}, 0, 5, DType::i32), {6, 5}},
      [](const Tensors& x) { return embedding(x[0], x[1]); },
      [](const Arrays& x) {
        return generate(with_batch(x[0], {4, 5}), [&](const Index& i) {
          return x[1]({x[0].integer({i[0], i[1]}), i[2]});
        });
      });
  t.add(
      "scatter_add", {{kBatch, 4, 3}, integers({kBatch, 6, 2}, 0, 3), {kBatch, 7, 2}},
      [](const Tensors& x) { return scatter_add(x[0], 1, x[1], x[2]); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) {
          return x[0](i) + total({6}, [&](const Index& j) {
                   return i[2] < 2 && x[1].integer(with(i, 1, j[0])) == i[1] ? x[2](with(i, 1, j[0])) : 0;
                 });
        });
      });
  t.add(
      "one_hot", {integers({kBatch, 2}, 0, 4)}, [](const Tensors& x) { return one_hot(x[0], 5); },
      [](const Arrays& x) {
        return generate(with_batch(x[0], {2, 5}), [&](const Index& i) {
          return x[0].integer({i[0], i[1]}) == i[2] ? 1.0 : 0.0;
        });
      },
      DType::i64);
  t.add(
      "tril", {{kBatch, 4, 6}}, [](const Tensors& x) { return tril(x[0], 1); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return i[2] <= i[1] + 1 ? x[0](i) : 0; });
      });
  t.add(
      "triu of booleans", {booleans({kBatch, 6, 4})}, [](const Tensors& x) { return triu(x[0], -2); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return i[2] >= i[1] - 2 ? x[0](i) : 0; });
      },
      DType::boolean);

  const Call cumulate = [](const Tensors& x) { return cumsum(x[0], 1); };
  const Reference cumulated = [](const Arrays& x) {
    return generate(x[0].shape, [&](const Index& i) {
      return total({i[1] + 1}, [&](const Index& j) { return x[0](with(i, 1, j[0])); });
    });
  };
  t.add("cumsum", {{kBatch, 11, 2}}, cumulate, cumulated);
  t.add("cumsum of bytes", {integers({kBatch, 8}, 0, 255, DType::u8)}, cumulate, cumulated, DType::i64);
}

}  // namespace

void add_arrangement_cases(Table& table) {
  add_views(table);
  add_joins(table);
  add_indexing(table);
}

}  // namespace torshq::op_cases
