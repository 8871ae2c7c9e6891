// Unicode's normalization form C, which Qwen's tokenizer applies first.
#pragma once
#include <algorithm>

#include "../language/files.hpp"
#include "composition_tables.hpp"

namespace llm {

inline char32_t combining_class(char32_t code) {
  const auto before = [](char32_t wanted, const char32_t(&run)[2]) { return wanted < run[0]; };
  return std::upper_bound(std::begin(kCombiningClasses), std::end(kCombiningClasses), code, before)[-1][1];
}

// Marks are kept in order of their class. A Hangul syllable stays whole, as it would only be composed again.
inline void append_decomposed(std::u32string& text, char32_t code) {
  const auto before = [](const char32_t(&entry)[4], char32_t wanted) { return entry[0] < wanted; };
  const auto* entry = std::lower_bound(std::begin(kDecompositions), std::end(kDecompositions), code, before);
  if (entry != std::end(kDecompositions) && (*entry)[0] == code) {
    append_decomposed(text, (*entry)[1]);
    if ((*entry)[2] != 0) append_decomposed(text, (*entry)[2]);
    return;
  }
  std::size_t place = text.size();
  for (const char32_t own = combining_class(code); own != 0 && place > 0 && combining_class(text[place - 1]) > own;)
    --place;
  text.insert(place, 1, code);
}

// 0 if the two make none.
inline char32_t composite_of(char32_t first, char32_t second) {
  constexpr char32_t kLeads = 0x1100, kVowels = 0x1161, kTails = 0x11A7, kSyllables = 0xAC00;
  if (first - kLeads < 19 && second - kVowels < 21) return kSyllables + ((first - kLeads) * 21 + second - kVowels) * 28;
  if (first - kSyllables < 11172 && (first - kSyllables) % 28 == 0 && second - kTails - 1 < 27)
    return first + second - kTails;
  static const auto kComposites = [] {
    std::map<std::pair<char32_t, char32_t>, char32_t> composites;
    for (const auto& entry : kDecompositions) {
      if (entry[3] != 0) composites[{entry[1], entry[2]}] = entry[0];
    }
    return composites;
  }();
  const auto found = kComposites.find({first, second});
  return found != kComposites.end() ? found->second : 0;
}

inline std::string composed(std::string_view text) {
  std::u32string apart, joined;
  for (std::size_t at = 0; at < text.size();) append_decomposed(apart, language::next_character(text, at));
  std::size_t starter = 0;
  for (const char32_t code : apart) {
    const bool reaches = !joined.empty() && combining_class(joined[starter]) == 0 &&
                         (starter + 1 == joined.size() || combining_class(joined.back()) < combining_class(code));
    if (const char32_t both = reaches ? composite_of(joined[starter], code) : 0; both != 0) {
      joined[starter] = both;
      continue;
    }
    if (combining_class(code) == 0) starter = joined.size();
    joined += code;
  }
  std::string result;
  for (const char32_t code : joined) language::append_character(result, code);
  return result;
}

}  // namespace llm
