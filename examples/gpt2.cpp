// GPT-2 from its published weights: scores text, quantizes the model, and generates or
// compresses text with the integer one.
// See docs/gpt2.md.
//
//     c++ -std=c++17 -O2 -pthread examples/gpt2.cpp -o gpt2 && ./gpt2 --help
#define TORSHQ_IMPLEMENTATION
#include "../torshq.hpp"
#include "gpt2/quantization.hpp"
#include "gpt2/tokenizer.hpp"
#include "language/commands.hpp"

using namespace language;

namespace {

torshq::Recipe chosen_recipe(const Options& options) {
  if (options.has("--recipe") && options.has("--bits")) throw Error("give either --bits or --recipe");
  if (options.has("--recipe")) return torshq::Recipe::load(options.required("--recipe"));
  const std::string bits = options.text("--bits", "4");
  if (bits != "4" && bits != "8") throw Error("--bits must be 4 or 8, but is '" + bits + "'; others need a --recipe");
  return gpt2::recipe_for(std::stoi(bits));
}

struct Gpt2 {
  using Config = gpt2::Config;
  using Tokenizer = gpt2::Tokenizer;
  using Model = gpt2::Model;
  static constexpr std::int64_t kWindow = INT32_MAX;
  static constexpr const char* kName = "gpt2";
  static constexpr const char* kUsage = R"(usage: gpt2 COMMAND FOLDER [--option value]...

FOLDER holds config.json, vocab.json, merges.txt and model.safetensors, as
huggingface.co/openai-community/gpt2 has them. With --model, the last is not needed.

  quantize   calibrates on a text and saves the integer model
    --text FILE        UTF-8, like the text that the model will meet
    --out FILE
    --bits N           of the blocks' weights: 4 or 8 (4)
    --recipe FILE      a recipe in JSON, in place of --bits
    --windows N        how many to calibrate on, from the text's start (8)
    --length N         tokens in a window (the model's context)
)";

  static std::shared_ptr<Module> load_float(const Config& config, const std::string& folder) {
    return gpt2::load_float(config, folder + "/model.safetensors");
  }

  static void quantize(const std::vector<std::string>& words) {
    const Options options(words, {"--text", "--out", "--bits", "--recipe", "--windows", "--length"});
    const std::string path = output_path(options);
    const torshq::Recipe recipe = chosen_recipe(options);
    const Config config = Config::load(options.folder);
    const torshq::Dataset windows = read_windows<Gpt2>(options, config, 8);
    torshq::QuantizedModel model(load_float(config, options.folder), recipe);
    std::fprintf(stderr, "calibrating on %zu windows\n", windows.size());
    model.calibrate(windows);
    model.convert();
    model.save(path);
    report_saved(model, path, "h.");
  }
};

}  // namespace

int main(int count, char** arguments) { return run_program<Gpt2>(count, arguments); }
