// Prints what one core can do at most, from registers alone: f32 GFLOP/s, then 8-bit GOP/s.
//
//   ceiling amx|avx512|avx512_bw|avx_vnni|avx2|neon_i8mm|neon_dot
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <string>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

using Loop = void (*)(long rounds);

// Twelve chains hide the instructions' latency.
#define TWELVE(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)

[[maybe_unused]] double best_rate(int operations_per_step, Loop loop) {
  const long rounds = std::min(2'000'000, 2'000'000'000 / operations_per_step);
  double best = 0;
  for (int attempt = 0; attempt < 15; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    loop(rounds);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 12.0 * static_cast<double>(rounds) * operations_per_step / time.count());
  }
  return best;
}

#if defined(__x86_64__) && defined(__GNUC__)

#define LOOP(step)                                                                                                \
  [](long rounds) {                                                                                               \
    asm volatile("vzeroall\n1:\n" TWELVE(step) "dec %0\njnz 1b\nvzeroupper"                                       \
                 : "+r"(rounds)                                                                                   \
                 :                                                                                                \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
                   "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                                  \
  }
#define FMA_512(n) "vfmadd231ps %%zmm14, %%zmm15, %%zmm" #n "\n"
#define FMA_256(n) "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #n "\n"
#define DOT_512(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n "\n"
#define DOT_256(n) "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm" #n "\n"
#define PAIRS(v, n) \
  "vpmaddubsw " v "14, " v "15, " v "12\nvpmaddwd " v "13, " v "12, " v "12\nvpaddd " v "12, " v #n ", " v #n "\n"
#define PAIRS_512(n) PAIRS("%%zmm", n)
#define PAIRS_256(n) PAIRS("%%ymm", n)
#define TILE(n) "tdpbusd %%tmm7, %%tmm6, %%tmm" #n "\n"
#define FOUR_TILES(n) TILE(0) TILE(1) TILE(2) TILE(3)

// Eight tiles of 16 rows by 64 bytes. False where the system does not grant them.
bool configure_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return false;
#endif
  std::array<unsigned char, 64> shapes = {1};
  for (std::size_t tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = 64, shapes[48 + tile] = 16;
  asm volatile("ldtilecfg %0" : : "m"(shapes));
  return true;
}

void print_rates(const std::string& isa) {
  const auto print = [](int lanes, int operations_per_step, Loop bytes) {
    const Loop narrow = LOOP(FMA_256), wide = LOOP(FMA_512);
    std::printf("%f %f\n", best_rate(2 * lanes, lanes == 16 ? wide : narrow), best_rate(operations_per_step, bytes));
  };
  if (isa == "avx2") print(8, 64, LOOP(PAIRS_256));
  if (isa == "avx_vnni") print(8, 64, LOOP(DOT_256));
  if (isa == "avx512_bw") print(16, 128, LOOP(PAIRS_512));
  if (isa == "avx512") print(16, 128, LOOP(DOT_512));
  if (isa == "amx" && configure_tiles()) print(16, 4 * 2 * 16 * 16 * 64, LOOP(FOUR_TILES));
}

#elif defined(__aarch64__) && defined(__GNUC__)

// Each step is two instructions, since four pipes need more than twelve chains. They add v30 times v31 to vN and to
// vN+12, and are given by their opcodes, which an assembler takes whatever its flags.
#define LOOP(step)                                                                                                  \
  [](long rounds) {                                                                                                 \
    asm volatile("movi v30.16b, 0\nmovi v31.16b, 0\n1:\n" TWELVE(step) "subs %0, %0, 1\nb.ne 1b"                    \
                 : "+r"(rounds)                                                                                     \
                 :                                                                                                  \
                 : "cc", "v30", "v31", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", \
                   "v23", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11");                \
  }
#define TWICE(opcode, n) ".inst " #opcode " + 0x1F03C0 + " #n "\n.inst " #opcode " + 0x1F03CC + " #n "\n"
#define FMLA(n) TWICE(0x4E20CC00, n)
#define SDOT(n) TWICE(0x4E809400, n)
#define SMMLA(n) TWICE(0x4E80A400, n)

void print_rates(const std::string& isa) {
  const auto print = [](int operations_per_step, Loop bytes) {
    std::printf("%f %f\n", best_rate(16, LOOP(FMLA)), best_rate(operations_per_step, bytes));
  };
  if (isa == "neon_dot") print(64, LOOP(SDOT));
  if (isa == "neon_i8mm") print(128, LOOP(SMMLA));
}

#else

void print_rates(const std::string& /*isa*/) {}

#endif

}  // namespace

// It prints nothing for an instruction set whose ceiling it cannot measure.
int main(int count, char** arguments) { print_rates(count > 1 ? arguments[1] : ""); }
