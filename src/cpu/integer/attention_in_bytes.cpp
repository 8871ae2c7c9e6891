// Attention on integers. A matrix's keys and values are packed as a layer's weights are, and go through the same tiles.
#include "cpu/float/attention_block.hpp"
#include "cpu/integer/block_kernels.hpp"
#include "cpu/integer/row_codes.hpp"
#include "cpu/softmax_parts.hpp"

namespace torshq::detail {
namespace {

// The keys, or the transposed values, of one matrix at a time.
struct PackedTokens {
  PackedTokens(std::int64_t rows, std::int64_t depth, int bits, Scratch& scratch)
      : layout(CodeMatrix{bits == 0 ? 0 : rows, depth}),
        qmax(static_cast<float>((1 << bits) / 2 - 1)),
        bytes(scratch.take<std::uint8_t>(layout.bytes)) {}

  // Heads that share their keys find them packed.
  void turn_to(const AttentionMatrix& matrix) {
    if (std::exchange(source, matrix.data) == matrix.data) return;
    std::fill(bytes + layout.scales_at, bytes + layout.bytes, 0);
    count = 0;
  }
  float* scales() const { return reinterpret_cast<float*>(bytes + layout.scales_at); }
  std::int32_t* sums() const { return reinterpret_cast<std::int32_t*>(bytes + layout.sums_at); }

  PackedLayout layout;
  float qmax;
  std::uint8_t* bytes;
  const void* source = nullptr;
  std::int64_t count = 0;  // of the first tokens, which are packed
};

// A block's queries or weights, as codes.
struct ByteRows {
  ByteRows(std::int64_t rows, std::int64_t depth, Scratch& scratch)
      : count(rows),
        stride(divide_up(depth, kMostLanes) * kMostLanes),
        codes(scratch.take<std::uint8_t>(rows * stride)),
        scales(scratch.take<float>(rows)),
        lifts(scratch.take<std::int32_t>(rows)) {}

  std::int64_t count, stride;
  std::uint8_t* codes;
  float* scales;
  std::int32_t* lifts;
};

// A row of codes is written in whole vectors. Packing goes on from the tokens that are packed already.
struct AttentionRowKernels {
  void (*pack_keys)(const FloatRows& keys, float factor, PackedTokens& packed);
  void (*pack_value_quad)(const FloatRows& values, PackedTokens& packed, float* value_scales);
  void (*take_logarithms)(const float* x, std::int64_t length, float* logarithms);
  void (*weigh_in_bytes)(const FloatRows& scores, const float* scales, const float* logarithms, const ByteRows& bytes);
  void (*scale_sums)(const BlockProduct& block, std::int64_t columns, float* products, std::int64_t stride);
};

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/integer/attention_rows.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

static_assert(IntegerAttention::kMostTerms <= 4 * kSpanQuads);

// One thread's share of the blocks.
class IntegerAttentionTask {
 public:
  IntegerAttentionTask(const IntegerAttention& attention, const Attention& floats, const KernelCall& call,
                       Scratch& scratch)
      : attention_(attention),
        call_(call),
        scratch_(scratch),
        floats_(floats, call, scratch, attention.key_bits == 0, has_values() && attention.value_bits == 0),
        key_count_(call.inputs[Attention::kKey].extent(-2)),
        keys_(key_count_, call.inputs[Attention::kKey].extent(-1), attention.key_bits, scratch),
        values_(call.outputs[0].extent(-1), key_count_, has_values() ? attention.value_bits : 0, scratch),
        value_scales_(scratch.take<float>(key_count_)),
        value_logarithms_(scratch.take<float>(key_count_)) {}

  void run(const AttentionBlock& block) {
    const std::int64_t seen = block.keys_seen(), keys = has_values() ? seen : key_count_;
    if (seen == 0) return block.give_zeros();
    const AttentionMatrix scores = attention_.key_bits != 0 ? multiply_keys(block, keys) : floats_.scores(block, keys);
    block.mask(scores);
    if (!has_values() || attention_.value_bits == 0) block.softmax(scores);
    if (!has_values()) return block.give(scores);
    const AttentionMatrix result = block.result();
    attention_.value_bits != 0 ? weigh_values(block, scores, result) : floats_.weigh_values(block, scores, result);
    block.give(result);
  }

 private:
  static constexpr std::int64_t kStripRows = AttentionBlock::kQueries;
  static_assert(kStripRows % kSumStripRows == 0);

  bool has_values() const { return call_.inputs[Attention::kValue].present(); }

  // In whole quads.
  void pack_values(const AttentionBlock& block, std::int64_t wanted) {
    const AttentionMatrix values =
        block.first_rows(call_.inputs[Attention::kValue], std::min(key_count_, divide_up(wanted, 4) * 4));
    values_.turn_to(values);
    const std::int64_t before = values_.count;
    const FloatRows rows = block.dense_rows(values, before);
    std::fill_n(values_.scales(), rows.length, 1.0F);
    while (values_.count < wanted) rows_.pack_value_quad(rows, values_, value_scales_);
    rows_.take_logarithms(value_scales_ + before, values_.count - before, value_logarithms_ + before);
  }

  AttentionMatrix multiply_keys(const AttentionBlock& block, std::int64_t count) {
    const AttentionMatrix keys = block.first_rows(call_.inputs[Attention::kKey], count);
    keys_.turn_to(keys);
    rows_.pack_keys(block.dense_rows(keys, keys_.count), block.factor_of(Attention::kKey), keys_);
    AttentionMatrix scores = block.aligned_temporary(count);
    const ByteRows queries(scores.layout.shape[0], keys_.layout.depth, scratch_);
    auto* const zeros = scratch_.take<float>(queries.count);
    quantize_each_row(block.dense_rows(block.scaled_queries()), {queries.codes, queries.stride, queries.scales, zeros});
    for (std::int64_t row = 0; row < queries.count; ++row) {
      queries.lifts[row] = tiles_.neutral - static_cast<std::int32_t>(zeros[row]);
      std::uint8_t* const codes = queries.codes + row * queries.stride;
      std::fill(codes + keys_.layout.depth, codes + 4 * keys_.layout.quads, static_cast<std::uint8_t>(zeros[row]));
    }
    multiply(queries, keys_, keys_.layout.depth, scores);
    return scores;
  }

  void weigh_values(const AttentionBlock& block, const AttentionMatrix& scores, const AttentionMatrix& result) {
    const std::int64_t seen = scores.layout.shape[1];
    pack_values(block, seen);
    const std::int64_t depth = values_.count;  // a lift applies to the sums of all that are packed
    const ByteRows weights(scores.layout.shape[0], depth, scratch_);
    rows_.weigh_in_bytes(block.dense_rows(scores), value_scales_, value_logarithms_, weights);
    std::fill_n(weights.lifts, weights.count, tiles_.neutral);
    for (std::int64_t row = 0; row < weights.count && depth > divide_up(seen, 4) * 4; ++row)
      std::fill(weights.codes + row * weights.stride + seen, weights.codes + (row + 1) * weights.stride, 0);
    multiply(weights, values_, depth, result);
  }

  void multiply(const ByteRows& bytes, const PackedTokens& tokens, std::int64_t depth,
                const AttentionMatrix& products) const {
    auto* const origins = scratch_.take<const std::uint8_t*>(bytes.count);
    for (std::int64_t row = 0; row < bytes.count; ++row) origins[row] = bytes.codes + row * bytes.stride;
    const InputRows all{origins, bytes.scales, bytes.lifts, 1, bytes.count};
    const DepthRun whole{0, static_cast<std::int32_t>(divide_up(depth, 4)), true, true, true};
    const BlockRoute& route = tokens.qmax <= 64 ? tiles_.pair_safe : tiles_.any_codes;
    auto* const sums = scratch_.take<std::int32_t>(kStripRows * kBlockColumns);
    for (std::int64_t column = 0; column < products.layout.shape[1]; column += kBlockColumns) {
      const std::int64_t columns = std::min<std::int64_t>(kBlockColumns, products.layout.shape[1] - column);
      const CodePanels panels(tokens.layout, tokens.bytes, column / kPanelRows,
                              static_cast<int>(divide_up(columns, kPanelRows)));
      for (std::int64_t row = 0; row < all.count; row += kStripRows) {
        const InputRows strip = all.from(row, std::min(kStripRows, all.count - row));
        const BlockProduct block{panels, panels.codes, tokens.layout.codes_stride, {&whole, 1}, strip, sums, nullptr,
                                 row,    false};
        route.multiply(block);
        rows_.scale_sums(block, columns, products.row(row) + column, products.layout.strides[0]);
      }
    }
  }

  const IntegerAttention& attention_;
  const KernelCall& call_;
  Scratch& scratch_;
  IntegerKernels tiles_ = active_integer_kernels();
  AttentionRowKernels rows_ = TORSHQ_DISPATCH(kAttentionRowKernels);
  AttentionProducts floats_;
  std::int64_t key_count_;
  PackedTokens keys_, values_;
  float *value_scales_, *value_logarithms_;
};

}  // namespace

void run_integer_attention(const IntegerAttention& attention, const KernelCall& call) {
  const Attention floats{attention.scale, attention.causal, true, attention.coded};
  const Operand& key = call.inputs[Attention::kKey];
  const std::int64_t each = AttentionProducts::queries_in_block(call);
  const std::int64_t block_cost = (each + AttentionBlock::kQueries) * key.extent(-2) * key.extent(-1) / 8 + 1;
  share_attention_blocks(floats, call, each, block_cost, [&](Scratch& scratch, AttentionBlockLoop for_each_block) {
    IntegerAttentionTask task(attention, floats, call, scratch);
    for_each_block([&](const AttentionBlock& block) { task.run(block); });
  });
}

}  // namespace torshq::detail
