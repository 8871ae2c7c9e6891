// Plans as graphs, and the back end's memory.
#include <thread>

#include "cuda/hazards.hpp"
#include "cuda/runtime.hpp"
#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::detail::Epilogue;
using torshq::detail::Fold;
using torshq::detail::Matmul;
using torshq::detail::Opcode;
using torshq::detail::Register;
using torshq::detail::SlotUse;
using torshq::detail::Step;
using torshq::detail::gpu::Access;
using torshq::detail::gpu::ByteRange;
using torshq::detail::gpu::Hazards;

TEST_CASE("launches wait only for those that touch their memory") {
  using Parents = std::vector<std::vector<std::size_t>>;
  const std::vector<std::vector<Access>> launches = {
      {{0, true}}, {{0, false}, {1, true}}, {{0, false}, {2, true}}, {{3, true}}, {{1, false}, {0, true}}};
  Hazards hazards(4);
  CHECK_FALSE(hazards.note({ByteRange{0, 8}, {8, 16}, {16, 24}, {24, 32}}));
  CHECK((hazards.order(launches) == Parents{{}, {0}, {0}, {}, {2, 1}}));

  CHECK(hazards.note({ByteRange{0, 8}, {8, 16}, {16, 24}, {23, 32}}));
  CHECK((hazards.order(launches) == Parents{{}, {0}, {0}, {2}, {2, 1}}));
  CHECK_FALSE(hazards.note({ByteRange{100, 108}, {8, 16}, {16, 24}, {16, 20}}));
  CHECK(hazards.note({ByteRange{0, 200}, {8, 16}, {16, 24}, {16, 20}}));
  CHECK((hazards.order(launches) == Parents{{}, {0}, {1}, {2}, {3}}));
}

constexpr std::int64_t kSide = 512, kCount = kSide * kSide;

SlotUse matrix(std::int32_t slot) { return {slot, DType::f32, Layout::dense({kSide, kSide})}; }

// to = from * constant + other
Step scaled_sum(std::int32_t to, std::int32_t from, std::uint32_t constant, std::int32_t other) {
  Assembler program(kCount);
  const Register x = program.load(0), factor = program.leaf(Opcode::constant, constant);
  program.store(program.apply(Opcode::scale_shift, DType::f32, x, factor, program.load(1)));
  return {program.map, {matrix(from), matrix(other)}, {matrix(to)}};
}

// Two branches that meet, with a library product and a reduction. Slots 2 and 4 are never alive together.
std::vector<Step> branching_plan() {
  std::vector<SlotUse> factors(Epilogue::kInputs);
  factors.insert(factors.end(), {matrix(2), matrix(1)});
  Assembler total(1, kCount, 1);
  total.store(total.load(0), Fold::max);
  return {scaled_sum(2, 0, 0, 1),
          {Matmul{}, factors, {matrix(3), {}}},
          scaled_sum(4, 1, 1, 0),
          scaled_sum(5, 4, 0, 3),
          {total.map, {matrix(5)}, {{6, DType::f32, Layout::dense({1})}}}};
}

// Runs the plan once for each list of places within one block, without waiting, and returns the block.
Array replay(Backend& backend, const std::vector<std::vector<std::int64_t>>& runs) {
  Array block = integers<float>({16 * kCount}, 1, -2, 2);
  const harness::GuardedBuffer memory(backend, block);
  const auto plan = backend.compile(branching_plan());
  const torshq::detail::Team team;
  std::vector<Constant> constants(2);
  constants[0].real = constants[1].real = 0;
  for (const std::vector<std::int64_t>& places : runs) {
    std::vector<void*> slots;
    for (const std::int64_t place : places) slots.push_back(static_cast<float*>(memory.data()) + place);
    constants[0].real += 1;
    constants[1].real -= 2;
    torshq::detail::Launch launch{slots, constants, team};
    plan->run(launch);
    CHECK(launch.steps_started == 5);
  }
  block.bytes = memory.read();
  return block;
}

TORSHQ_GPU_CASE("a replay follows new addresses, constants, overlaps and alignments") {
  std::vector<std::vector<std::int64_t>> runs;
  for (std::int64_t run = 0; run < 24; ++run) {
    const std::int64_t input = (7 + run % 3) * kCount + (run >= 20 ? 1 : 0), shared = run >= 8 && run % 2 == 0 ? 2 : 4;
    runs.push_back(
        {input, kCount, 2 * kCount, (run % 4 < 2 ? 3 : 11) * kCount, shared * kCount, (12 + run % 2) * kCount, run});
  }
  compare(replay(gpu(), runs), replay(torshq::detail::cpu_backend(), runs), {1e-30});
}

TORSHQ_GPU_CASE("several threads use the GPU at once") {
  const std::vector<std::vector<std::int64_t>> runs(
      6, {0, kCount, 2 * kCount, 3 * kCount, 4 * kCount, 5 * kCount, 6 * kCount});
  std::vector<Array> found(3);
  std::vector<std::thread> threads;
  for (Array& block : found) threads.emplace_back([&] { block = replay(gpu(), runs); });
  for (std::thread& thread : threads) thread.join();
  const Array expected = replay(torshq::detail::cpu_backend(), runs);
  for (const Array& block : found) compare(block, expected, {1e-30});
}

// The runtime gives such a thread GPU 0 at the first call that is made outside a CardScope.
TORSHQ_GPU_CASE("a thread that had no GPU is left with none") {
  void* function = nullptr;
  REQUIRE(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault) == cudaSuccess);
  CUcontext current = nullptr;
  std::thread([&] {
    replay(gpu(), {4, {0, kCount, 2 * kCount, 3 * kCount, 4 * kCount, 5 * kCount, 6 * kCount}});
    gpu().synchronize();
    CHECK(reinterpret_cast<decltype(cuCtxGetCurrent)*>(function)(&current) == CUDA_SUCCESS);
  }).join();
  CHECK(current == nullptr);
}

TORSHQ_GPU_CASE("out of memory leaves the back end usable, and long uploads arrive whole") {
  CHECK(gpu().allocate(std::size_t{1} << 46) == nullptr);
  const Array large = integers<std::int64_t>({5000001}, 1, 0, 1LL << 60);
  CHECK((harness::GuardedBuffer(gpu(), large).read() == large.bytes));
}

TEST_CASE("a GPU that is not there is refused with the cause") {
  std::string why_not;
  CHECK(torshq::detail::cuda_backend(1000, why_not) == nullptr);
  CHECK_FALSE(why_not.empty());
}

}  // namespace
