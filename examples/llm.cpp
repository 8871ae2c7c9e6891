// Language models of the Llama family, from their published folders: scores text, quantizes the model for this library
// or for llama.cpp, and generates or compresses text with the integer one.
// See docs/llm.md.
//
//     c++ -std=c++17 -O2 -pthread examples/llm.cpp -o llm && ./llm --help
#define TORSHQ_IMPLEMENTATION
#include "../torshq.hpp"
#include "language/commands.hpp"
#include "llm/gguf.hpp"
#include "llm/quantization.hpp"

using namespace language;

namespace {

struct Llama {
  using Config = llm::Config;
  using Tokenizer = llm::Tokenizer;
  using Model = llm::Model;
  static constexpr std::int64_t kWindow = 512;
  static constexpr const char* kName = "llm";
  static constexpr const char* kUsage = R"(usage: llm COMMAND FOLDER [--option value]...

FOLDER holds config.json, tokenizer.json and the safetensors of a Llama, SmolLM2, Qwen2,
Qwen3 or Mistral, as huggingface.co has them. With --model, the weights are not needed.

  quantize   calibrates on a text and saves the integer model
    --text FILE        UTF-8, like the text that the model will meet
    --out FILE         safetensors, or for llama.cpp a name that ends in .gguf
    --bits X           the average for the blocks' weights, with their scales (4.25)
    --type NAME        in place of --bits, and for GGUF: q8_0, q5_0, q4_0 or iq4_nl;
                       or f16, which needs no text
    --recipe FILE      a recipe in JSON, in place of those
    --windows N        how many to calibrate on (32)
    --sampled N        how many of those the model writes itself; the others are
                       spread over the text (half)
    --length N         tokens in a window (512)
    --distil N         then teaches the scales on this many windows (0)
    --device NAME      cpu or cuda (cuda, if there is one)
)";

  static std::shared_ptr<Module> load_float(const Config& config, const std::string& folder) {
    return llm::load_float(config, folder);
  }

  static torshq::Recipe chosen_recipe(const Options& options, const Config& config, Module& model,
                                      const torshq::Dataset& windows) {
    if (options.has("--recipe")) return torshq::Recipe::load(options.required("--recipe"));
    if (options.has("--type"))
      return llm::recipe_of_type(config, llm::GgufType::named(options.required("--type")).scheme);
    const float bits = real_number("--bits", options.text("--bits", "4.25"));
    const torshq::Dataset some = windows.shuffled(1).take(4);
    std::fprintf(stderr, "measuring each layer's sensitivity on %zu windows\n", some.size());
    return llm::recipe_within(bits, llm::sensitivities(model, some));
  }

  static void save_gguf(const Options& options, const Config& config, const Module& model) {
    const std::string name = std::filesystem::canonical(options.folder).filename().string();
    llm::GgufModel(config, llm::GgufType::named(options.required("--type")), model.state())
        .save(Tokenizer(options.folder), name, options.required("--out"));
  }

  static void quantize(const std::vector<std::string>& words) {
    const Options options(words, {"--text", "--out", "--bits", "--type", "--recipe", "--windows", "--sampled",
                                  "--length", "--distil", "--device"});
    const std::string path = output_path(options);
    if (int{options.has("--bits")} + int{options.has("--type")} + int{options.has("--recipe")} > 1)
      throw Error("give only one of --bits, --type and --recipe");
    const bool for_llama_cpp = std::filesystem::path(path).extension() == ".gguf";
    if (for_llama_cpp && !options.has("--type"))
      throw Error("a GGUF file needs --type, as it has only its own formats");
    const Config config = Config::load(options.folder);
    if (for_llama_cpp) llm::require_fit_for_gguf(config, llm::GgufType::named(options.required("--type")));
    const std::shared_ptr<Module> floats = llm::load_float(config, options.folder, true);
    if (options.text("--type", "") == "f16") {
      if (!for_llama_cpp) throw Error("--type f16 is for a GGUF file alone");
      save_gguf(options, config, *floats);
      std::printf("saved %s\n", path.c_str());
      return;
    }

    const Tokenizer tokenizer(options.folder);
    const Tokens tokens = read_tokens(options, tokenizer);
    const auto spread = [&](std::int64_t count) {
      return windows_of(tokens, count, window_length<Llama>(options, config), tokenizer.opening(), true);
    };
    const std::int64_t count = options.number("--windows", 32, 1),
                       sampled = options.number("--sampled", count / 2, 0, count - 1);
    std::vector<torshq::Batch> batches;
    for (const torshq::Batch& window : spread(count - sampled)) batches.push_back(window);
    const std::int64_t steps = options.number("--distil", 0, 0);
    const torshq::Dataset lessons = spread(std::max<std::int64_t>(steps, 1));
    if (const torshq::Device device = chosen_device(options, torshq::Device::cuda_if_available()); !device.is_cpu())
      floats->to(device);
    if (sampled > 0) {
      std::fprintf(stderr, "sampling %lld windows from the model\n", static_cast<long long>(sampled));
      const std::int64_t length = window_length<Llama>(options, config);
      const Tokens written = llm::sampled_text(*floats, config, tokenizer, sampled * length);
      for (const torshq::Batch& window : windows_of(written, sampled, length, tokenizer.opening()))
        batches.push_back(window);
    }
    const torshq::Dataset windows(std::move(batches));
    torshq::QuantizedModel model(floats, chosen_recipe(options, config, *floats, windows));
    std::fprintf(stderr, "calibrating on %zu windows\n", windows.size());
    model.calibrate(windows);
    if (steps > 0) llm::distil_scales(model, floats, lessons);
    model.convert();
    for_llama_cpp ? save_gguf(options, config, model) : model.save(path);
    report_saved(model, path, llm::kBlocks);
  }
};

}  // namespace

int main(int count, char** arguments) { return run_program<Llama>(count, arguments); }
