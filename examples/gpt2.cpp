// GPT-2 from its published weights: scores text, quantizes the model, and generates or
// compresses text with the integer one.
// See docs/gpt2.md.
//
//     c++ -std=c++17 -O2 -pthread examples/gpt2.cpp -o gpt2 && ./gpt2 --help
#define TORSHQ_IMPLEMENTATION
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "../torshq.hpp"
#include "gpt2/compression.hpp"
#include "gpt2/inference.hpp"
#include "gpt2/quantization.hpp"

using namespace gpt2;

namespace {

constexpr const char* kUsage = R"(usage: gpt2 COMMAND FOLDER [--option value]...

FOLDER holds config.json, vocab.json, merges.txt and model.safetensors, as
huggingface.co/openai-community/gpt2 has them. With --model, the last is not needed.

  quantize   calibrates on a text and saves the integer model
    --text FILE        UTF-8, like the text that the model will meet
    --out FILE
    --bits N           of the blocks' weights: 4 or 8 (4)
    --recipe FILE      a recipe in JSON, in place of --bits
    --windows N        how many to calibrate on, from the text's start (8)
    --length N         tokens in a window (the model's context)
  generate   continues a prompt, until the model ends the text or there are enough tokens
    --model FILE       what quantize saved (the float model)
    --prompt TEXT      (none)
    --tokens N         (128)
    --temperature T    0 takes the likeliest token (0.8)
    --top-k N          draws from this many of the likeliest (40)
    --seed N           (1)
  score      prints the perplexity of a text
    --text FILE, --model FILE, --length N    as above
    --windows N        how many to score, from the text's start (16)
  pack       compresses a text, which then unpacks on any processor or GPU
    --text FILE, --model FILE, --out FILE
    --device NAME      cpu or cuda (cpu)
  unpack     gives the text back
    --packed FILE, --model FILE, --out FILE, --device NAME
  tokenize   prints the tokens of a text, one to a line
    --text FILE
)";

class Options {
 public:
  Options(const std::vector<std::string>& words, const std::vector<std::string>& known) {
    if (words.size() < 2 || words[1].compare(0, 2, "--") == 0) throw Error(words[0] + " needs the model's folder");
    folder = words[1];
    for (std::size_t index = 2; index < words.size(); index += 2) {
      const std::string& name = words[index];
      if (std::find(known.begin(), known.end(), name) == known.end()) {
        throw Error(words[0] + " has no option '" + name + "'; see --help");
      }
      if (index + 1 == words.size()) throw Error(name + " needs a value");
      if (!given_.emplace(name, words[index + 1]).second) throw Error(name + " is given twice");
    }
  }

  bool has(const std::string& name) const { return given_.count(name) != 0; }
  const std::string& required(const std::string& name) const {
    if (!has(name)) throw Error(name + " is required; see --help");
    return given_.at(name);
  }
  std::string text(const std::string& name, const std::string& otherwise) const {
    return has(name) ? given_.at(name) : otherwise;
  }
  std::int64_t number(const std::string& name, std::int64_t otherwise, std::int64_t least,
                      std::int64_t most = INT32_MAX) const {
    return has(name) ? whole_number(name, given_.at(name), least, most) : otherwise;
  }
  std::string float_weights() const { return folder + "/model.safetensors"; }

  std::string folder;

 private:
  std::map<std::string, std::string> given_;
};

Tokens read_tokens(const Options& options) {
  const Tokenizer tokenizer(options.folder);
  return parse_file(options.required("--text"), [&](std::string_view text) { return tokenizer.encode(text); });
}

torshq::Dataset read_windows(const Options& options, const Config& config, std::int64_t usual_count) {
  return windows_of(read_tokens(options), options.number("--windows", usual_count, 1),
                    options.number("--length", config.context, 2, config.context));
}

std::shared_ptr<Module> chosen_model(const Options& options, const Config& config) {
  if (options.has("--model")) return load_quantized(config, options.required("--model"));
  return load_float(config, options.float_weights());
}

torshq::Recipe chosen_recipe(const Options& options) {
  if (options.has("--recipe") && options.has("--bits")) throw Error("give either --bits or --recipe");
  if (options.has("--recipe")) return torshq::Recipe::load(options.required("--recipe"));
  const std::string bits = options.text("--bits", "4");
  if (bits != "4" && bits != "8") throw Error("--bits must be 4 or 8, but is '" + bits + "'; others need a --recipe");
  return recipe_for(std::stoi(bits));
}

// Checked first, since calibrating takes a while.
std::string output_path(const Options& options) {
  namespace fs = std::filesystem;
  const std::string& path = options.required("--out");
  std::error_code absent;
  if (fs::is_directory(path, absent) || !fs::is_directory(fs::absolute(path, absent).parent_path(), absent)) {
    throw Error("--out must name a file in a folder that exists, but is '" + path + "'");
  }
  for (const std::string& input : {options.float_weights(), options.text("--text", ""), options.text("--recipe", ""),
                                   options.text("--model", ""), options.text("--packed", "")}) {
    if (fs::equivalent(path, input, absent)) throw Error("--out would replace " + input);
  }
  return path;
}

void run_quantize(const Options& options) {
  const std::string path = output_path(options);
  const torshq::Recipe recipe = chosen_recipe(options);
  const Config config = Config::load(options.folder);
  const torshq::Dataset windows = read_windows(options, config, 8);
  torshq::QuantizedModel model(load_float(config, options.float_weights()), recipe);
  std::fprintf(stderr, "calibrating on %zu windows\n", windows.size());
  model.calibrate(windows);
  model.convert();
  model.save(path);
  std::printf("%s\nsaved %s, with %.3f bits for each weight of the blocks\n", model.summary().c_str(), path.c_str(),
              bits_per_block_weight(model));
}

void run_generate(const Options& options) {
  const std::int64_t count = options.number("--tokens", 128, 1);
  const Sampler sampler(real_number("--temperature", options.text("--temperature", "0.8")),
                        options.number("--top-k", 40, 1), static_cast<std::uint64_t>(options.number("--seed", 1, 0)));
  const Config config = Config::load(options.folder);
  const Tokenizer tokenizer(options.folder);
  const std::string prompt = options.text("--prompt", "");
  const Tokens tokens = prompt.empty() ? Tokens{tokenizer.end_of_text()} : tokenizer.encode(prompt);
  const std::shared_ptr<Module> model = chosen_model(options, config);

  const auto start = std::chrono::steady_clock::now();
  int made = 0;
  generate(*model, config, tokens, count, sampler, [&](std::int64_t token) {
    if (made++ == 0) std::fputs(prompt.c_str(), stdout);
    if (token == tokenizer.end_of_text()) return false;
    const std::string& bytes = tokenizer.bytes_of(token);
    std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    return std::fflush(stdout) == 0;
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  std::puts("");
  std::fflush(stdout);
  std::fprintf(stderr, "%d tokens in %.3f s, %.1f a second\n", made, seconds, made / seconds);
}

void run_score(const Options& options) {
  const Config config = Config::load(options.folder);
  const torshq::Dataset windows = read_windows(options, config, 16);
  std::printf("perplexity %.4f\n", perplexity(*chosen_model(options, config), windows));
}

void run_packing(const Options& options, bool packs) {
  const std::string path = output_path(options), device = options.text("--device", "cpu");
  if (device != "cpu" && device != "cuda") throw Error("--device must be cpu or cuda, but is '" + device + "'");
  const std::string& source = options.required(packs ? "--text" : "--packed");
  const std::string given = read_file(source);
  const Config config = Config::load(options.folder);
  const Tokenizer tokenizer(options.folder);
  const auto model = load_quantized(config, options.required("--model"));
  if (device == "cuda") model->to(torshq::Device::cuda());
  std::string result;
  try {
    if (packs) {
      result = pack(*model, config, tokenizer.end_of_text(), tokenizer.encode(given));
    } else {
      for (const std::int64_t token : unpack(*model, config, tokenizer.end_of_text(), given))
        result += tokenizer.bytes_of(token);
    }
  } catch (const Error& error) {
    throw Error(source + ": " + error.what());
  }
  std::ofstream file(path, std::ios::binary);
  if (!(file << result << std::flush)) throw Error(path + " could not be written");
  std::printf("%zu bytes became %zu\n", given.size(), result.size());
}

void run(const std::vector<std::string>& words) {
  if (words[0] == "quantize") {
    run_quantize({words, {"--text", "--out", "--bits", "--recipe", "--windows", "--length"}});
  } else if (words[0] == "generate") {
    run_generate({words, {"--model", "--prompt", "--tokens", "--temperature", "--top-k", "--seed"}});
  } else if (words[0] == "score") {
    run_score({words, {"--text", "--model", "--windows", "--length"}});
  } else if (words[0] == "pack") {
    run_packing({words, {"--text", "--model", "--out", "--device"}}, true);
  } else if (words[0] == "unpack") {
    run_packing({words, {"--packed", "--model", "--out", "--device"}}, false);
  } else if (words[0] == "tokenize") {
    for (const std::int64_t token : read_tokens({words, {"--text"}})) std::puts(std::to_string(token).c_str());
  } else {
    throw Error("there is no command '" + words[0] + "'; see --help");
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw Error("the output could not be written");
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto asks_for_help = [](const std::string& word) { return word == "--help" || word == "-h"; };
  if (words.empty() || std::any_of(words.begin(), words.end(), asks_for_help)) {
    std::fputs(kUsage, words.empty() ? stderr : stdout);
    return words.empty() ? 2 : 0;
  }
  try {
    run(words);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gpt2: %s\n", error.what());
    return 1;
  }
}
