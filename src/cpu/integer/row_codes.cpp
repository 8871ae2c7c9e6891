#include "cpu/integer/row_codes.hpp"

#include "cpu/map/loops.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/integer/row_codes.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

void quantize_each_row(const FloatRows& rows, const RowCodes& results) {
  TORSHQ_DISPATCH(quantize_bundled_rows)(rows, results);
}

}  // namespace torshq::detail
