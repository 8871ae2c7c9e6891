// A block of one matrix's queries, and the stages that they pass through in f32.
#pragma once
#include <cstdint>
#include <limits>

#include "cpu/bundle.hpp"
#include "cpu/core_kernels.hpp"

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
  AttentionBlock(const Attention& attention, const KernelCall& call, Scratch& scratch, std::int64_t matrix,
                 std::int64_t first_query, std::int64_t queries)
      : attention_(attention),
        call_(call),
        team_(scratch),
        matrix_(matrix),
        first_query_(first_query),
        queries_(queries) {}

  // Of so many queries that their scores stay in the second-level cache.
  static std::int64_t queries_in_one(const KernelCall& call);

  std::int64_t keys_seen() const;  // up to the last that any query sees
  AttentionMatrix first_rows(const Operand& operand, std::int64_t rows) const {
    return part_of(operand, 0, rows, operand.extent(-1));
  }
  AttentionMatrix own_rows(const Operand& operand) const {
    return part_of(operand, first_query_, queries_, operand.extent(-1));
  }
  AttentionMatrix temporary(std::int64_t columns) const;
  // Its rows from `first` on are copied, unless each lies in one piece.
  FloatRows dense_rows(const AttentionMatrix& matrix, std::int64_t first = 0) const;

  // The scores and the weights are dense, with a column for each of the first keys.
  AttentionMatrix scaled_queries() const;
  void multiply_keys(const AttentionMatrix& scores) const;
  void mask(const AttentionMatrix& scores) const;
  void softmax(const AttentionMatrix& scores, const AttentionMatrix& weights) const;
  void weigh_values(const AttentionMatrix& scores) const;
  void give_zeros() const;

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  std::int64_t keys_seen_by(std::int64_t query) const;
  AttentionMatrix part_of(const Operand& operand, std::int64_t first_row, std::int64_t rows,
                          std::int64_t columns) const;
  void multiply(const AttentionMatrix& a, const AttentionMatrix& b, const AttentionMatrix& product) const;
  AttentionMatrix copied(const AttentionMatrix& matrix, std::int64_t first_row) const;

  const Attention& attention_;
  const KernelCall& call_;
  Team team_;
  std::int64_t matrix_, first_query_, queries_;
};

}  // namespace torshq::detail
