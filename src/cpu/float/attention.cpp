// Attention, a block of queries at a time: the block's scores stay in the second-level cache from the first product,
// through the mask and the softmax, to the second. The last keys are skipped where no query of a block sees
// them.
#include <algorithm>
#include <limits>

#include "cpu/core_kernels.hpp"

namespace torshq::detail {
namespace {

// Part of one matrix of an operand.
struct AttentionMatrix {
  Operand operand() const { return {data, &layout, dtype}; }

  void* data;
  Layout layout;
  DType dtype = DType::f32;
};

class AttentionBlock {
 public:
  AttentionBlock(const Attention& attention, const KernelCall& call, Scratch& scratch, std::int64_t matrix,
                 std::int64_t first_query, std::int64_t queries)
      : attention_(attention),
        call_(call),
        team_(scratch),
        matrix_(matrix),
        first_query_(first_query),
        queries_(queries) {}

  void run() const {
    const Operand& key = call_.inputs[Attention::kKey];
    const Operand& output = call_.outputs[0];
    const std::int64_t keys = without_masked_end(keys_seen_by(queries_ - 1));
    const AttentionMatrix result = part_of(output, first_query_, queries_, output.extent(-1));
    if (keys == 0) {
      std::fill_n(static_cast<float*>(result.data), result.layout.numel(), 0.0F);
      return;
    }

    const AttentionMatrix scaled = temporary(key.extent(-1));
    scale(part_of(call_.inputs[Attention::kQuery], first_query_, queries_, key.extent(-1)), scaled);
    AttentionMatrix key_columns = part_of(key, 0, keys, key.extent(-1));
    key_columns.layout = key_columns.layout.permuted({1, 0});
    const AttentionMatrix scores = temporary(keys);
    multiply(scaled, key_columns, scores);

    const Operand& mask = call_.inputs[Attention::kMask];
    if (mask.present()) apply_mask(part_of(mask, first_query_, queries_, keys), scores);
    for (std::int64_t query = 0; query < queries_; ++query) {
      float* row = static_cast<float*>(scores.data) + query * keys;
      std::fill(row + std::min(keys, keys_seen_by(query)), row + keys, kUnseen);
    }

    const AttentionMatrix weights = temporary(keys);
    run_softmax({}, {{scores.operand()}, {weights.operand()}, {}, team_});
    multiply(weights, part_of(call_.inputs[Attention::kValue], 0, keys, output.extent(-1)), result);
  }

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  std::int64_t keys_seen_by(std::int64_t query) const {
    const std::int64_t keys = call_.inputs[Attention::kKey].extent(-2);
    const std::int64_t later_queries = call_.outputs[0].extent(-2) - 1 - first_query_ - query;
    return attention_.causal ? std::max<std::int64_t>(keys - later_queries, 0) : keys;
  }

  // A cache's empty end would add exact zeros, so the cost follows its length and not its capacity.
  std::int64_t without_masked_end(std::int64_t keys) const {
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

  AttentionMatrix part_of(const Operand& operand, std::int64_t first_row, std::int64_t rows,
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

  AttentionMatrix temporary(std::int64_t columns) const {
    return {team_.scratch().take<float>(queries_ * columns), Layout::dense({queries_, columns})};
  }

  void multiply(const AttentionMatrix& a, const AttentionMatrix& b, const AttentionMatrix& product) const {
    const Scratch::Frame frame(team_.scratch());
    Operand inputs[Matmul::kInputs];
    inputs[Matmul::kA] = a.operand();
    inputs[Matmul::kB] = b.operand();
    run_matmul({{}, {}, attention_.exact}, {{inputs, Matmul::kInputs}, {product.operand(), Operand()}, {}, team_});
  }

  // The programs here fit a Program's own storage, so they allocate nothing.
  void run_program(std::initializer_list<Instruction> code, Span<Operand> inputs, float constant,
                   const AttentionMatrix& result) const {
    const Scratch::Frame frame(team_.scratch());
    const Map map{result.layout.numel(), 1, 1, {code, {{static_cast<Register>(code.size() - 1)}}}};
    run_map(map, {inputs, {result.operand()}, {Constant{constant}}, team_});
  }

  void scale(const AttentionMatrix& query, const AttentionMatrix& scaled) const {
    run_program({{Opcode::load}, {Opcode::constant}, {Opcode::mul, {0, 1}}}, {query.operand()}, attention_.scale,
                scaled);
  }

  void apply_mask(const AttentionMatrix& mask, const AttentionMatrix& scores) const {
    const Instruction last =
        mask.dtype == DType::boolean ? Instruction{Opcode::select, {1, 0, 2}} : Instruction{Opcode::add, {0, 1}};
    run_program({{Opcode::load}, {Opcode::load, {}, mask.dtype, 1}, {Opcode::constant}, last},
                {scores.operand(), mask.operand()}, kUnseen, scores);
  }

  const Attention& attention_;
  const KernelCall& call_;
  Team team_;
  std::int64_t matrix_, first_query_, queries_;
};

}  // namespace

void run_attention(const Attention& attention, const KernelCall& call) {
  // Fewer queries than this would not repay packing the keys.
  constexpr std::int64_t kFewestQueries = 48, kScoresInCache = 96 * 1024;
  const Operand& output = call.outputs[0];
  const Operand& key = call.inputs[Attention::kKey];
  const std::int64_t queries = output.extent(-2);
  const std::int64_t blocks = divide_up(queries, std::max(kFewestQueries, kScoresInCache / key.extent(-2)));
  const std::int64_t block = divide_up(queries, blocks);
  const std::int64_t matrices = output.numel() / (queries * output.extent(-1));
  const std::int64_t block_cost = block * key.extent(-2) * (key.extent(-1) + output.extent(-1)) / 4 + 1;
  share_items(call.team, matrices * blocks, block_cost, [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
    for (std::int64_t item = first; item < last; ++item) {
      const Scratch::Frame frame(scratch);
      const std::int64_t first_query = item % blocks * block;
      if (first_query >= queries) continue;
      AttentionBlock(attention, call, scratch, item / blocks, first_query, std::min(block, queries - first_query))
          .run();
    }
  });
}

}  // namespace torshq::detail
