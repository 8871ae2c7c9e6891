// Attention, a block of queries at a time: the block's scores stay in the second-level cache from the first product,
// through the mask and the softmax, to the second. The last keys are skipped where no query of a block sees them.
#include <algorithm>

#include "cpu/bundle.hpp"
#include "cpu/float/attention_block.hpp"
#include "cpu/walk.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/float/attention.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

std::int64_t AttentionBlock::queries_in_one(const KernelCall& call) {
  // Fewer queries than this would not repay packing the keys.
  constexpr std::int64_t kFewestQueries = 48, kScoresInCache = 128 * 1024;
  const std::int64_t queries = call.outputs[0].extent(-2), keys = call.inputs[Attention::kKey].extent(-2);
  return divide_up(queries, divide_up(queries, std::max(kFewestQueries, kScoresInCache / keys)));
}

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

AttentionMatrix AttentionBlock::temporary(std::int64_t columns) const {
  return {team_.scratch().take<float>(queries_ * columns), Layout::dense({queries_, columns})};
}

AttentionMatrix AttentionBlock::scaled_queries() const {
  const Operand& query = call_.inputs[Attention::kQuery];
  AttentionMatrix scaled = temporary(query.extent(-1));
  TORSHQ_DISPATCH(scale_rows)(dense_rows(own_rows(query)), attention_.scale, scaled.row(0));
  return scaled;
}

void AttentionBlock::multiply_keys(const AttentionMatrix& scores) const {
  AttentionMatrix key_columns = first_rows(call_.inputs[Attention::kKey], scores.layout.shape[1]);
  key_columns.layout = key_columns.layout.permuted({1, 0});
  multiply(scaled_queries(), key_columns, scores);
}

void AttentionBlock::mask(const AttentionMatrix& scores) const {
  const std::int64_t keys = scores.layout.shape[1];
  if (const Operand& given = call_.inputs[Attention::kMask]; given.present()) {
    AttentionMatrix entries = part_of(given, first_query_, queries_, keys);
    if (entries.layout.strides[1] != 1) entries = copied(entries, 0);
    const std::int64_t stride = entries.layout.strides[0];
    given.dtype == DType::boolean
        ? TORSHQ_DISPATCH(mask_rows<std::uint8_t>)(static_cast<const std::uint8_t*>(entries.data), stride, queries_,
                                                   keys, scores.row(0))
        : TORSHQ_DISPATCH(mask_rows<float>)(entries.row(0), stride, queries_, keys, scores.row(0));
  }
  for (std::int64_t query = 0; attention_.causal && query < queries_; ++query)
    std::fill(scores.row(query) + std::min(keys, keys_seen_by(query)), scores.row(query) + keys, kUnseen);
}

void AttentionBlock::softmax(const AttentionMatrix& scores, const AttentionMatrix& weights) const {
  run_softmax({}, {{scores.operand()}, {weights.operand()}, {}, team_});
}

void AttentionBlock::weigh_values(const AttentionMatrix& scores) const {
  const std::int64_t keys = scores.layout.shape[1];
  softmax(scores, scores);
  multiply(scores, first_rows(call_.inputs[Attention::kValue], keys), own_rows(call_.outputs[0]));
}

void AttentionBlock::give_zeros() const {
  const AttentionMatrix result = own_rows(call_.outputs[0]);
  std::fill_n(result.row(0), result.layout.numel(), 0.0F);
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

void AttentionBlock::multiply(const AttentionMatrix& a, const AttentionMatrix& b,
                              const AttentionMatrix& product) const {
  const Scratch::Frame frame(team_.scratch());
  Operand inputs[Matmul::kInputs];
  inputs[Matmul::kA] = a.operand();
  inputs[Matmul::kB] = b.operand();
  run_matmul({{}, {}, attention_.exact}, {{inputs, Matmul::kInputs}, {product.operand(), Operand()}, {}, team_});
}

AttentionMatrix AttentionBlock::copied(const AttentionMatrix& matrix, std::int64_t first) const {
  const std::int64_t length = matrix.layout.shape[1], size = static_cast<std::int64_t>(dtype_size(matrix.dtype));
  auto* const copy = team_.scratch().take<std::byte>(matrix.layout.numel() * size);
  Walk(matrix.operand()).read(first * length, matrix.layout.numel() - first * length, copy + first * length * size);
  return {copy, Layout::dense(matrix.layout.shape), matrix.dtype};
}

FloatRows AttentionBlock::dense_rows(const AttentionMatrix& matrix, std::int64_t first) const {
  const bool will_do = matrix.layout.strides[1] == 1 || first >= matrix.layout.shape[0];
  const AttentionMatrix& dense = will_do ? matrix : copied(matrix, first);
  return {dense.row(0), dense.layout.strides[0], dense.layout.shape[0], dense.layout.shape[1]};
}

void run_attention(const Attention& attention, const KernelCall& call) {
  const Operand& output = call.outputs[0];
  const Operand& key = call.inputs[Attention::kKey];
  const std::int64_t queries = output.extent(-2), each = AttentionBlock::queries_in_one(call);
  const std::int64_t blocks = divide_up(queries, each), matrices = output.numel() / (queries * output.extent(-1));
  const std::int64_t block_cost = each * key.extent(-2) * (key.extent(-1) + output.extent(-1)) / 4 + 1;
  share_items(call.team, matrices * blocks, block_cost, [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
    for (std::int64_t item = first; item < last; ++item) {
      const Scratch::Frame frame(scratch);
      const std::int64_t query = item % blocks * each;
      const AttentionBlock block(attention, call, scratch, item / blocks, query, std::min(each, queries - query));
      const std::int64_t keys = block.keys_seen();
      if (keys == 0) {
        block.give_zeros();
        continue;
      }
      const AttentionMatrix scores = block.temporary(keys);
      block.multiply_keys(scores);
      block.mask(scores);
      block.weigh_values(scores);
    }
  });
}

}  // namespace torshq::detail
