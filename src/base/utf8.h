// Checking, reading and writing UTF-8.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace trainer {

// Where the first sequence starts that is broken, overlong, a surrogate or beyond U+10FFFF.
std::optional<size_t> first_invalid_utf8(std::string_view text);

inline constexpr std::string_view kReplacementCharacter = "\xef\xbf\xbd";  // U+FFFD

// With U+FFFD for each character that breaks off and each other wrong byte, as Unicode recommends.
std::string with_valid_utf8(std::string_view bytes);
// How many bytes at the end are the start of a character that more bytes could finish.
size_t unfinished_utf8(std::string_view bytes);

struct Character {
  char32_t code = 0;
  size_t size = 0;  // in bytes; 0 if there is no valid character
};

Character first_character(std::string_view text);
Character last_character(std::string_view text);
std::string to_utf8(char32_t code);

}  // namespace trainer
