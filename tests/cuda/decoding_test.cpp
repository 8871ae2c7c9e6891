// What the driver is asked to do for each token, counted where the back end calls it.
#include <atomic>

#include "torshq.hpp"
// The examples expect the library first.
#include "../../examples/gpt2/model.hpp"
#include "../../examples/language/inference.hpp"
#include "../../examples/llm/model.hpp"
#include "cuda/runtime.hpp"
#include "gpu.hpp"

namespace {
std::atomic<int> graph_launches, kernel_launches;
}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {
decltype(cudaGraphLaunch) __real_cudaGraphLaunch, __wrap_cudaGraphLaunch;
decltype(cudaLaunchKernel) __real_cudaLaunchKernel, __wrap_cudaLaunchKernel;

cudaError_t __wrap_cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ++graph_launches;
  return __real_cudaGraphLaunch(graph, stream);
}
cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                                    std::size_t shared_bytes, cudaStream_t stream) {
  ++kernel_launches;
  return __real_cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

using namespace torshq;

void check_decoding(const std::shared_ptr<Module>& network, const language::Decoder& config, const Recipe& recipe) {
  QuantizedModel model(network, recipe);
  model(index_tensor({1, 2}, {1, 2}));
  model.convert();
  const auto decode = [&](const std::function<void(std::int64_t)>& after_token) {
    language::Sequence sequence(model, config, 20);
    std::vector<std::vector<float>> logits = {sequence.extend({5, 3, 8})};
    for (std::int64_t token = 0; token < 12; ++token) {
      graph_launches = kernel_launches = 0;
      logits.push_back(sequence.extend({token}));
      after_token(token);
    }
    return logits;
  };
  const auto expected = decode([](std::int64_t /*token*/) {});
  model.to(Device::cuda());
  // A plan becomes a graph at its third run.
  const auto found = decode([](std::int64_t token) {
    CAPTURE(token);
    CHECK(graph_launches.load() == (token < 2 ? 0 : 1));
    CHECK((kernel_launches > 0) == (token < 2));
  });
  CHECK((found == expected));
}

TORSHQ_GPU_CASE("a decoding step is one graph launch, with the CPU's bits") {
  manual_seed(1);
  Recipe on_integers, weights_only;
  on_integers.others.weights = Scheme::per_group(4, 32);
  on_integers.others.dynamic = true;
  on_integers.attention["*"] = {};
  weights_only.others = Precision::weight_only(Scheme::per_group(4, 32));

  const llm::Config llama(language::JsonObject(R"({"model_type": "llama", "vocab_size": 96, "hidden_size": 64,
    "max_position_embeddings": 64, "num_hidden_layers": 2, "intermediate_size": 128, "num_attention_heads": 4,
    "num_key_value_heads": 2, "rms_norm_eps": 1e-5})"));
  check_decoding(std::make_shared<llm::Model>(llama), llama, on_integers);
  const gpt2::Config gpt = gpt2::Config::parse(
      R"({"model_type": "gpt2", "vocab_size": 96, "n_positions": 64, "n_embd": 64, "n_head": 2, "n_layer": 2})");
  check_decoding(std::make_shared<gpt2::Model>(gpt), gpt, weights_only);
}

}  // namespace
