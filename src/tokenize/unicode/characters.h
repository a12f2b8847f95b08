// Classes of characters as the `tokenizers` library draws them.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace trainer {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// The ranges must be in order.
bool contains(std::span<const CodeRange> ranges, char32_t code);

// The library splits by Unicode 16, and PCRE2 10.42 knows Unicode 14. These were added in between, to the letters or a
// kind of them, to the marks, or to the numbers.
std::vector<CodeRange> recent_members(std::string_view category);

bool is_whitespace(char32_t code);
bool is_word_character(char32_t code);

using CharacterClass = bool (*)(char32_t);
std::string_view without_leading(std::string_view text, CharacterClass is_dropped);
std::string_view without_trailing(std::string_view text, CharacterClass is_dropped);

}  // namespace trainer
