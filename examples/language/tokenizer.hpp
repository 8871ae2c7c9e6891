// Byte-pair encoding: text is cut into words, and each word's bytes or characters are merged pair by pair.
#pragma once
#include <array>
#include <functional>
#include <queue>
#include <unordered_map>
#include <vector>

#include "words.hpp"

namespace language {

using Tokens = std::vector<std::int64_t>;

// A derived class reads a model's files into it.
class Tokenizer {
 public:
  std::int64_t size() const { return static_cast<std::int64_t>(bytes_of_.size()); }
  std::int64_t end_of_text() const { return ends_.at(0); }
  bool ends_text(std::int64_t token) const { return std::count(ends_.begin(), ends_.end(), token) != 0; }
  const Tokens& opening() const { return opening_; }  // what the model wants before any text

  // The text is UTF-8. An added token in it, such as <|endoftext|>, becomes that one token. `verbatim` leaves out the
  // changes that a tokenizer may first make to the text.
  Tokens encode(std::string_view text, bool verbatim = false) const {
    Tokens tokens;
    for (std::size_t at = 0; at < text.size();) next_character(text, at);
    std::size_t first = 0;
    for (std::size_t at = 0; at <= text.size(); ++at) {
      const Token added = at < text.size() ? added_token_at(text.substr(at)) : kNone;
      if (added == kNone && at < text.size()) continue;
      const std::string_view given = text.substr(first, at - first);
      encode_words(verbatim || given.empty() || !prepare_ ? std::string(given) : prepare_(given, first == 0), tokens);
      if (added == kNone) break;
      tokens.push_back(added);
      first = at + bytes_of(added).size();
      at = first - 1;
    }
    return tokens;
  }

  // A character may span several tokens.
  const std::string& bytes_of(std::int64_t token) const {
    if (token < 0 || token >= size()) throw Error("the vocabulary has no token " + std::to_string(token));
    return bytes_of_[static_cast<std::size_t>(token)];
  }

 protected:
  using Token = std::int32_t;
  static constexpr Token kNone = -1;

  Tokenizer() { token_of_byte_.fill(kNone); }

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

  // One that is not `in_vocabulary` stands in for a byte of a character that has no token.
  void set_token(std::int64_t token, const std::string& bytes, bool in_vocabulary = true) {
    if (token >= size()) bytes_of_.resize(static_cast<std::size_t>(token) + 1);
    std::string& own = bytes_of_[static_cast<std::size_t>(token)];
    if (!own.empty()) throw Error("two tokens have the number " + std::to_string(token));
    own = bytes;
    if (in_vocabulary) vocabulary_[bytes] = static_cast<Token>(token);
    if (bytes.size() == 1 && (!in_vocabulary || !starts_from_characters_))
      token_of_byte_[static_cast<unsigned char>(bytes[0])] = static_cast<Token>(token);
  }

  void set_added_token(std::int64_t token, const std::string& text) {
    if (text.empty()) throw Error("the added token " + std::to_string(token) + " is empty");
    if (token >= size()) bytes_of_.resize(static_cast<std::size_t>(token) + 1);
    bytes_of_[static_cast<std::size_t>(token)] = text;
    added_[static_cast<unsigned char>(text[0])].push_back(static_cast<Token>(token));
  }

  Token find_token(const std::string& bytes) const {
    const auto found = vocabulary_.find(bytes);
    return found != vocabulary_.end() ? found->second : kNone;
  }

  // In order of rank. Gives the token that the two make, or kNone unless all three are known.
  Token add_merge(const std::string& left, const std::string& right) {
    const Merge merge{
        {find_token(left), find_token(right)}, static_cast<Token>(merges_.size()), find_token(left + right)};
    if (merge.pair.first == kNone || merge.pair.second == kNone || merge.result == kNone) return kNone;
    merges_.push_back(merge);
    return merge.result;
  }
  void finish_merges() {
    if (merges_.empty()) throw Error("there are no merges");
    std::stable_sort(merges_.begin(), merges_.end());
  }

  // Changes the text between two added tokens. It is told whether that begins the whole text.
  std::function<std::string(std::string_view, bool)> prepare_;
  std::size_t (*end_of_word_)(std::string_view text, std::size_t first) = end_of_word;
  bool starts_from_characters_ = false;  // and from bytes only where a character has no token
  bool takes_whole_words_ = false;       // that have a token, whatever the merges would give
  Tokens ends_, opening_;

 private:
  struct Merge {
    std::pair<Token, Token> pair;
    Token rank, result;
    bool operator<(const Merge& other) const { return pair < other.pair; }
  };

  // The longest.
  Token added_token_at(std::string_view text) const {
    Token found = kNone;
    for (const Token token : added_[static_cast<unsigned char>(text[0])]) {
      const std::string& bytes = bytes_of(token);
      if (text.substr(0, bytes.size()) == bytes && (found == kNone || bytes.size() > bytes_of(found).size()))
        found = token;
    }
    return found;
  }

  void encode_words(std::string_view text, Tokens& tokens) const {
    for (std::size_t at = 0; at < text.size();) {
      const std::size_t first = std::exchange(at, end_of_word_(text, at));
      const std::string_view word = text.substr(first, at - first);
      if (const Token whole = takes_whole_words_ ? find_token(std::string(word)) : kNone; whole != kNone) {
        tokens.push_back(whole);
      } else {
        append_merged(unmerged(word), tokens);
      }
    }
  }

  std::vector<Token> unmerged(std::string_view word) const {
    std::vector<Token> tokens;
    for (std::size_t at = 0, end = 0; at < word.size(); at = end) {
      next_character(word, end);
      const std::string character(word.substr(at, end - at));
      if (const Token whole = starts_from_characters_ ? find_token(character) : kNone; whole != kNone) {
        tokens.push_back(whole);
        continue;
      }
      for (const char letter : character) {
        const auto byte = static_cast<unsigned char>(letter);
        if (token_of_byte_[byte] == kNone) throw Error("there is no token for the byte " + std::to_string(byte));
        tokens.push_back(token_of_byte_[byte]);
      }
    }
    return tokens;
  }

  const Merge* find_merge(Token left, Token right) const {
    const Merge wanted{{left, right}, 0, 0};
    const auto found = std::lower_bound(merges_.begin(), merges_.end(), wanted);
    return found != merges_.end() && found->pair == wanted.pair ? &*found : nullptr;
  }

  // Merges the pair of lowest rank, leftmost first, until none is left. The heap keeps a very long word cheap.
  void append_merged(const std::vector<Token>& word, Tokens& tokens) const {
    constexpr Token kGone = -1;
    struct Piece {
      Token token;
      std::size_t previous, next;  // beyond the word where there is none
    };
    std::vector<Piece> pieces;
    for (std::size_t at = 0; at < word.size(); ++at) {
      pieces.push_back({word[at], at - 1, at + 1});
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
  std::unordered_map<std::string, Token> vocabulary_;
  std::array<Token, 256> token_of_byte_{};
  std::array<std::vector<Token>, 256> added_;  // by their first byte
  std::vector<Merge> merges_;                  // sorted by pair
};

}  // namespace language
