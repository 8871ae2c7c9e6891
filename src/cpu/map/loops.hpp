// The loops that a Map is made of. Each runs one instruction over a block of positions.
//
// A register is an array of f32 or of int64, with an element for each position. One that holds the same value at every
// position is short instead: kScalarCopies floats, or one int64.
#pragma once
#include <cstdint>

#include "kernels/program.hpp"

namespace torshq::detail {

inline constexpr int kScalarCopies = 64;

struct LoopSettings {
  std::uint8_t moves[3] = {1, 1, 1};  // 0 for a short register
  float lo = 0, hi = 0;
};

// Touches exactly `count` elements of each long operand. `out` may be an operand with elements of the same size.
using MapLoop = void (*)(void* out, const void* a, const void* b, const void* c, int count,
                         const LoopSettings& settings);

constexpr std::int64_t lane_size(DType type) { return in_integer_lane(type) ? 8 : 4; }
// Its elements are a register's already.
constexpr bool is_lane_type(DType type) { return type == DType::f32 || type == DType::i64; }

// `source` is the type of the last operand. For index and uniform, `a` is the first position and `b` the key.
MapLoop instruction_loop(const Instruction& instruction, DType source);
// Two float instructions in one pass, each still rounding by itself: second(first(a, b), c), or with `swapped`,
// second(c, first(a, b)). When the second is a select, its other choice is the settings' `lo`. Null for most pairs.
MapLoop paired_loop(Opcode first, Opcode second, bool swapped);
// Quantizes a long register on one grid, straight into u8 memory.
MapLoop byte_quantizing_loop();
// Looks the u8 memory `a` up in the 256 bytes at `b`, into u8 memory.
MapLoop lookup_loop();
// From memory to a register, and back. For a lane type, both copy.
MapLoop load_loop(DType type);
MapLoop store_loop(DType type);

// Folds each of `rows` consecutive rows of `length` elements to one, in an order that depends on the length alone.
using RowFoldLoop = void (*)(void* out, const void* in, int rows, int length);
RowFoldLoop row_fold_loop(Fold fold, DType type);
MapLoop combining_loop(Fold fold, DType type);
// Term i goes to total i % period.
void add_to_doubles(double* totals, const float* terms, int count, int period);
void narrow_doubles(float* out, const double* in, int count);

// The parts of the above that cpu/map/scalar_loops.cpp defines. Null where there is no such loop.
MapLoop integer_loop(const Instruction& instruction);
MapLoop scalar_float_loop(const Instruction& instruction);
MapLoop integer_move_loop(DType from, DType to);
RowFoldLoop integer_row_fold_loop(Fold fold);
// The sine or the cosine of an angle that is too large for the vector loops.
float far_sine(float angle, bool cosine);

}  // namespace torshq::detail
