// GPT-2's tokenizer, from its folder's vocab.json and merges.txt.
#pragma once
#include "../language/tokenizer.hpp"

namespace gpt2 {

using namespace language;

class Tokenizer : public language::Tokenizer {
 public:
  explicit Tokenizer(const std::string& folder) {
    parse_file(folder + "/vocab.json", [this](std::string_view text) { read_vocabulary(text); });
    parse_file(folder + "/merges.txt", [this](std::string_view text) { read_merges(text); });
  }

 private:
  void read_vocabulary(std::string_view json) {
    constexpr const char* kEndOfText = "<|endoftext|>";
    for (JsonMembers member(json); member.next();)
      set_token(whole_number("the number of '" + member.key + "'", member.value, 0), unspelled(member.key));
    for (int byte = 0; byte < 256; ++byte) {
      if (find_token({static_cast<char>(byte)}) == kNone)
        throw Error("there is no token for the byte " + std::to_string(byte));
    }
    ends_ = {find_token(kEndOfText)};
    if (ends_[0] == kNone) throw Error("there is no token " + std::string(kEndOfText));
    set_added_token(ends_[0], kEndOfText);
  }

  void read_merges(std::string_view text) {
    for (int number = 1; !text.empty(); ++number) {
      std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(text.size(), line.size() + 1));
      if (!line.empty() && line.back() == '\r') line.remove_suffix(1);
      if (line.empty() || (number == 1 && line.substr(0, 8) == "#version")) continue;
      const std::size_t blank = line.find(' ');
      if (blank == std::string_view::npos ||
          add_merge(unspelled(line.substr(0, blank)), unspelled(line.substr(blank + 1))) == kNone) {
        throw Error("line " + std::to_string(number) + ", '" + std::string(line) +
                    "', is not two tokens of vocab.json that make a third");
      }
    }
    finish_merges();
  }
};

}  // namespace gpt2
