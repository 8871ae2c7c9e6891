// GPT-2's tokenizer: text is cut into words, and each word's bytes are merged pair by pair.
#pragma once
#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <queue>
#include <unordered_map>
#include <utility>
#include <vector>

#include "files.hpp"
#include "unicode.hpp"

namespace gpt2 {

using Tokens = std::vector<std::int64_t>;

enum class CharacterKind { letter, number, space, other };

inline CharacterKind kind_of(char32_t code) {
  constexpr char32_t kSpaceEdges[] = {0x9,    0xE,    0x20,   0x21,   0x85,   0x86,   0xA0,   0xA1,   0x1680, 0x1681,
                                      0x2000, 0x200B, 0x2028, 0x202A, 0x202F, 0x2030, 0x205F, 0x2060, 0x3000, 0x3001};
  const auto within = [code](const auto& edges) {
    return (std::upper_bound(std::begin(edges), std::end(edges), code) - std::begin(edges)) % 2 == 1;
  };
  if (within(kSpaceEdges)) return CharacterKind::space;
  if (within(kLetterEdges)) return CharacterKind::letter;
  return within(kNumberEdges) ? CharacterKind::number : CharacterKind::other;
}

// Where the word that begins at `first` ends. A word is an English contraction's ending; or a run of letters, of
// numbers or of other marks, with one blank before it if there is one; or a run of white space, which leaves its last
// character to the word that follows.
inline std::size_t end_of_word(std::string_view text, std::size_t first) {
  for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (text.substr(first, ending.size()) == ending) return first + ending.size();
  }
  std::size_t end = first + (text[first] == ' ' && first + 1 < text.size() ? 1 : 0);
  std::size_t last = end;
  const CharacterKind kind = kind_of(next_character(text, end));
  for (std::size_t next = end; next < text.size() && kind_of(next_character(text, next)) == kind;) {
    last = std::exchange(end, next);
  }
  return kind == CharacterKind::space && end < text.size() && last > first ? last : end;
}

class Tokenizer {
 public:
  static constexpr std::string_view kEndOfText = "<|endoftext|>";

  // From the folder's vocab.json and merges.txt.
  explicit Tokenizer(const std::string& folder) {
    const Vocabulary vocabulary =
        parse_file(folder + "/vocab.json", [this](std::string_view text) { return read_vocabulary(text); });
    parse_file(folder + "/merges.txt", [&](std::string_view text) { read_merges(text, vocabulary); });
  }

  std::int64_t size() const { return static_cast<std::int64_t>(bytes_of_.size()); }
  std::int64_t end_of_text() const { return end_of_text_; }

  // The text is UTF-8. kEndOfText in it becomes that one token.
  Tokens encode(std::string_view text) const {
    Tokens tokens;
    for (std::size_t at = 0;; at += kEndOfText.size()) {
      const std::string_view document = text.substr(0, text.find(kEndOfText, at));
      while (at < document.size()) {
        const std::size_t first = std::exchange(at, end_of_word(document, at));
        encode_word(text.substr(first, at - first), tokens);
      }
      if (at == text.size()) return tokens;
      tokens.push_back(end_of_text_);
    }
  }

  // A character may span several tokens.
  const std::string& bytes_of(std::int64_t token) const {
    if (token < 0 || token >= size()) throw Error("the vocabulary has no token " + std::to_string(token));
    return bytes_of_[static_cast<std::size_t>(token)];
  }

 private:
  using Token = std::int32_t;
  using Vocabulary = std::unordered_map<std::string_view, Token>;  // its keys lie in bytes_of_
  struct Merge {
    std::pair<Token, Token> pair;
    Token rank, result;
    bool operator<(const Merge& other) const { return pair < other.pair; }
  };

  // The files write a visible Latin-1 byte as itself, and the other 68 bytes as U+0100 and up, in order.
  static std::string unspelled(std::string_view spelling) {
    std::string bytes;
    for (std::size_t at = 0; at < spelling.size();) {
      char32_t code = next_character(spelling, at);
      if (code > 0x143) throw Error("'" + std::string(spelling) + "' is not a token of a byte-level vocabulary");
      if (code >= 0x100) code = code <= 0x120 ? code - 0x100 : code < 0x143 ? code - 0x121 + 0x7F : 0xAD;
      bytes += static_cast<char>(code);
    }
    return bytes;
  }

  Vocabulary read_vocabulary(std::string_view json) {
    for (JsonMembers member(json); member.next();) bytes_of_.emplace_back();
    Vocabulary vocabulary(bytes_of_.size());
    for (JsonMembers member(json); member.next();) {
      const std::int64_t token = whole_number("the number of '" + member.key + "'", member.value, 0, size() - 1);
      std::string& bytes = bytes_of_[static_cast<std::size_t>(token)];
      if (!bytes.empty()) throw Error("two tokens have the number " + std::to_string(token));
      bytes = unspelled(member.key);
      vocabulary[bytes] = static_cast<Token>(token);
    }
    for (std::size_t byte = 0; byte < token_of_byte_.size(); ++byte) {
      const auto found = vocabulary.find(std::string(1, static_cast<char>(byte)));
      if (found == vocabulary.end()) throw Error("there is no token for the byte " + std::to_string(byte));
      token_of_byte_[byte] = found->second;
    }
    if (vocabulary.count(kEndOfText) == 0) throw Error("there is no token " + std::string(kEndOfText));
    end_of_text_ = vocabulary.at(kEndOfText);
    return vocabulary;
  }

  void read_merges(std::string_view text, const Vocabulary& vocabulary) {
    for (Token number = 1; !text.empty(); ++number) {
      std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(text.size(), line.size() + 1));
      if (!line.empty() && line.back() == '\r') line.remove_suffix(1);
      if (line.empty() || (number == 1 && line.substr(0, 8) == "#version")) continue;
      const std::size_t blank = line.find(' ');
      const std::string left = unspelled(line.substr(0, blank));
      const std::string right = blank == std::string_view::npos ? "" : unspelled(line.substr(blank + 1));
      const auto token_of = [&](const std::string& bytes) {
        const auto found = vocabulary.find(bytes);
        if (found != vocabulary.end()) return found->second;
        throw Error("line " + std::to_string(number) + ", '" + std::string(line) +
                    "', is not two tokens of vocab.json that make a third");
      };
      merges_.push_back({{token_of(left), token_of(right)}, number, token_of(left + right)});
    }
    if (merges_.empty()) throw Error("there are no merges");
    std::stable_sort(merges_.begin(), merges_.end());
  }

  const Merge* find_merge(Token left, Token right) const {
    const Merge wanted{{left, right}, 0, 0};
    const auto found = std::lower_bound(merges_.begin(), merges_.end(), wanted);
    return found != merges_.end() && found->pair == wanted.pair ? &*found : nullptr;
  }

  // Merges the pair of lowest rank, leftmost first, until none is left. The heap keeps a very long word cheap.
  void encode_word(std::string_view word, Tokens& tokens) const {
    constexpr Token kGone = -1;
    struct Piece {
      Token token;
      std::size_t previous, next;  // beyond the word where there is none
    };
    std::vector<Piece> pieces;
    for (std::size_t at = 0; at < word.size(); ++at) {
      pieces.push_back({token_of_byte_[static_cast<unsigned char>(word[at])], at - 1, at + 1});
    }
    const auto merge_at = [&](std::size_t at) {
      const bool has_pair = at < word.size() && pieces[at].next < word.size();
      return has_pair ? find_merge(pieces[at].token, pieces[pieces[at].next].token) : nullptr;
    };
    using Offer = std::pair<Token, std::size_t>;  // a rank and a place
    std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
    const auto offer = [&](std::size_t at) {
      if (const Merge* merge = merge_at(at)) offers.emplace(merge->rank, at);
    };
    for (std::size_t at = 0; at < word.size(); ++at) offer(at);
    while (!offers.empty()) {
      const auto [rank, at] = offers.top();
      offers.pop();
      const Merge* merge = merge_at(at);
      if (merge == nullptr || merge->rank != rank) continue;  // one of the two has been merged since
      Piece& left = pieces[at];
      pieces[left.next].token = kGone;
      left = {merge->result, left.previous, pieces[left.next].next};
      if (left.next < word.size()) pieces[left.next].previous = at;
      offer(left.previous);
      offer(at);
    }
    for (std::size_t at = 0; at < word.size(); at = pieces[at].next) tokens.push_back(pieces[at].token);
  }

  std::vector<std::string> bytes_of_;
  std::array<Token, 256> token_of_byte_{};
  std::vector<Merge> merges_;  // sorted by pair
  Token end_of_text_ = 0;
};

}  // namespace gpt2
