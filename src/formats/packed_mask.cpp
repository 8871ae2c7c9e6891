// Bit k of the bytes holds the mask's k-th eighth, so both ways read and write neighbours.
#include "formats/packed_mask.hpp"

#include "ops/building_blocks.hpp"

namespace torshq::detail {

Value packed_mask(const Value& mask) {
  constexpr std::int64_t kWorthALaunch = 1 << 22;
  const std::int64_t bytes = mask.numel() / 8;
  if (mask.device().device.is_cpu() || mask.numel() < kWorthALaunch || mask.numel() % 8 != 0 || !mask.layout.is_dense())
    return mask;
  MapBuilder map(mask.device(), {bytes});
  Expr byte = map.constant(0);
  for (std::int64_t bit = 7; bit >= 0; --bit)
    byte = byte + byte + load_real(map, mask.viewed({{bytes}, {1}, mask.layout.offset + bit * bytes}));
  return sole_result(map, byte, DType::u8);
}

Tensor unpacked_mask(const Tensor& packed, const Shape& shape) {
  if (packed.dtype() == DType::boolean) return packed;
  const Value& bytes = value_of(packed);
  MapBuilder bits(bytes.device(), {8, 1});
  const Value shifts = sole_result(bits, binary(Opcode::pow, bits.constant(0.5), bits.position() + 1.0));
  // This moves the bit just behind the point.
  MapBuilder map(bytes.device(), {8, bytes.numel()});
  const Expr shifted = load_real(map, bytes) * map.load(shifts);
  return TensorAccess::make(
      reshaped(sole_result(map, shifted - unary(Opcode::floor, shifted) >= 0.5, DType::boolean), shape));
}

}  // namespace torshq::detail
