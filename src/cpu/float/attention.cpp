// Attention, a block of queries at a time: the block's scores stay in the second-level cache from the first product,
// through the mask and the softmax, to the second. The last keys are skipped where no query of a block sees them.
#include <algorithm>

#include "cpu/bundle.hpp"
#include "cpu/float/attention_block.hpp"
#include "cpu/float/product.hpp"
#include "cpu/map/loops.hpp"
#include "cpu/rows.hpp"
#include "cpu/walk.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/float/attention.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

// A cache's empty end would add exact zeros, so the cost follows its length and not its capacity.
std::int64_t AttentionBlock::keys_seen() const {
  const std::int64_t keys = keys_seen_by(queries_ - 1);
  const Operand& mask = call_.inputs[Attention::kMask];
  if (!mask.present()) return keys;
  const void* const entries = part_of(mask, first_query_, queries_, keys).data;
  const auto is_masked = [&](std::int64_t at) {
    return mask.dtype == DType::boolean ? static_cast<const std::uint8_t*>(entries)[at] == 0
                                        : static_cast<const float*>(entries)[at] == kUnseen;
  };
  const std::int64_t row_step = mask.stride(-2), step = mask.stride(-1);
  std::int64_t seen = 0;
  for (std::int64_t query = row_step == 0 ? 1 : queries_; query-- > 0;) {
    std::int64_t end = keys;
    while (end > seen && is_masked(query * row_step + (end - 1) * step)) --end;
    seen = end;
  }
  return seen;
}

float AttentionBlock::factor_of(Attention::Input query_or_key) const {
  const std::size_t place = std::size_t{Attention::kInputs} + query_or_key;
  const std::size_t end = call_.inputs.size() - (call_.outputs[0].dtype == DType::u8 ? 2 : 0);
  return place < end && call_.inputs[place].present() ? *call_.inputs[place].as<float>() : 1;
}

AttentionMatrix AttentionBlock::temporary(std::int64_t columns) const {
  return {scratch_.take<float>(queries_ * columns), Layout::dense({queries_, columns})};
}

AttentionMatrix AttentionBlock::aligned_temporary(std::int64_t columns) const {
  // An odd number of lines keeps the rows in different cache sets.
  AttentionMatrix matrix = temporary((divide_up(columns, f32::kLineFloats) | 1) * f32::kLineFloats);
  matrix.layout.shape[1] = columns;
  return matrix;
}

AttentionMatrix AttentionBlock::scaled_queries() const {
  const Operand& query = call_.inputs[Attention::kQuery];
  AttentionMatrix scaled = temporary(query.extent(-1));
  const FloatRows rows = dense_rows(own_rows(query));
  TORSHQ_DISPATCH(scale_rows)(rows, factor_of(Attention::kQuery), attention_.scale, scaled.row(0));
  return scaled;
}

AttentionMatrix AttentionBlock::scaled_keys(std::int64_t first, std::int64_t end) const {
  AttentionMatrix keys = some_rows(call_.inputs[Attention::kKey], first, end);
  if (factor_of(Attention::kKey) == 1) return keys;
  AttentionMatrix scaled{scratch_.take<float>(keys.layout.numel()), Layout::dense(keys.layout.shape)};
  TORSHQ_DISPATCH(scale_rows)(dense_rows(keys), factor_of(Attention::kKey), 1, scaled.row(0));
  return scaled;
}

void AttentionBlock::mask(const AttentionMatrix& scores) const {
  const std::int64_t keys = scores.layout.shape[1];
  if (const Operand& given = call_.inputs[Attention::kMask]; given.present()) {
    AttentionMatrix entries = part_of(given, first_query_, queries_, keys);
    if (entries.layout.strides[1] != 1) entries = copied(entries, 0);
    const std::int64_t stride = entries.layout.strides[0];
    const f32::Rows rows{scores.row(0), scores.layout.strides[0]};
    if (given.dtype == DType::boolean) {
      const auto* const flags = static_cast<const std::uint8_t*>(entries.data);
      TORSHQ_DISPATCH(mask_rows<std::uint8_t>)(flags, stride, queries_, keys, rows);
    } else {
      TORSHQ_DISPATCH(mask_rows<float>)(entries.row(0), stride, queries_, keys, rows);
    }
  }
  for (std::int64_t query = 0; attention_.causal && query < queries_; ++query)
    std::fill(scores.row(query) + std::min(keys, keys_seen_by(query)), scores.row(query) + keys, kUnseen);
}

void AttentionBlock::softmax(const AttentionMatrix& scores) const {
  softmax_of_rows(dense_rows(scores), scores.row(0));
}

AttentionMatrix AttentionBlock::result() const {
  const AttentionMatrix own = own_rows(call_.outputs[0]);
  if (own.dtype != DType::f32 || !own.layout.is_dense()) return temporary(own.layout.shape[1]);
  return {own.data, Layout::dense(own.layout.shape)};
}

void AttentionBlock::give(const AttentionMatrix& result) const {
  const AttentionMatrix own = own_rows(call_.outputs[0]);
  if (own.data == result.data) return;
  const std::int64_t columns = own.layout.shape[1];
  if (own.dtype == DType::f32) {
    return f32::routines().copy(result.row(0), result.layout.strides[0], {own.row(0), own.layout.strides[0]}, queries_,
                                columns);
  }
  const AttentionMatrix dense = result.layout.is_dense() ? result : copied(result, 0);
  auto* const codes = scratch_.take<std::uint8_t>(queries_ * columns);
  write_result_codes(attention_.coded, call_, dense.row(0), queries_ * columns, codes);
  Walk(own.operand()).write(0, queries_ * columns, codes);
}

void AttentionBlock::give_zeros() const {
  const AttentionMatrix zeros = result();
  std::fill_n(zeros.row(0), zeros.layout.numel(), 0.0F);
  give(zeros);
}

std::int64_t AttentionBlock::keys_seen_by(std::int64_t query) const {
  const std::int64_t keys = call_.inputs[Attention::kKey].extent(-2);
  const std::int64_t later_queries = call_.outputs[0].extent(-2) - 1 - first_query_ - query;
  return attention_.causal ? std::max<std::int64_t>(keys - later_queries, 0) : keys;
}

AttentionMatrix AttentionBlock::part_of(const Operand& operand, std::int64_t first_row, std::int64_t rows,
                                        std::int64_t columns) const {
  std::int64_t offset = first_row * operand.stride(-2);
  std::int64_t rest = matrix_;
  for (int axis = operand.layout->rank() - 3; axis >= 0; --axis) {
    offset += rest % operand.extent(axis) * operand.stride(axis);
    rest /= operand.extent(axis);
  }
  return {operand.as<std::byte>() + offset * static_cast<std::int64_t>(dtype_size(operand.dtype)),
          {{rows, columns}, {operand.stride(-2), operand.stride(-1)}, 0},
          operand.dtype};
}

AttentionMatrix AttentionBlock::copied(const AttentionMatrix& matrix, std::int64_t first) const {
  const std::int64_t length = matrix.layout.shape[1], size = static_cast<std::int64_t>(dtype_size(matrix.dtype));
  auto* const copy = scratch_.take<std::byte>(matrix.layout.numel() * size);
  Walk(matrix.operand()).read(first * length, matrix.layout.numel() - first * length, copy + first * length * size);
  return {copy, Layout::dense(matrix.layout.shape), matrix.dtype};
}

FloatRows AttentionBlock::dense_rows(const AttentionMatrix& matrix, std::int64_t first) const {
  const bool will_do = matrix.layout.strides[1] == 1 || first >= matrix.layout.shape[0];
  const AttentionMatrix& dense = will_do ? matrix : copied(matrix, first);
  return {dense.row(0), dense.layout.strides[0], dense.layout.shape[0], dense.layout.shape[1]};
}

AttentionProducts::AttentionProducts(const Attention& attention, const KernelCall& call, Scratch& scratch, bool of_keys,
                                     bool of_values)
    : call_(call), scratch_(scratch), exact_(attention.exact) {
  if (!(of_keys || of_values) || !packs_once(call)) return;
  const std::int64_t keys = call.inputs[Attention::kKey].extent(-2), width = call.inputs[Attention::kKey].extent(-1);
  steps_ = f32::progression(std::max(keys, width), 1, scratch);
  if (of_keys) keys_.panels = f32::take_panels(isa_, width, keys, scratch);
  if (of_values) values_.panels = f32::take_panels(isa_, keys, call.outputs[0].extent(-1), scratch);
}

bool AttentionProducts::packs_once(const KernelCall& call) {
  constexpr std::int64_t kFewestQueries = 25, kMostFloats = std::int64_t{1} << 20;
  const Operand &key = call.inputs[Attention::kKey], &value = call.inputs[Attention::kValue];
  return call.outputs[0].extent(-2) >= kFewestQueries &&
         key.extent(-2) * (key.extent(-1) + (value.present() ? value.extent(-1) : 0)) <= kMostFloats;
}

std::int64_t AttentionProducts::queries_in_block(const KernelCall& call) {
  const std::int64_t queries = call.outputs[0].extent(-2);
  return queries < 2 * AttentionBlock::kQueries ? queries : AttentionBlock::kQueries;
}

std::int64_t AttentionProducts::Packed::count_for(const AttentionMatrix& tokens) {
  if (std::exchange(source, tokens.data) != tokens.data) count = 0;
  return count;
}

AttentionMatrix AttentionProducts::scores(const AttentionBlock& block, std::int64_t keys) {
  const auto as_columns = [&](std::int64_t first, std::int64_t end) {
    AttentionMatrix columns = block.scaled_keys(first, end);
    columns.layout = columns.layout.permuted({1, 0});
    return columns;
  };
  if (steps_ == nullptr) {
    AttentionMatrix products = block.temporary(keys);
    multiply(block.scaled_queries(), as_columns(0, keys), products);
    return products;
  }
  // A panel at a time, so that scaled keys are packed from the nearest cache.
  while (keys_.count_for(block.first_rows(call_.inputs[Attention::kKey], keys)) < keys) {
    const Scratch::Frame frame(scratch_);
    const std::int64_t first = keys_.count / isa_.panel * isa_.panel;
    keys_.count = std::min(keys, first + isa_.panel);
    pack(as_columns(first, keys_.count), f32::panels_from(isa_, keys_.panels, 0, first));
  }
  AttentionMatrix products = block.aligned_temporary(keys);
  multiply(block.scaled_queries(), keys_.panels, products);
  return products;
}

void AttentionProducts::weigh_values(const AttentionBlock& block, const AttentionMatrix& weights,
                                     const AttentionMatrix& result) {
  const std::int64_t keys = weights.layout.shape[1];
  const Operand& value = call_.inputs[Attention::kValue];
  if (value.dtype != DType::f32) round_weights(weights, value.dtype);
  if (steps_ == nullptr) return multiply(weights, widened(block.first_rows(value, keys)), result);
  while (values_.count_for(block.first_rows(value, keys)) < keys) {
    const Scratch::Frame frame(scratch_);
    const std::int64_t first = values_.count;
    values_.count = std::min(keys, first + isa_.panel);
    pack(widened(block.some_rows(value, first, values_.count)), f32::panels_from(isa_, values_.panels, first, 0));
  }
  multiply(weights, values_.panels, result);
}

AttentionMatrix AttentionProducts::widened(const AttentionMatrix& values) const {
  if (values.dtype == DType::f32) return values;
  AttentionMatrix wide{scratch_.take<float>(values.layout.numel()), Layout::dense(values.layout.shape)};
  const std::int64_t length = values.layout.shape[1];
  auto* const spare = scratch_.take<std::uint16_t>(length);
  const Walk halves(values.operand());
  const MapLoop widen = load_loop(values.dtype);
  for (std::int64_t row = 0; row < values.layout.shape[0]; ++row)
    widen(wide.row(row), halves.view(row * length, length, spare), nullptr, nullptr, static_cast<int>(length), {});
  return wide;
}

void AttentionProducts::round_weights(const AttentionMatrix& weights, DType type) const {
  constexpr std::int64_t kPiece = 1024;
  std::uint16_t halves[kPiece];
  const MapLoop narrow = store_loop(type), widen = load_loop(type);
  for (std::int64_t row = 0; row < weights.layout.shape[0]; ++row) {
    for (std::int64_t at = 0; at < weights.layout.shape[1]; at += kPiece) {
      const auto count = static_cast<int>(std::min(kPiece, weights.layout.shape[1] - at));
      narrow(halves, weights.row(row) + at, nullptr, nullptr, count, {});
      widen(weights.row(row) + at, halves, nullptr, nullptr, count, {});
    }
  }
}

void AttentionProducts::pack(const AttentionMatrix& b, const f32::Panels& panels) const {
  const Scratch::Frame frame(scratch_);
  const Layout& layout = b.layout;
  isa_.pack({b.row(0), f32::progression(layout.shape[0], layout.strides[0], scratch_), layout.strides[1]}, panels,
            layout.shape[0], layout.shape[1]);
}

void AttentionProducts::multiply(const AttentionMatrix& a, const f32::Panels& b, const AttentionMatrix& product) const {
  const Scratch::Frame frame(scratch_);
  f32::Product tiles;
  tiles.rows = a.layout.shape[0];
  tiles.depth = a.layout.shape[1];
  tiles.columns = product.layout.shape[1];
  tiles.a = {a.row(0), f32::progression(tiles.rows, a.layout.strides[0], scratch_), steps_};
  tiles.panels = b;
  tiles.reading = f32::Product::Reading::packed;
  tiles.exact = exact_;
  f32::multiply(isa_, tiles, {product.row(0), product.layout.strides[0]}, scratch_);
}

void AttentionProducts::multiply(const AttentionMatrix& a, const AttentionMatrix& b,
                                 const AttentionMatrix& product) const {
  const Scratch::Frame frame(scratch_);
  const Team alone(scratch_);
  Operand inputs[Matmul::kInputs];
  inputs[Matmul::kA] = a.operand();
  inputs[Matmul::kB] = b.operand();
  run_matmul({{}, {}, exact_}, {{inputs, Matmul::kInputs}, {product.operand(), Operand()}, {}, alone});
}

void share_attention_blocks(const Attention& attention, const KernelCall& call, std::int64_t each,
                            std::int64_t block_cost, FunctionRef<void(Scratch&, AttentionBlockLoop)> share) {
  const Operand& output = call.outputs[0];
  const std::int64_t queries = output.extent(-2);
  const std::int64_t blocks = divide_up(queries, each), matrices = output.numel() / (queries * output.extent(-1));
  // Each task packs the keys of the matrices that it touches, so it takes whole ones if they go round.
  const bool by_matrices = matrices % call.team.size() == 0 || matrices >= 4 * std::int64_t{call.team.size()};
  const std::int64_t together = by_matrices ? blocks : 1;
  share_items(call.team, matrices * blocks / together, together * block_cost,
              [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
                const Scratch::Frame frame(scratch);
                share(scratch, [&](FunctionRef<void(const AttentionBlock&)> run) {
                  for (std::int64_t item = first * together; item < last * together; ++item) {
                    const Scratch::Frame block_frame(scratch);
                    const std::int64_t query = item % blocks * each;
                    run({attention, call, scratch, item / blocks, query, std::min(each, queries - query)});
                  }
                });
              });
}

void run_attention(const Attention& attention, const KernelCall& call) {
  const Operand& key = call.inputs[Attention::kKey];
  const std::int64_t each = AttentionProducts::queries_in_block(call);
  const std::int64_t block_cost = each * key.extent(-2) * (key.extent(-1) + call.outputs[0].extent(-1)) / 4 + 1;
  share_attention_blocks(attention, call, each, block_cost, [&](Scratch& scratch, AttentionBlockLoop for_each_block) {
    AttentionProducts products(attention, call, scratch, true, true);
    for_each_block([&](const AttentionBlock& block) {
      const std::int64_t keys = block.keys_seen();
      if (keys == 0) return block.give_zeros();
      const AttentionMatrix scores = products.scores(block, keys), result = block.result();
      block.mask(scores);
      block.softmax(scores);
      products.weigh_values(block, scores, result);
      block.give(result);
    });
  });
}

}  // namespace torshq::detail
