// The tokenizers of the Llama family, from tokenizer.json: byte-level ones, and those that came from SentencePiece.
#pragma once
#include <filesystem>

#include "../language/tokenizer.hpp"
#include "composition.hpp"

namespace llm {

using namespace language;

class Tokenizer : public language::Tokenizer {
 public:
  // What a GGUF file says of it, with the numbers and the names that llama.cpp knows.
  struct Description {
    enum Kind : std::int32_t { normal = 1, unknown, control, user_defined, unused, byte };
    struct Entry {
      std::string spelling;
      Kind kind = unused;
      float score = 0;  // the higher, the earlier it is merged
    };
    std::vector<Entry> entries;
    std::vector<std::string> merges;
    std::string words;  // the rule that cuts them; empty for SentencePiece
    bool adds_blank = false;
    std::int64_t start = -1;
    std::string chat_template;
  };

  explicit Tokenizer(const std::string& folder) {
    parse_file(folder + "/tokenizer.json", [this](std::string_view text) { read_tokenizer(JsonObject(text)); });
    const auto read_if_there = [&](const char* name, const auto& read) {
      if (std::filesystem::exists(folder + name)) parse_file(folder + name, read);
    };
    read_if_there("/tokenizer_config.json", [this](std::string_view text) { read_settings(JsonObject(text)); });
    read_if_there("/chat_template.jinja", [this](std::string_view text) { description_.chat_template = text; });
    for (const char* name : {"/generation_config.json", "/config.json"})
      read_if_there(name, [this](std::string_view text) { read_ends(JsonObject(text)); });
    if (ends_.empty()) throw Error(folder + ": none of its files names the token that ends a text");
  }

  const Description& description() const { return description_; }

 private:
  static constexpr std::string_view kBlankMark = "\xE2\x96\x81";

  static std::string with_blanks(std::string text) {
    for (std::size_t at = 0; (at = text.find(kBlankMark, at)) != std::string::npos;)
      text.replace(at, kBlankMark.size(), " ");
    return text;
  }

  // Those of a Sequence, or else the one.
  static std::vector<JsonObject> steps_of(const JsonObject& file, const std::string& stage, const std::string& list) {
    if (!file.has(stage)) return {};
    const JsonObject whole(file[stage]);
    if (whole.string("type") != "Sequence") return {whole};
    const std::vector<std::string_view> steps = json_list(whole[list]);
    return {steps.begin(), steps.end()};
  }

  static std::string types_of(const std::vector<JsonObject>& steps) {
    std::string types;
    for (const JsonObject& step : steps) types += (types.empty() ? "" : ", ") + step.string("type");
    return types;
  }

  Description::Entry& entry_of(std::int64_t token) {
    std::vector<Description::Entry>& entries = description_.entries;
    entries.resize(std::max(entries.size(), static_cast<std::size_t>(token) + 1));
    return entries[static_cast<std::size_t>(token)];
  }

  void read_tokenizer(const JsonObject& file) {
    const JsonObject model(file["model"]);
    model.require_value("type", "\"BPE\"");
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) model.require_value(affix, "\"\"");
    starts_from_characters_ = model.flag("byte_fallback");
    takes_whole_words_ = model.flag("ignore_merges");
    const auto changes = steps_of(file, "normalizer", "normalizers"),
               cuts = steps_of(file, "pre_tokenizer", "pretokenizers");
    if (!(starts_from_characters_ ? read_piece_rules(changes, cuts) : read_byte_rules(changes, cuts)))
      throw Error("the normalizer [" + types_of(changes) + "] with the pre_tokenizer [" + types_of(cuts) +
                  "] is not supported");
    read_vocabulary(model);
    for (const std::string_view text : json_list(file.has("added_tokens") ? file["added_tokens"] : "[]")) {
      const JsonObject added(text);
      for (const char* rule : {"single_word", "lstrip", "rstrip"}) added.require_value(rule, "false");
      const std::int64_t token = whole_number("an added token's id", added["id"], 0);
      set_added_token(token, added.string("content"));
      const bool is_unknown = model.has("unk_token") && model.string("unk_token") == bytes_of(token);
      entry_of(token) = {bytes_of(token), is_unknown              ? Description::unknown
                                          : added.flag("special") ? Description::control
                                                                  : Description::user_defined};
    }
    for (const JsonObject& step : steps_of(file, "post_processor", "processors")) read_opening(step);
  }

  bool read_byte_rules(const std::vector<JsonObject>& changes, const std::vector<JsonObject>& cuts) {
    const std::string changed = types_of(changes), cut = types_of(cuts);
    if (changed == "NFC") prepare_ = [](std::string_view text, bool) { return composed(text); };
    if ((!changed.empty() && changed != "NFC") || cuts.empty()) return false;
    cuts.back().require_value("add_prefix_space", "false");
    cuts.back().require_value("use_regex", cut == "Split, ByteLevel" ? "false" : "true");
    if (cut == "ByteLevel") {
      description_.words = "gpt-2";
    } else if (cut == "Digits, ByteLevel") {
      cuts[0].require_value("individual_digits", "true");
      description_.words = "smollm";
      end_of_word_ = end_of_word_or_digit;
    } else if (cut == "Split, ByteLevel") {
      cuts[0].require_value("behavior", "\"Isolated\"");
      cuts[0].require_value("invert", "false");
      const std::string pattern = JsonObject(cuts[0]["pattern"]).string("Regex");
      const auto has_numbers = [&](const std::string& numbers) {
        return pattern == R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + numbers +
                              R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
      };
      const bool singly = has_numbers(R"(\p{N})");
      if (!singly && !has_numbers(R"(\p{N}{1,3})")) throw Error("words cannot be cut by the pattern " + pattern);
      description_.words = singly ? "qwen2" : "llama-bpe";
      end_of_word_ = singly ? end_of_led_word<1> : end_of_led_word<3>;
    }
    return !description_.words.empty();
  }

  // These have no words. Older files always put a blank before the text, and newer ones only where it has none.
  bool read_piece_rules(const std::vector<JsonObject>& changes, const std::vector<JsonObject>& cuts) {
    const bool is_old = types_of(changes) == "Prepend, Replace" && cuts.empty();
    if (is_old ? changes[0].string("prepend") != kBlankMark || changes[1].string("content") != kBlankMark
               : !changes.empty() || types_of(cuts) != "Metaspace" || cuts[0].string("replacement") != kBlankMark) {
      return false;
    }
    if (!is_old && cuts[0].flag("split", true)) throw Error("a Metaspace that splits is not supported");
    const std::string scheme = is_old ? "always" : cuts[0].string("prepend_scheme");
    description_.adds_blank = scheme != "never";
    end_of_word_ = [](std::string_view text, std::size_t) { return text.size(); };
    prepare_ = [is_old, scheme](std::string_view given, bool is_first) {
      const std::string text = with_blanks(std::string(given));
      return is_old || (text[0] != ' ' && (scheme == "always" || (scheme == "first" && is_first))) ? " " + text : text;
    };
    return true;
  }

  void read_vocabulary(const JsonObject& model) {
    const auto bytes_for = [this](const std::string& spelling) {
      return starts_from_characters_ ? with_blanks(spelling) : unspelled(spelling);
    };
    for (JsonMembers member(model["vocab"]); member.next();) {
      const std::string& spelling = member.key;
      const std::int64_t token = whole_number("the number of '" + spelling + "'", member.value, 0);
      unsigned byte = 0;
      const bool is_byte = starts_from_characters_ && spelling.size() == 6 && spelling.compare(0, 3, "<0x") == 0 &&
                           *std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == '>';
      set_token(token, is_byte ? std::string(1, static_cast<char>(byte)) : bytes_for(spelling), !is_byte);
      entry_of(token) = {spelling, is_byte ? Description::byte : Description::normal};
    }
    for (const std::string_view text : json_list(model["merges"])) {
      std::string merge;
      for (const std::string_view part : text[0] == '[' ? json_list(text) : std::vector{text})
        merge += (merge.empty() ? "" : " ") + JsonMembers::unquoted(part);
      const std::size_t blank = merge.find(' ');
      const Token made = blank == std::string::npos
                             ? kNone
                             : add_merge(bytes_for(merge.substr(0, blank)), bytes_for(merge.substr(blank + 1)));
      if (made == kNone) throw Error("the merge '" + merge + "' is not two tokens that make a third");
      description_.merges.push_back(merge);
      if (entry_of(made).score == 0) entry_of(made).score = -static_cast<float>(description_.merges.size());
    }
    finish_merges();
  }

  void read_opening(const JsonObject& step) {
    if (step.string("type") == "ByteLevel") return;  // it changes only offsets
    step.require_value("type", "\"TemplateProcessing\"");
    const std::vector<std::string_view> parts = json_list(step["single"]);
    if (parts.empty() || parts.size() > 2 || !JsonObject(parts.back()).has("Sequence"))
      throw Error("the post_processor may only put one token before the text");
    if (parts.size() == 2) opening_ = {token_named(JsonObject(JsonObject(parts[0])["SpecialToken"]).string("id"))};
    if (parts.size() == 2) description_.start = opening_[0];
  }

  std::int64_t token_named(const std::string& name) const {
    const Tokens tokens = encode(name, true);
    if (tokens.size() != 1) throw Error("there is no token " + name);
    return tokens[0];
  }

  void read_settings(const JsonObject& file) {
    const auto named = [&](const char* key) {
      return token_named(file[key][0] == '{' ? JsonObject(file[key]).string("content") : file.string(key));
    };
    if (file.has("eos_token")) ends_.push_back(named("eos_token"));
    if (file.has("bos_token") && opening_.empty()) description_.start = named("bos_token");
    if (!file.has("chat_template")) return;
    if (file["chat_template"][0] != '[') {
      description_.chat_template = file.string("chat_template");
      return;
    }
    for (const std::string_view text : json_list(file["chat_template"])) {
      if (const JsonObject one(text); one.string("name") == "default")
        description_.chat_template = one.string("template");
    }
  }

  void read_ends(const JsonObject& file) {
    if (!file.has("eos_token_id")) return;
    const std::string_view ends = file["eos_token_id"];
    for (const std::string_view token : ends[0] == '[' ? json_list(ends) : std::vector{ends})
      ends_.push_back(whole_number("eos_token_id", token, 0, size() - 1));
  }

  Description description_;
};

}  // namespace llm
