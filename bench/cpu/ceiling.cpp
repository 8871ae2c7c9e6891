// Prints what one core can do at most, from registers alone: f32 GFLOP/s, then 8-bit GOP/s.
//
//   ceiling avx512|avx512_bw|avx_vnni|avx2
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

namespace {

#if defined(__x86_64__) && defined(__GNUC__)

// Twelve chains hide the instructions' latency.
#define TWELVE(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)
#define RUN(step)                                                                                               \
  asm volatile("vzeroall\n1:\n" TWELVE(step) "dec %0\njnz 1b\nvzeroupper"                                       \
               : "+r"(rounds)                                                                                   \
               :                                                                                                \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
                 "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#define FMA_512(n) "vfmadd231ps %%zmm14, %%zmm15, %%zmm" #n "\n"
#define FMA_256(n) "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #n "\n"
#define DOT_512(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n "\n"
#define DOT_256(n) "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm" #n "\n"
#define PAIRS(v, n) \
  "vpmaddubsw " v "14, " v "15, " v "12\nvpmaddwd " v "13, " v "12, " v "12\nvpaddd " v "12, " v #n ", " v #n "\n"
#define PAIRS_512(n) PAIRS("%%zmm", n)
#define PAIRS_256(n) PAIRS("%%ymm", n)

double best_rate(int operations_per_step, void (*loop)(long rounds)) {
  constexpr long kRounds = 2'000'000;
  double best = 0;
  for (int attempt = 0; attempt < 15; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    loop(kRounds);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 12.0 * kRounds * operations_per_step / time.count());
  }
  return best;
}

void print_rates(const std::string& isa) {
  if (isa == "avx512" || isa == "avx512_bw") {
    std::printf("%f %f\n", best_rate(32, [](long rounds) { RUN(FMA_512); }),
                isa == "avx512" ? best_rate(128, [](long rounds) { RUN(DOT_512); })
                                : best_rate(128, [](long rounds) { RUN(PAIRS_512); }));
  } else if (isa == "avx2" || isa == "avx_vnni") {
    std::printf("%f %f\n", best_rate(16, [](long rounds) { RUN(FMA_256); }),
                isa == "avx2" ? best_rate(64, [](long rounds) { RUN(PAIRS_256); })
                              : best_rate(64, [](long rounds) { RUN(DOT_256); }));
  }
}

#else

void print_rates(const std::string& /*isa*/) {}

#endif

}  // namespace

// It prints nothing for an instruction set whose ceiling it cannot measure.
int main(int count, char** arguments) { print_rates(count > 1 ? arguments[1] : ""); }
