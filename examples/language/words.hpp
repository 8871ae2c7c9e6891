// Cutting text into the words within which a tokenizer merges.
#pragma once
#include <algorithm>
#include <iterator>
#include <utility>

#include "files.hpp"
#include "unicode.hpp"

namespace language {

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

// Where the word that begins at `first` ends. For GPT-2, a word is an English contraction's ending; or a run of
// letters, of numbers or of other marks, with one blank before it if there is one; or a run of white space, which
// leaves its last character to the word that follows.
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

// SmolLM2 first sets each digit apart.
inline std::size_t end_of_word_or_digit(std::string_view text, std::size_t first) {
  std::size_t end = first;
  if (kind_of(next_character(text, end)) == CharacterKind::number) return end;
  const std::size_t reach = end_of_word(text, first);
  // A word of white space is settled by the second character after it.
  for (std::size_t next = end, beyond = 0; beyond < 2 && end < text.size(); end = next) {
    if (kind_of(next_character(text, next)) == CharacterKind::number) return end_of_word(text.substr(0, end), first);
    if (end >= reach) ++beyond;
  }
  return reach;
}

// For Llama 3 and Qwen, contractions have either case, any one mark may lead a run of letters, numbers come in runs of
// up to kDigits, and line breaks stay with the marks or the white space before them.
template <int kDigits>
std::size_t end_of_led_word(std::string_view text, std::size_t first) {
  const auto alike = [](char given, char small) { return given == small || (small != '\'' && given == small - 32); };
  for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    const std::string_view start = text.substr(first, ending.size());
    if (std::equal(start.begin(), start.end(), ending.begin(), ending.end(), alike)) return first + ending.size();
  }
  const auto run_from = [&](std::size_t end, CharacterKind kind, int most = INT32_MAX) {
    for (std::size_t next = end; most-- > 0 && next < text.size() && kind_of(next_character(text, next)) == kind;)
      end = next;
    return end;
  };
  std::size_t second = first;
  const CharacterKind kind = kind_of(next_character(text, second));
  if (kind == CharacterKind::number) return run_from(first, kind, kDigits);
  const std::size_t letters =
      text[first] == '\r' || text[first] == '\n' ? second : run_from(second, CharacterKind::letter);
  if (kind == CharacterKind::letter || letters > second) return letters;
  const std::size_t start = text[first] == ' ' ? second : first, marks = run_from(start, CharacterKind::other);
  if (marks > start) return std::min(text.find_first_not_of("\r\n", marks), text.size());

  const std::size_t end = run_from(first, CharacterKind::space);
  const std::size_t line_break = text.substr(first, end - first).find_last_of("\r\n");
  if (line_break != std::string_view::npos) return first + line_break + 1;
  std::size_t last = end - 1;
  while ((static_cast<unsigned char>(text[last]) & 0xC0U) == 0x80) --last;
  return end < text.size() && last > first ? last : end;
}

}  // namespace language
