#include <doctest/doctest.h>

#include "torshq.hpp"
// The example's headers need the library's before them.
#include "../../examples/gpt2/quantization.hpp"
#include "../../examples/gpt2/tokenizer.hpp"
#include "../../examples/language/compression.hpp"
#include "io/file.hpp"
#include "support/devices.hpp"
#include "support/temporary_folder.hpp"

#define CHECK_REFUSED(expression, words) CHECK_THROWS_WITH_AS(expression, doctest::Contains(words), Error)

namespace torshq::testing {
namespace {

using gpt2::Tokens;
using Words = std::vector<std::string>;

constexpr const char* kTinyConfig = R"({"vocab_size": 53, "n_positions": 80, "n_embd": 24, "n_head": 3, "n_layer": 2,
  "n_inner": null, "layer_norm_epsilon": 1e-03, "tasks": {"text": ["}", {"n_head": 5}]}})";

Words words_of(std::string_view text) {
  Words words;
  for (std::size_t at = 0; at < text.size(); at += words.back().size()) {
    words.emplace_back(text.substr(at, gpt2::end_of_word(text, at) - at));
  }
  return words;
}

// A byte's token is its value. The merges' results follow, from 256, and then the end of the text.
class TinyVocabulary : public TemporaryFolder {
 public:
  TinyVocabulary() {
    int hidden = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      char entry[32];
      std::snprintf(entry, sizeof entry, R"("\u%04x": %d, )", static_cast<unsigned>(visible ? byte : hidden++), byte);
      json += entry;
    }
    json += R"("bc": 256, "ab": 257, "Ġa": 258, "aa": 259, "Ġabc": 260, "Ã©": 261, "\"\\": 262, "<|endoftext|>": 263})";
    write(json, "#version: 0.2\r\nb c\r\na b\r\nĠ a\r\na a\r\nĠa bc\r\nÃ ©\r\n\" \\\r\n");
  }
  void write(const std::string& vocabulary, const std::string& merges) const {
    detail::write_file(*this / "vocab.json", vocabulary);
    detail::write_file(*this / "merges.txt", merges);
  }
  gpt2::Tokenizer load() const { return gpt2::Tokenizer(*this / "."); }

  std::string json = "\xEF\xBB\xBF{";
};

// With weights large enough for every part to matter.
std::shared_ptr<gpt2::Model> tiny_gpt2(const gpt2::Config& config, Device device = test_device()) {
  manual_seed(5);
  auto model = std::make_shared<gpt2::Model>(config);
  for (Tensor parameter : model->parameters()) {
    parameter.assign(randn(parameter.shape()) * 0.25 + (parameter.rank() == 1 ? parameter : zeros({1})));
  }
  model->to(device);
  model->eval();
  return model;
}

Tokens random_tokens(std::int64_t count) { return randint(0, 53, {count}).to_vector<std::int64_t>(); }

Tensor logits_of(Module& model, const Tokens& tokens) {
  const Tensor ids = index_tensor(tokens, {1, static_cast<std::int64_t>(tokens.size())}, model.device());
  return select(model(ids), 0, 0).to(Device::cpu());
}

Tokens continuation(Module& model, const gpt2::Config& config, const Tokens& prompt, std::int64_t count) {
  Tokens made;
  gpt2::generate(model, config, prompt, count, {0, 1, 1}, [&](std::int64_t token) {
    made.push_back(token);
    return true;
  });
  return made;
}

TEST_CASE("GPT-2's words are runs of one kind of character, in any script") {
  CHECK(words_of("He'll pay $20, won't he?'S") ==
        Words{"He", "'ll", " pay", " $", "20", ",", " won", "'t", " he", "?'", "S"});
  CHECK(words_of("a   b \n\nc\t d  ") == Words{"a", "  ", " b", " \n", "\n", "c", "\t", " d", "  "});
  CHECK(words_of(" 's ") == Words{" '", "s", " "});
  CHECK(words_of("naïve Ωμέγα日本語。٣½x²") == Words{"naïve", " Ωμέγα日本語", "。", "٣½", "x", "²"});
  // A combining accent is no letter; a no-break space and an ideographic one are white space; U+001F is not.
  CHECK(words_of("e\u0301! 😀\u00A0\u3000z\x1F\x1F") ==
        Words{"e", "\u0301!", " 😀", "\u00A0", "\u3000", "z", "\x1F\x1F"});
}

TEST_CASE("GPT-2's tokenizer merges by rank, leftmost first, and loses no byte") {
  const gpt2::Tokenizer tokenizer = TinyVocabulary().load();
  CHECK(tokenizer.encode("abc abc ab") == Tokens{'a', 256, 260, ' ', 257});
  CHECK(tokenizer.encode("aaaaa") == Tokens{259, 259, 'a'});
  CHECK(tokenizer.encode("é\"\\") == Tokens{261, 262});
  CHECK(tokenizer.encode("a <|endoftext|><|endoftext|>b") == Tokens{'a', ' ', 263, 263, 'b'});
  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.encode(std::string(20000, 'a')) == Tokens(10000, 259));

  std::string text = "<|endoftext|>😀";
  for (char32_t code = 0; code < 0x900; ++code) gpt2::append_character(text, code);
  std::string decoded;
  for (const std::int64_t token : tokenizer.encode(text)) decoded += tokenizer.bytes_of(token);
  CHECK(decoded == text);
}

TEST_CASE("GPT-2's tokenizer refuses bad text and bad files by their cause") {
  const TinyVocabulary files;
  const gpt2::Tokenizer tokenizer = files.load();
  for (const char* text : {"ab\xE9 ", "ab\x80", "ab\xC0\xAF", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE2\x82"}) {
    CHECK_REFUSED(tokenizer.encode(text), "not UTF-8 at byte 2");
  }
  CHECK_REFUSED(tokenizer.bytes_of(264), "no token 264");
  CHECK_REFUSED(gpt2::Tokenizer(files / "absent"), "vocab.json: ");
  files.write(files.json, "b c\nc b\n");
  CHECK_REFUSED(files.load(), "merges.txt: line 2, 'c b'");
  files.write(files.json.substr(0, 100), "b c");
  CHECK_REFUSED(files.load(), "vocab.json: invalid JSON");
  files.write(R"({"a": 0, "b": 0})", "");
  CHECK_REFUSED(files.load(), "two tokens have the number 0");
  files.write(R"({"a": 0})", "");
  CHECK_REFUSED(files.load(), "no token for the byte 0");
}

TEST_CASE("GPT-2's configuration is read, and one of another model is refused") {
  const gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  CHECK(Tokens{config.vocabulary, config.context, config.width, config.inner_width, config.heads, config.blocks} ==
        Tokens{53, 80, 24, 96, 3, 2});
  CHECK(config.eps == 1e-3F);
  CHECK_REFUSED(gpt2::Config::parse(R"({"model_type": "bert"})"), "model_type is \"bert\"");
  CHECK_REFUSED(gpt2::Config::parse("{}"), "vocab_size is missing");
  CHECK_REFUSED(gpt2::Config::parse(R"({"vocab_size": 1.5})"), "vocab_size must be a whole number");
}

TEST_CASE("GPT-2 loads weights with either prefix, without the masks, and tied") {
  const gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  const auto source = tiny_gpt2(config, Device::cpu());
  const TemporaryFolder folder;
  const Tokens tokens = random_tokens(7);
  for (const std::string prefix : {"", "transformer."}) {
    TensorMap weights = {{prefix + "h.0.attn.bias", ones({1, 1, 80, 80})}};
    for (const auto& [name, weight] : source->named_parameters()) weights[prefix + name] = weight;
    save_tensors(folder / "model.safetensors", weights);
    const auto loaded = gpt2::load_float(config, folder / "model.safetensors");
    CHECK(equal(logits_of(*loaded, tokens), logits_of(*source, tokens)));
    CHECK(loaded->submodule("lm_head").parameters()[0].is_same(loaded->get_parameter("wte.weight")));
  }
}

TEST_CASE("GPT-2's cache gives the whole sequence's logits, in place and by one plan") {
  const gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  const auto model = tiny_gpt2(config);
  const Tokens tokens = random_tokens(78);
  const Tensor whole = logits_of(*model, tokens);
  gpt2::Sequence sequence(*model, config, 78);
  const auto follows = [&](std::int64_t first, std::int64_t end) {
    const std::vector<float> logits = sequence.extend({tokens.begin() + first, tokens.begin() + end});
    return allclose(tensor(logits, {53}), select(whole, 0, end - 1), 1e-4, 1e-4);
  };
  CHECK(follows(0, 70));
  for (std::int64_t at = 70; at < 77; ++at) CHECK(follows(at, at + 1));

  reset_launch_stats();
  reset_peak_memory(test_device());
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  sequence.extend({tokens.back()});
  CHECK(launch_stats().plans_built == 0);
  CHECK(memory_stats(test_device()).bytes_peak - before < 78 * 24 * sizeof(float));
  CHECK_REFUSED(sequence.extend({1}), "room for 0 more");
  CHECK_REFUSED(gpt2::Sequence(*model, config, 81), "the model has 80");
}

TEST_CASE("GPT-2's perplexity is of each token given those before it in its window") {
  const auto model = tiny_gpt2(gpt2::Config::parse(kTinyConfig));
  const Tokens tokens = random_tokens(11);
  double total = 0;
  for (const std::int64_t first : {0, 5}) {
    for (auto next = tokens.begin() + first + 1; next < tokens.begin() + first + 5; ++next) {
      const Tensor logits = select(logits_of(*model, {tokens.begin() + first, next}), 0, -1);
      total += (logsumexp(logits) - select(logits, 0, *next)).item<double>();
    }
  }
  CHECK(gpt2::perplexity(*model, gpt2::windows_of(tokens, 2, 5)) == doctest::Approx(std::exp(total / 8)).epsilon(1e-4));
  CHECK_REFUSED(gpt2::windows_of(tokens, 3, 5), "has 11 tokens");
}

TEST_CASE("the sampler draws from the softmax of the likeliest tokens") {
  const std::vector<float> logits = {0, 2 + 2 * std::log(3.0F), -1, 2, 1};
  gpt2::Sampler sampler(2, 2, 7);
  std::map<std::int64_t, int> counts;
  for (int draw = 0; draw < 4000; ++draw) ++counts[sampler(logits)];
  CHECK(std::abs(counts[1] - 3000) < 100);
  CHECK(counts[1] + counts[3] == 4000);
  CHECK(gpt2::Sampler(0, 40, 1)({1, 3, 3, 2}) == 1);
  CHECK_REFUSED(sampler({1, std::nanf("")}), "NaN");
}

TEST_CASE("a quantized GPT-2 stores its head once, and generates from its file") {
  const gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  const auto model = tiny_gpt2(config, Device::cpu());
  const TemporaryFolder folder;
  const Tokens tokens = random_tokens(30);
  for (const auto& [bits, most_error] : {std::pair(8, 0.04), std::pair(4, 0.35)}) {
    QuantizedModel quantized(model, gpt2::recipe_for(bits));
    quantized.calibrate(gpt2::windows_of(random_tokens(320), 4, 80));
    quantized.convert();
    quantized.save(folder / "integer.safetensors");
    CHECK(load_tensors(folder / "integer.safetensors").count("lm_head/codes") == 0);

    const auto loaded = gpt2::load_quantized<gpt2::Model>(config, folder / "integer.safetensors");
    const Tensor exact = logits_of(*model, tokens);
    CHECK(equal(logits_of(*loaded, tokens), logits_of(quantized, tokens)));
    CHECK((norm(logits_of(*loaded, tokens) - exact) / norm(exact)).item() < most_error);
    Tokens text = {3, 1, 4};
    for (const std::int64_t token : continuation(*loaded, config, text, 6)) {
      CHECK(token == argmax(select(logits_of(*loaded, text), 0, -1)).item<std::int64_t>());
      text.push_back(token);
    }
    CHECK(text.size() == 9);
  }
}

std::shared_ptr<QuantizedModel> four_bit_gpt2(const gpt2::Config& config) {
  Recipe recipe = gpt2::recipe_for(4);
  recipe.layers["h.0.mlp.c_proj"] = Precision::weight_only(Scheme::per_group(4, 32));
  recipe.layers["h.1.attn.c_proj"] = Precision::float32();
  recipe.repairs.rounding = false;
  auto model = std::make_shared<QuantizedModel>(tiny_gpt2(config, Device::cpu()), recipe);
  model->calibrate(gpt2::windows_of(random_tokens(80), 1, 80));
  model->convert();
  return model;
}

TEST_CASE("a quantized GPT-2 has the same bits at once and token by token, with a cache of any capacity") {
  const gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  const auto model = four_bit_gpt2(config);
  const Tokens tokens = random_tokens(40);
  const Tensor whole = logits_of(*model, tokens);
  model->to(test_device());
  CHECK(equal(logits_of(*model, tokens), whole));
  for (const std::int64_t capacity : {40, 77}) {
    gpt2::Sequence sequence(*model, config, capacity);
    CHECK(sequence.extend({tokens.begin(), tokens.begin() + 35}) == select(whole, 0, 34).to_vector());
    for (std::size_t at = 35; at < 40; ++at)
      CHECK(sequence.extend({tokens[at]}) == select(whole, 0, static_cast<std::int64_t>(at)).to_vector());
  }
}

TEST_CASE("tokens that are packed on any device unpack on the portable path, and damage is refused") {
  gpt2::Config config = gpt2::Config::parse(kTinyConfig);
  const auto model = four_bit_gpt2(config);
  config.context = 16;  // so that there are two windows
  const Tokens unlikely = random_tokens(20), likely = continuation(*model, config, {52}, 16);
  model->to(test_device());
  const std::string packed = gpt2::pack(*model, config, 52, unlikely);
  CHECK(gpt2::pack(*model, config, 52, likely).size() - 8 < (packed.size() - 8) / 2);

  model->to(Device::cpu());
  const detail::AtExit restore([before = cpu_isa()] { set_cpu_isa(before); });
  set_cpu_isa("portable");
  CHECK(gpt2::unpack(*model, config, 52, packed) == unlikely);
  CHECK(gpt2::unpack(*model, config, 52, gpt2::pack(*model, config, 52, {})).empty());
  CHECK_REFUSED(gpt2::unpack(*model, config, 51, packed), "not packed with this model");
  for (const std::size_t kept : {std::size_t{0}, std::size_t{10}})
    CHECK_REFUSED(gpt2::unpack(*model, config, 52, packed.substr(0, kept)), "damaged");
}

}  // namespace
}  // namespace torshq::testing
