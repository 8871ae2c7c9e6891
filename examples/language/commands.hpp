// The command line of a program for one family of models. The family has:
//   kName, and kUsage, which ends with what `quantize` takes
//   Config, a Decoder with load(folder); Tokenizer, made from the folder; Model, made from the Config
//   kWindow, the most tokens in a window unless --length says otherwise
//   load_float(config, folder), and quantize(words)
#pragma once
#include <chrono>
#include <filesystem>
#include <fstream>

#include "compression.hpp"

namespace language {

inline constexpr const char* kCommonUsage =
    R"(  generate   continues a prompt, until the model ends the text or there are enough tokens
    --model FILE       what quantize saved (the float model)
    --prompt TEXT      (none)
    --tokens N         (128)
    --temperature T    0 takes the likeliest token (0.8)
    --top-k N          draws from this many of the likeliest (40)
    --seed N           (1)
    --cache TYPE       of the keys and values: f32, f16 or i8 (f32)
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

  std::string folder;

 private:
  std::map<std::string, std::string> given_;
};

// Checked first, since calibrating takes a while.
inline std::string output_path(const Options& options) {
  namespace fs = std::filesystem;
  const std::string& path = options.required("--out");
  std::error_code absent;
  if (fs::is_directory(path, absent) || !fs::is_directory(fs::absolute(path, absent).parent_path(), absent)) {
    throw Error("--out must name a file in a folder that exists, but is '" + path + "'");
  }
  std::vector<std::string> inputs = {options.folder + "/model.safetensors"};
  for (const char* name : {"--text", "--recipe", "--model", "--packed"}) inputs.push_back(options.text(name, ""));
  // Large models have their weights in shards, as model-00001-of-00002.safetensors.
  for (const fs::directory_entry& entry : fs::directory_iterator(options.folder, absent)) {
    if (entry.path().filename().string().find("-of-") != std::string::npos) inputs.push_back(entry.path().string());
  }
  for (const std::string& input : inputs) {
    if (fs::equivalent(path, input, absent)) throw Error("--out would replace " + input);
  }
  return path;
}

inline torshq::Device chosen_device(const Options& options, torshq::Device otherwise) {
  if (!options.has("--device")) return otherwise;
  const std::string& name = options.required("--device");
  if (name != "cpu" && name != "cuda") throw Error("--device must be cpu or cuda, but is '" + name + "'");
  return name == "cuda" ? torshq::Device::cuda() : torshq::Device::cpu();
}

inline Tokens read_tokens(const Options& options, const Tokenizer& tokenizer) {
  return parse_file(options.required("--text"), [&](std::string_view text) { return tokenizer.encode(text); });
}

inline Tokens opened(const Tokenizer& tokenizer, Tokens tokens) {
  tokens.insert(tokens.begin(), tokenizer.opening().begin(), tokenizer.opening().end());
  return tokens;
}

template <class Family>
std::int64_t window_length(const Options& options, const Decoder& config) {
  return options.number("--length", std::min(config.context, Family::kWindow), 2, config.context);
}

template <class Family>
torshq::Dataset read_windows(const Options& options, const Decoder& config, std::int64_t usual_count) {
  const typename Family::Tokenizer tokenizer(options.folder);
  const std::int64_t count = options.number("--windows", usual_count, 1);
  return windows_of(opened(tokenizer, read_tokens(options, tokenizer)), count, window_length<Family>(options, config),
                    tokenizer.opening());
}

template <class Family>
std::shared_ptr<Module> chosen_model(const Options& options, const typename Family::Config& config) {
  if (options.has("--model")) return load_quantized<typename Family::Model>(config, options.required("--model"));
  return Family::load_float(config, options.folder);
}

inline void report_saved(const torshq::QuantizedModel& model, const std::string& path, const std::string& blocks) {
  std::printf("%s\nsaved %s, with %.3f bits for each weight of the blocks\n", model.summary().c_str(), path.c_str(),
              bits_per_weight(model, blocks));
}

template <class Family>
void run_generate(const Options& options) {
  const std::int64_t count = options.number("--tokens", 128, 1);
  const Sampler sampler(real_number("--temperature", options.text("--temperature", "0.8")),
                        options.number("--top-k", 40, 1), static_cast<std::uint64_t>(options.number("--seed", 1, 0)));
  auto config = Family::Config::load(options.folder);
  const std::string cache = options.text("--cache", "f32");
  if (cache != "f32" && cache != "f16" && cache != "i8")
    throw Error("--cache must be f32, f16 or i8, but is '" + cache + "'");
  config.cache = cache == "f32" ? torshq::DType::f32 : cache == "f16" ? torshq::DType::f16 : torshq::DType::i8;
  const typename Family::Tokenizer tokenizer(options.folder);
  const std::string prompt = options.text("--prompt", "");
  Tokens tokens = opened(tokenizer, tokenizer.encode(prompt));
  if (tokens.empty()) tokens = {tokenizer.end_of_text()};
  const std::shared_ptr<Module> model = chosen_model<Family>(options, config);

  const auto start = std::chrono::steady_clock::now();
  int made = 0;
  generate(*model, config, tokens, count, sampler, [&](std::int64_t token) {
    if (made++ == 0) std::fputs(prompt.c_str(), stdout);
    if (tokenizer.ends_text(token)) return false;
    if (token >= tokenizer.size()) return true;  // a model may have more rows than there are tokens
    const std::string& bytes = tokenizer.bytes_of(token);
    std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    return std::fflush(stdout) == 0;
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  std::puts("");
  std::fflush(stdout);
  std::fprintf(stderr, "%d tokens in %.3f s, %.1f a second\n", made, seconds, made / seconds);
}

template <class Family>
void run_score(const Options& options) {
  const auto config = Family::Config::load(options.folder);
  const torshq::Dataset windows = read_windows<Family>(options, config, 16);
  std::printf("perplexity %.4f\n", perplexity(*chosen_model<Family>(options, config), windows));
}

template <class Family>
void run_packing(const Options& options, bool packs) {
  const std::string path = output_path(options);
  const torshq::Device device = chosen_device(options, torshq::Device::cpu());
  const std::string& source = options.required(packs ? "--text" : "--packed");
  const std::string given = read_file(source);
  const auto config = Family::Config::load(options.folder);
  const typename Family::Tokenizer tokenizer(options.folder);
  const auto model = load_quantized<typename Family::Model>(config, options.required("--model"));
  if (!device.is_cpu()) model->to(device);
  const std::int64_t start = tokenizer.opening().empty() ? tokenizer.end_of_text() : tokenizer.opening()[0];
  std::string result;
  try {
    if (packs) {
      result = pack(*model, config, start, tokenizer.encode(given, true));
    } else {
      for (const std::int64_t token : unpack(*model, config, start, given)) result += tokenizer.bytes_of(token);
    }
  } catch (const Error& error) {
    throw Error(source + ": " + error.what());
  }
  std::ofstream file(path, std::ios::binary);
  if (!(file << result << std::flush)) throw Error(path + " could not be written");
  std::printf("%zu bytes became %zu\n", given.size(), result.size());
}

template <class Family>
void run_command(const std::vector<std::string>& words) {
  if (words[0] == "quantize") {
    Family::quantize(words);
  } else if (words[0] == "generate") {
    run_generate<Family>({words, {"--model", "--prompt", "--tokens", "--temperature", "--top-k", "--seed", "--cache"}});
  } else if (words[0] == "score") {
    run_score<Family>({words, {"--text", "--model", "--windows", "--length"}});
  } else if (words[0] == "pack") {
    run_packing<Family>({words, {"--text", "--model", "--out", "--device"}}, true);
  } else if (words[0] == "unpack") {
    run_packing<Family>({words, {"--packed", "--model", "--out", "--device"}}, false);
  } else if (words[0] == "tokenize") {
    const Options options(words, {"--text"});
    const typename Family::Tokenizer tokenizer(options.folder);
    for (const std::int64_t token : opened(tokenizer, read_tokens(options, tokenizer)))
      std::puts(std::to_string(token).c_str());
  } else {
    throw Error("there is no command '" + words[0] + "'; see --help");
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw Error("the output could not be written");
}

template <class Family>
int run_program(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto asks_for_help = [](const std::string& word) { return word == "--help" || word == "-h"; };
  if (words.empty() || std::any_of(words.begin(), words.end(), asks_for_help)) {
    std::fprintf(words.empty() ? stderr : stdout, "%s%s", Family::kUsage, kCommonUsage);
    return words.empty() ? 2 : 0;
  }
  try {
    run_command<Family>(words);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", Family::kName, error.what());
    return 1;
  }
}

}  // namespace language
