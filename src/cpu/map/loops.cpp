#include "cpu/map/loops.hpp"

#include <cmath>

#include "base/error.hpp"
#include "cpu/bundle.hpp"

namespace torshq::detail {

enum class MapConversion : std::uint8_t { load, cast, store };

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/map/loops.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/map/lookups.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

MapLoop instruction_loop(const Instruction& instruction, DType source) {
  MapLoop loop = nullptr;
  if (in_integer_lane(source) || instruction.opcode == Opcode::index) {
    loop = integer_loop(instruction);
  } else {
    loop = TORSHQ_DISPATCH(find_vector_loop)(instruction.opcode, instruction.type);
    if (loop == nullptr) loop = scalar_float_loop(instruction);
  }
  if (loop == nullptr) fail("map: ", opcode_name(instruction.opcode), " does not take ", source);
  return loop;
}

MapLoop paired_loop(Opcode first, Opcode second, bool swapped) {
  return TORSHQ_DISPATCH(find_paired_loop)(first, second, swapped);
}

MapLoop byte_quantizing_loop() { return TORSHQ_DISPATCH(quantize_to_bytes); }

MapLoop lookup_loop() { return TORSHQ_DISPATCH(look_up_bytes); }

MapLoop load_loop(DType type) {
  return in_integer_lane(type) ? integer_move_loop(type, DType::i64)
                               : TORSHQ_DISPATCH(find_conversion_loop)(MapConversion::load, type);
}

MapLoop store_loop(DType type) {
  return in_integer_lane(type) ? integer_move_loop(DType::i64, type)
                               : TORSHQ_DISPATCH(find_conversion_loop)(MapConversion::store, type);
}

RowFoldLoop row_fold_loop(Fold fold, DType type) {
  return in_integer_lane(type) ? integer_row_fold_loop(fold) : TORSHQ_DISPATCH(find_row_fold_loop)(fold);
}

MapLoop combining_loop(Fold fold, DType type) {
  Instruction instruction;
  instruction.opcode = fold == Fold::sum       ? Opcode::add
                       : fold == Fold::product ? Opcode::mul
                       : fold == Fold::min     ? Opcode::min
                                               : Opcode::max;
  return instruction_loop(instruction, type);
}

void narrow_doubles(float* out, const double* in, int count) { TORSHQ_DISPATCH(narrow_all)(out, in, count); }

void add_to_doubles(double* totals, const float* terms, int count, int period) {
  TORSHQ_DISPATCH(add_widened)(totals, terms, count, period);
}

}  // namespace torshq::detail
