// Attention on integers. A matrix's keys and values are packed as a layer's weights are, and go through the same tiles.
#include "cpu/float/attention_block.hpp"
#include "cpu/integer/block_kernels.hpp"
#include "cpu/softmax_parts.hpp"

namespace torshq::detail {
namespace {

// Where up to four neighbouring values go.
struct ValueQuad {
  std::uint8_t* unit;  // in the first panel
  std::int64_t panel_bytes;
  std::int32_t* sums;  // of each channel's codes so far
  float* scales;
};

// Those that return a float give the row's scale. A row of codes is written in whole vectors.
struct AttentionRowKernels {
  float (*quantize_query)(const float* x, std::int64_t width, std::uint8_t* codes, std::int32_t& zero_point);
  float (*pack_key)(const float* x, std::int64_t width, float qmax, std::uint8_t* quads, std::int32_t& sum);
  void (*pack_values)(const float* const* rows, int count, std::int64_t out, float qmax, const ValueQuad& quad);
  void (*take_logarithms)(const float* x, std::int64_t length, float* logarithms);
  float (*weigh_in_bytes)(const float* x, std::int64_t keys, const float* scales, const float* logarithms,
                          std::uint8_t* codes);
  void (*scale_sums)(const BlockProduct& block, std::int64_t columns, float* products, std::int64_t stride);
};

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/integer/attention_rows.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

static_assert(IntegerAttention::kMostTerms <= 4 * kSpanQuads);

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

// One thread's share of the blocks.
class IntegerAttentionTask {
 public:
  IntegerAttentionTask(const IntegerAttention& attention, const KernelCall& call, Scratch& scratch)
      : attention_(attention),
        call_(call),
        scratch_(scratch),
        key_count_(call.inputs[Attention::kKey].extent(-2)),
        keys_(key_count_, call.inputs[Attention::kKey].extent(-1), attention.key_bits, scratch),
        values_(call.outputs[0].extent(-1), key_count_, has_values() ? attention.value_bits : 0, scratch),
        value_scales_(scratch.take<float>(key_count_)),
        value_logarithms_(scratch.take<float>(key_count_)) {}

  void run(const AttentionBlock& block) {
    const Scratch::Frame frame(scratch_);
    const std::int64_t seen = block.keys_seen();
    if (seen == 0) return block.give_zeros();
    const AttentionMatrix scores = block.temporary(has_values() ? seen : key_count_);
    attention_.key_bits != 0 ? multiply_keys(block, scores) : block.multiply_keys(scores);
    block.mask(scores);
    if (!has_values()) return block.softmax(scores, block.own_rows(call_.outputs[0]));
    attention_.value_bits != 0 ? weigh_values(block, scores) : block.weigh_values(scores);
  }

 private:
  bool has_values() const { return call_.inputs[Attention::kValue].present(); }

  // It is copied to `spare` unless it lies in one piece.
  static const float* dense_row(const AttentionMatrix& matrix, std::int64_t row, float* spare) {
    const std::int64_t stride = matrix.layout.strides[1];
    if (stride == 1) return matrix.row(row);
    for (std::int64_t at = 0; at < matrix.layout.shape[1]; ++at) spare[at] = matrix.row(row)[at * stride];
    return spare;
  }

  void pack_keys(const AttentionMatrix& keys) {
    keys_.turn_to(keys);
    const std::int64_t width = keys_.layout.depth;
    auto* const spare = scratch_.take<float>(width);
    for (std::int64_t& key = keys_.count; key < keys.layout.shape[0]; ++key) {
      std::uint8_t* const quads = keys_.bytes + key / kPanelRows * keys_.layout.codes_stride + key % kPanelRows * 4;
      keys_.scales()[key] = rows_.pack_key(dense_row(keys, key, spare), width, keys_.qmax, quads, keys_.sums()[key]);
    }
  }

  // In whole quads.
  void pack_values(const AttentionMatrix& values, std::int64_t wanted) {
    values_.turn_to(values);
    const std::int64_t out = values_.layout.rows, before = values_.count;
    auto* const spare = scratch_.take<float>(4 * out);
    std::fill_n(values_.scales(), out, 1.0F);
    for (std::int64_t first = before; first < wanted; first = values_.count) {
      const auto count = static_cast<int>(std::min<std::int64_t>(4, key_count_ - first));
      const float* rows[4] = {};
      for (int row = 0; row < count; ++row) rows[row] = dense_row(values, first + row, spare + row * out);
      rows_.pack_values(
          rows, count, out, values_.qmax,
          {values_.bytes + first * kPanelRows, values_.layout.codes_stride, values_.sums(), value_scales_ + first});
      values_.count += count;
    }
    rows_.take_logarithms(value_scales_ + before, values_.count - before, value_logarithms_ + before);
  }

  void multiply_keys(const AttentionBlock& block, const AttentionMatrix& scores) {
    pack_keys(block.first_rows(call_.inputs[Attention::kKey], scores.layout.shape[1]));
    const std::int64_t width = keys_.layout.depth;
    const AttentionMatrix scaled = block.scaled_queries();
    const ByteRows queries(scores.layout.shape[0], width, scratch_);
    for (std::int64_t row = 0; row < queries.count; ++row) {
      std::int32_t zero = 0;
      queries.scales[row] = rows_.quantize_query(scaled.row(row), width, queries.codes + row * queries.stride, zero);
      queries.lifts[row] = tiles_.neutral - zero;
    }
    multiply(queries, keys_, width, scores);
  }

  void weigh_values(const AttentionBlock& block, const AttentionMatrix& scores) {
    const std::int64_t seen = scores.layout.shape[1];
    pack_values(block.first_rows(call_.inputs[Attention::kValue], key_count_), seen);
    const std::int64_t depth = values_.count;  // a lift applies to the sums of all that are packed
    const ByteRows weights(scores.layout.shape[0], depth, scratch_);
    for (std::int64_t row = 0; row < weights.count; ++row) {
      std::uint8_t* const codes = weights.codes + row * weights.stride;
      weights.scales[row] = rows_.weigh_in_bytes(scores.row(row), seen, value_scales_, value_logarithms_, codes);
      weights.lifts[row] = tiles_.neutral;
      std::fill(codes + seen, codes + weights.stride, 0);
    }
    multiply(weights, values_, depth, block.own_rows(call_.outputs[0]));
  }

  void multiply(const ByteRows& bytes, const PackedTokens& tokens, std::int64_t depth,
                const AttentionMatrix& products) const {
    auto* const origins = scratch_.take<const std::uint8_t*>(bytes.count);
    for (std::int64_t row = 0; row < bytes.count; ++row) origins[row] = bytes.codes + row * bytes.stride;
    const InputRows all{origins, bytes.scales, bytes.lifts, 1, bytes.count};
    const DepthRun whole{0, static_cast<std::int32_t>(divide_up(depth, 4)), true, true, true};
    const BlockRoute& route = tokens.qmax <= 64 ? tiles_.pair_safe : tiles_.any_codes;
    auto* const sums = scratch_.take<std::int32_t>(std::int64_t{kSumStripRows} * kBlockColumns);
    for (std::int64_t column = 0; column < products.layout.shape[1]; column += kBlockColumns) {
      const std::int64_t columns = std::min<std::int64_t>(kBlockColumns, products.layout.shape[1] - column);
      const CodePanels panels(tokens.layout, tokens.bytes, column / kPanelRows,
                              static_cast<int>(divide_up(columns, kPanelRows)));
      for (std::int64_t row = 0; row < all.count; row += kSumStripRows) {
        const InputRows strip = all.from(row, std::min<std::int64_t>(kSumStripRows, all.count - row));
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
  std::int64_t key_count_;
  PackedTokens keys_, values_;
  float *value_scales_, *value_logarithms_;
};

}  // namespace

void run_integer_attention(const IntegerAttention& attention, const KernelCall& call) {
  constexpr std::int64_t kQueries = 4 * std::int64_t{kSumStripRows};  // with no keys to pack for each, blocks are small
  const Attention floats{attention.scale, attention.causal, true};
  const Operand& output = call.outputs[0];
  const Operand& key = call.inputs[Attention::kKey];
  const std::int64_t queries = output.extent(-2);
  const bool has_float_product = attention.key_bits == 0 || attention.value_bits == 0;
  const std::int64_t each = has_float_product ? AttentionBlock::queries_in_one(call) : std::min(queries, kQueries);
  const std::int64_t blocks = divide_up(queries, each), matrices = output.numel() / (queries * output.extent(-1));
  const std::int64_t block_cost = (each + kQueries) * key.extent(-2) * key.extent(-1) / 8 + 1;
  share_items(call.team, matrices * blocks, block_cost, [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
    const Scratch::Frame frame(scratch);
    IntegerAttentionTask task(attention, call, scratch);
    for (std::int64_t item = first; item < last; ++item) {
      const std::int64_t query = item % blocks * each;
      task.run({floats, call, scratch, item / blocks, query, std::min(each, queries - query)});
    }
  });
}

}  // namespace torshq::detail
