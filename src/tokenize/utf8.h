// Checking, reading and writing UTF-8.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace trainer {

// Where the first sequence starts that is broken, overlong, a surrogate or beyond U+10FFFF.
std::optional<size_t> first_invalid_utf8(std::string_view text);

struct Character {
  char32_t code = 0;
  size_t size = 0;  // in bytes; 0 if there is no valid character
};

Character first_character(std::string_view text);
Character last_character(std::string_view text);
std::string to_utf8(char32_t code);

}  // namespace trainer
