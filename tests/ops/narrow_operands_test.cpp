// What a plan keeps in 16 or 8 bits, for a back end whose products round their operands and whose norms write codes.
#include "base/random.hpp"
#include "formats/integer_attention.hpp"
#include "formats/quantize_ops.hpp"
#include "ops/layers/normalization.hpp"
#include "plan/binding.hpp"
#include "plan/queue.hpp"
#include "support/graph_checks.hpp"

namespace torshq::testing {
namespace {

using detail::Draft;
using detail::DraftStep;
using detail::Matmul;

class RoundingBackend final : public detail::Backend {
 public:
  DType rounded_type(const detail::Step& step, std::size_t input) const override {
    return std::holds_alternative<Matmul>(step.kernel) && input >= Matmul::kA ? DType::bf16 : DType::f32;
  }

  bool coded_results() const override { return true; }

  // Planning calls none of these.
  void* allocate(std::size_t /*bytes*/) override { return nullptr; }
  void release(void* /*memory*/) noexcept override {}
  void upload(void* /*target*/, const void* /*host*/, std::size_t /*bytes*/) override {}
  void download(void* /*host*/, const void* /*source*/, std::size_t /*bytes*/) override {}
  std::size_t packed_bytes(const detail::CodeMatrix& /*matrix*/) const override { return 0; }
  void execute(const detail::Kernel& /*kernel*/, const detail::KernelCall& /*call*/) override {}
};

// Each step of the pending plan, as "kernel inputs -> outputs".
std::string planned_types() {
  const detail::QueuedTasks nodes = detail::nodes_to_drain();
  Draft draft = detail::Binding(nodes).draft();
  optimize(draft, RoundingBackend());
  std::string listing;
  for (const DraftStep& step : draft.steps) {
    listing += detail::text(listing.empty() ? "" : "; ", kernel_name(step.kernel));
    for (const auto* uses : {&step.inputs, &step.outputs}) {
      if (uses == &step.outputs) listing += " ->";
      for (const detail::SlotUse& use : *uses) listing += use.present() ? detail::text(' ', use.dtype) : "";
    }
  }
  return listing;
}

TEST_CASE("what only products read is never stored in f32, and a weight is rounded once") {
  const Tensor x = computed_randn({48, 48}), weight = computed_randn({48, 48});
  const ModeScope deferred(Mode::deferred);
  const Tensor y = matmul(matmul(exp(x), weight), transpose(weight, 0, 1));
  CHECK(planned_types() == "map f32 -> bf16; map f32 -> bf16; matmul bf16 bf16 -> bf16; matmul bf16 bf16 -> f32");
}

TEST_CASE("what is held, or has another reader, stays f32 beside its rounded copy") {
  const Tensor x = computed_randn({48, 48});
  const ModeScope deferred(Mode::deferred);
  const Tensor held = exp(x);
  Tensor y = matmul(held, held);
  y = matmul(y, y) + y;
  CHECK(planned_types() ==
        "map f32 -> f32 bf16; matmul bf16 bf16 -> f32; map f32 -> bf16; matmul f32 bf16 bf16 -> f32");
}

TEST_CASE("a norm that is only quantized writes bytes") {
  const Tensor x = computed_randn({48, 48}), scale = counting_tensor({}), zero = counting_tensor({});
  const ModeScope deferred(Mode::deferred);
  const auto coded = [&](const Tensor& values) {
    return detail::apply_one(detail::QuantizeOp(), {values, scale, zero});
  };
  Tensor codes = coded(layer_norm(x, {48}));
  CHECK(planned_types() == "normalize f32 f32 f32 -> u8");
  codes = coded(contiguous(transpose(layer_norm(x, {48}), 0, 1)));
  CHECK(planned_types() == "normalize f32 f32 f32 -> u8; map u8 -> u8");
  const Tensor held = layer_norm(x, {48});
  codes = coded(held);
  CHECK(planned_types() == "normalize f32 -> f32; map f32 f32 f32 -> u8");
}

TEST_CASE("integer attention takes in the factors of its queries and keys, and joins its heads, with the same bits") {
  manual_seed(1);
  const Tensor x = randn({2, 40, 3, 4, 16});
  const auto attend = [&](Device device) {
    const Tensor parts = permute(x.to(device), {2, 0, 3, 1, 4});
    const Tensor query = select(parts, 0, 0) * 0.37, key = -1.3 * select(parts, 0, 1);
    const Tensor y = detail::apply_one(detail::on_integers({}, {8, 8}), {query, key, Tensor(), select(parts, 0, 2)});
    return contiguous(transpose(y, 1, 2));
  };
  const Tensor expected = attend(Device::cpu());
  const ModeScope deferred(Mode::deferred);
  const Tensor y = attend(Device::cpu());
  CHECK(planned_types() == "map -> f32 f32; integer_attention f32 f32 f32 f32 f32 -> f32");
  CHECK(attend(test_device()).to_vector() == expected.to_vector());
}

}  // namespace
}  // namespace torshq::testing
