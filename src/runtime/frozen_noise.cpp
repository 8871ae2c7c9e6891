#include "runtime/frozen_noise.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "base/host.hpp"
#include "base/random.hpp"
#include "graph/graph.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "plan/queue.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// Follows random numbers through the ops that run.
class NoiseTracer final : Tracer {
 public:
  using Names = std::set<std::string>;

  NoiseTracer() : Tracer(true), installed_(active, static_cast<Tracer*>(this)) {}

  // The random ops that these tensors depend on.
  Names sources_of(Span<Tensor> tensors) const {
    Names names;
    for (const Tensor& tensor : tensors) {
      const auto found = tensor.defined() ? sources_.find(value_of(tensor).buffer) : sources_.end();
      if (found != sources_.end()) names.insert(found->second.begin(), found->second.end());
    }
    return names;
  }

 private:
  void record(const Op& op, const Lowering& call) override {
    Names names = sources_of(call.inputs);
    // An op takes its key just before it is issued.
    if (std::exchange(draws_, random_state().draws) != random_state().draws)
      names.insert(op_hooks().node != nullptr ? op_hooks().node->described() : op.name());
    if (names.empty() || silences(op, call)) return;
    for (const Tensor& result : call.results) {
      if (result.defined()) sources_[value_of(result).buffer] = names;
    }
  }

  // Noise whose level is set to 0.
  bool silences(const Op& op, const Lowering& call) const {
    const PointwiseOp* const product = op.as<PointwiseOp>();
    if (product == nullptr || std::string_view(op.name()) != "mul") return false;
    const Override own_reads(graph_thread().host_reads, graph_thread().host_reads);
    const UnhookedScope unhooked;
    const auto is_zero = [&](std::size_t place) {
      if (const std::optional<Scalar>& number = product->scalars[place]) return number->real() == 0;
      const std::shared_ptr<Buffer>& buffer = value_of(call.inputs[place]).buffer;
      if (buffer->symbolic || sources_.count(buffer) != 0) return false;
      const std::vector<float> values = call.inputs[place].to_vector();
      return std::all_of(values.begin(), values.end(), [](float value) { return value == 0; });
    };
    return is_zero(0) || is_zero(1);
  }

  void read_extent(const Tensor& /*x*/, int /*axis*/) override {}
  void carry_extent(const char* /*attribute*/, int /*element*/, const Tensor& /*x*/, int /*axis*/) override {}
  void use_layer(const LayerUse& /*use*/) override {}

  std::map<std::shared_ptr<Buffer>, Names> sources_;
  std::uint64_t draws_ = random_state().draws;
  Override<Tracer*> installed_;
};

}  // namespace

void refuse_frozen_noise(const char* who, FunctionRef<Tensors()> trace) {
  const RandomState before = random_state();
  const std::uint64_t reads = graph_thread().host_reads;
  NoiseTracer tracer;
  const Tensors outputs = trace();
  // It drew only once, as for weights that are made late, or it seeds itself.
  if (random_state().seed == before.seed && random_state().draws == before.draws) return;
  std::string list;
  for (const std::string& name : tracer.sources_of(outputs)) list += (list.empty() ? "" : ", ") + name;
  if (!list.empty()) {
    fail(who, ": the model draws random numbers (", list,
         "), and a frozen model would repeat the same ones in every call; pass the noise in as an input");
  }
  if (reads != graph_thread().host_reads)
    warn(
        text(who, ": the model draws random numbers and reads tensors; whatever it read stays the same in every call"));
}

}  // namespace torshq::detail
