// For bench/llm/beside_llama_cpp.py: the tokens a second of examples/llm.cpp's prompts and of its decoding.
//     speed FOLDER MODEL CAPACITY PROMPT_TOKENS NEW_TOKENS RUNS
#define TORSHQ_IMPLEMENTATION
#include <chrono>
#include "../../torshq.hpp"

#include "../../examples/language/inference.hpp"
#include "../../examples/llm/model.hpp"

namespace {

template <class Work>
double tokens_a_second(int tokens, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return tokens / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 7) throw torshq::Error("usage: speed FOLDER MODEL CAPACITY PROMPT_TOKENS NEW_TOKENS RUNS");
  llm::Config config = llm::Config::load(arguments[1]);
  config.cache = torshq::DType::f16;  // as llama.cpp's is
  const auto model = language::load_quantized<llm::Model>(config, arguments[2]);
  const int prompt_tokens = std::stoi(arguments[4]), new_tokens = std::stoi(arguments[5]);
  language::Tokens prompt(static_cast<std::size_t>(prompt_tokens));
  std::iota(prompt.begin(), prompt.end(), 0);
  for (int run = std::stoi(arguments[6]); run > 0; --run) {
    language::Sequence sequence(*model, config, std::stoi(arguments[3]));
    const double reading = tokens_a_second(prompt_tokens, [&] { sequence.extend(prompt); });
    const double decoding = tokens_a_second(new_tokens, [&] {
      for (int token = 0; token < new_tokens; ++token) sequence.extend({token});
    });
    std::printf("%.1f %.1f\n", reading, decoding);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
