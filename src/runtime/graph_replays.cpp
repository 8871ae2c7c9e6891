#include "runtime/graph_replays.hpp"

#include <algorithm>

#include "base/out_of_memory.hpp"
#include "base/random.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "plan/plan_cache.hpp"
#include "plan/queue.hpp"
#include "plan/replay.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

struct SeenCall : CachedWork {
  bool can_record = false;
  std::unique_ptr<const Replay> replay;
  std::size_t outputs = 0;   // after them comes one for each IndexCheck: whether an index is out of range
  std::vector<Value> state;  // that the replay was recorded with
};

// Nothing watches the ops, and nothing expects them to wait.
bool runs_unobserved() {
  const OpHooks& hooks = op_hooks();
  const GraphThread& thread = graph_thread();
  return hooks.interceptor == nullptr && hooks.recorders.empty() && hooks.substitutes == nullptr && !hooks.checks_nan &&
         !hooks.in_lowering && Tracer::active == nullptr && thread.mode == Mode::eager && !thread.shapes_only &&
         thread.pool == nullptr;
}

bool can_feed_a_replay(const Tensor& input) {
  if (!input.defined()) return false;
  const Buffer& buffer = *value_of(input).buffer;
  return buffer.device.is_host() && buffer.is(Buffer::State::computed) && !buffer.symbolic && buffer.pool == nullptr;
}

bool has_same_state(const Graph& graph, const std::vector<Value>& state) {
  return std::equal(state.begin(), state.end(), graph.state.begin(), [](const Value& then, const auto& named) {
    const Value& now = value_of(named.second);
    return now.buffer == then.buffer && now.layout == then.layout;
  });
}

std::shared_ptr<SeenCall> recorded_call(const Graph& graph, const Tensors& inputs, bool by_scalars) {
  std::vector<IndexCheck> checks;
  const Override<std::vector<IndexCheck>*> noting(op_hooks().index_checks, &checks);
  const ModeScope deferred(Mode::deferred);
  std::vector<Value> symbols, results;
  Tensors given;
  for (const Tensor& input : inputs) {
    symbols.push_back(Replay::stand_in(value_of(input)));
    given.push_back(by_scalars && is_scalar_switch(value_of(input)) ? input : as_tensor(symbols.back()));
  }
  for (const Tensor& output : graph.run(given, by_scalars)) results.push_back(value_of(output));
  auto call = std::make_shared<SeenCall>();
  call->outputs = results.size();
  for (const IndexCheck& check : checks) {
    const Tensor indices = as_tensor(check.indices);
    results.push_back(value_of(sum(where(indices < check.lo, 1, 0) + where(indices > check.hi, 1, 0))));
  }
  call->replay = std::make_unique<Replay>(symbols, results);
  for (const auto& named : graph.state) call->state.push_back(value_of(named.second));
  call->bytes = call->replay->bytes() + call->state.size() * sizeof(Value);
  return call;
}

// False for indices out of range. The graph then runs, and says where they are.
bool replay_call(const SeenCall& call, const std::vector<Value>& inputs, Tensors& outputs) {
  std::vector<Value> results;
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    results = call.replay->run(inputs);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    return false;
  }
#else
  results = call.replay->run(inputs);
#endif
  for (const Value& result : results) {
    if (outputs.size() < call.outputs) {
      outputs.push_back(as_tensor(result));
    } else if (as_tensor(result).item() != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

GraphReplays::~GraphReplays() { forget(); }

void GraphReplays::forget() {
  if (has_run_) forget_cached_plans_of(owner());
}

std::vector<std::int64_t> GraphReplays::key_for(const std::vector<Value>& inputs) const {
  std::vector<std::int64_t> key = {owner(), graph_thread().exact ? 1 : 0, static_cast<int>(matmul_precision())};
  for (const Value& input : inputs) Replay::append_input_key(input, key);
  return key;
}

Tensors GraphReplays::run(const Graph& graph, const Tensors& inputs) {
  if (!runs_unobserved() || !graph.device.is_cpu() || inputs.size() != graph.inputs.size() ||
      !std::all_of(inputs.begin(), inputs.end(), can_feed_a_replay)) {
    return graph.run(inputs);
  }
  std::vector<Value> values;
  for (const Tensor& input : inputs) values.push_back(value_of(input));
  const bool by_scalars = by_scalars_;
  std::vector<std::int64_t> key = key_for(values);
  for (std::size_t index = 0; by_scalars && index < inputs.size(); ++index) {
    if (is_scalar_switch(values[index])) key.push_back(inputs[index].to_vector<std::int64_t>()[0]);
  }

  auto call = std::static_pointer_cast<const SeenCall>(find_cached_work(key));
  if (call != nullptr && !has_same_state(graph, call->state)) {
    forget();
    call = nullptr;
  }
  if (call == nullptr) {
    has_run_ = true;
    const std::uint64_t reads = graph_thread().host_reads, draws = random_state().draws;
    Tensors outputs = graph.run(inputs, by_scalars);
    const auto seen = std::make_shared<SeenCall>();
    seen->can_record = reads == graph_thread().host_reads && draws == random_state().draws;
    seen->bytes = sizeof(SeenCall);
    if (reads != graph_thread().host_reads && std::any_of(values.begin(), values.end(), is_scalar_switch))
      by_scalars_ = true;
    keep_work(key, seen);
    return outputs;
  }
  if (call->can_record) {
    call = recorded_call(graph, inputs, by_scalars);
    keep_work(key, call);
    ++graph_thread().stats.plans_built;
  }
  Tensors outputs;
  return call->replay != nullptr && replay_call(*call, values, outputs) ? outputs : graph.run(inputs);
}

}  // namespace torshq::detail
