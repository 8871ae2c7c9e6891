#include "tile_model.hpp"

#include "integer_layer_backend.hpp"

#include "cpu/cpu_backend.hpp"
#include "cpu/integer/block_kernels.hpp"
#include "cpu/isa/vector.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/integer/byte_products.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/tiles.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/amx_products.inc"
#include "cpu/isa/each.inc"

namespace harness {
namespace {

using namespace torshq::detail;

thread_local TileRegisters registers;

struct ModelledTiles {
  static void configure(const TileShapes& shapes) {
    if (registers.configured()) fail("the last product did not release its tiles");
    registers.configure(&shapes);
  }
  static void release() { registers.release(); }
  template <int kTile>
  static void zero() {
    registers.zero(kTile);
  }
  template <int kTile>
  static void load(const void* from, std::int64_t stride) {
    registers.load(kTile, from, stride);
  }
  template <int kTile>
  static void store(void* to, std::int64_t stride) {
    registers.store(kTile, to, stride);
  }
  template <int kSums, int kUnsigned, int kSigned>
  static void multiply_add() {
    registers.multiply_add(kSums, kUnsigned, kSigned);
  }
};

void multiply_without_tiles(const BlockProduct& block) { active_integer_kernels().any_codes.multiply(block); }

template <class Tiles>
auto amx_route() {
#if TORSHQ_X86
  if (active_isa() >= Isa::avx512_bw) return avx512::multiply_amx_block<Tiles, multiply_without_tiles>;
#endif
  return portable::multiply_amx_block<Tiles, multiply_without_tiles>;
}

}  // namespace

Backend& tile_model_backend() {
  static IntegerLayerBackend backend(
      [] { return with_matrix_route(active_integer_kernels(), amx_route<ModelledTiles>(), kAmxStripRows); });
  return backend;
}

}  // namespace harness
