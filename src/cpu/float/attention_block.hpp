// A block of one matrix's queries, and the stages that they pass through in f32.
#pragma once
#include <cstdint>
#include <limits>

#include "cpu/bundle.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/float/routines.hpp"

namespace torshq::detail {

// Part of one matrix of an operand.
struct AttentionMatrix {
  Operand operand() const { return {data, &layout, dtype}; }
  float* row(std::int64_t number) const { return static_cast<float*>(data) + number * layout.strides[0]; }

  void* data;
  Layout layout;
  DType dtype = DType::f32;
};

class AttentionBlock {
 public:
  static constexpr std::int64_t kQueries = 48;  // whole tiles of every kind

  AttentionBlock(const Attention& attention, const KernelCall& call, Scratch& scratch, std::int64_t matrix,
                 std::int64_t first_query, std::int64_t queries)
      : attention_(attention),
        call_(call),
        scratch_(scratch),
        matrix_(matrix),
        first_query_(first_query),
        queries_(queries) {}

  std::int64_t keys_seen() const;  // up to the last that any query sees
  AttentionMatrix some_rows(const Operand& operand, std::int64_t first, std::int64_t end) const {
    return part_of(operand, first, end - first, operand.extent(-1));
  }
  AttentionMatrix first_rows(const Operand& operand, std::int64_t rows) const { return some_rows(operand, 0, rows); }
  float factor_of(Attention::Input query_or_key) const;  // 1 unless a plan gave one
  AttentionMatrix temporary(std::int64_t columns) const;
  // Each row starts a cache line, so that no vector lies across two.
  AttentionMatrix aligned_temporary(std::int64_t columns) const;
  // Its rows from `first` on are copied, unless each lies in one piece.
  FloatRows dense_rows(const AttentionMatrix& matrix, std::int64_t first = 0) const;

  // The scores have a column for each of the first keys.
  AttentionMatrix scaled_queries() const;
  AttentionMatrix scaled_keys(std::int64_t first, std::int64_t end) const;
  void mask(const AttentionMatrix& scores) const;
  void softmax(const AttentionMatrix& scores) const;

  // Dense room for the result: the output itself where it can be. give() puts a result there, as values or as codes.
  AttentionMatrix result() const;
  void give(const AttentionMatrix& result) const;
  void give_zeros() const;

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  std::int64_t keys_seen_by(std::int64_t query) const;
  AttentionMatrix own_rows(const Operand& operand) const {
    return part_of(operand, first_query_, queries_, operand.extent(-1));
  }
  AttentionMatrix part_of(const Operand& operand, std::int64_t first_row, std::int64_t rows,
                          std::int64_t columns) const;
  AttentionMatrix copied(const AttentionMatrix& matrix, std::int64_t first_row) const;

  const Attention& attention_;
  const KernelCall& call_;
  Scratch& scratch_;
  std::int64_t matrix_, first_query_, queries_;
};

// The float products of one thread's blocks. Where there are queries enough, a matrix's keys and values are packed once
// for all its blocks, and only as far as they are seen.
class AttentionProducts {
 public:
  AttentionProducts(const Attention& attention, const KernelCall& call, Scratch& scratch, bool of_keys, bool of_values);

  static std::int64_t queries_in_block(const KernelCall& call);

  AttentionMatrix scores(const AttentionBlock& block, std::int64_t keys);
  // Values of f16 or bf16 first round the weights to that type, in place.
  void weigh_values(const AttentionBlock& block, const AttentionMatrix& weights, const AttentionMatrix& result);

 private:
  struct Packed {
    // The number of first tokens that are packed already. Heads that share a matrix find it so.
    std::int64_t count_for(const AttentionMatrix& tokens);

    f32::Panels panels;
    const void* source = nullptr;
    std::int64_t count = 0;
  };

  static bool packs_once(const KernelCall& call);
  AttentionMatrix widened(const AttentionMatrix& values) const;
  void round_weights(const AttentionMatrix& weights, DType type) const;
  void pack(const AttentionMatrix& b, const f32::Panels& panels) const;
  void multiply(const AttentionMatrix& a, const f32::Panels& b, const AttentionMatrix& product) const;
  void multiply(const AttentionMatrix& a, const AttentionMatrix& b, const AttentionMatrix& product) const;

  const f32::Routines& isa_ = f32::routines();
  const KernelCall& call_;
  Scratch& scratch_;
  bool exact_;
  const f32::Index* steps_ = nullptr;  // 0, 1, 2...; null unless it packs once
  Packed keys_, values_;
};

// Deals blocks of `each` queries to the team. A thread calls `share` with its scratch memory and a loop over its
// blocks.
using AttentionBlockLoop = FunctionRef<void(FunctionRef<void(const AttentionBlock&)>)>;
void share_attention_blocks(const Attention& attention, const KernelCall& call, std::int64_t each,
                            std::int64_t block_cost, FunctionRef<void(Scratch&, AttentionBlockLoop)> share);

}  // namespace torshq::detail
