#include "base/printable.h"

#include <fmt/format.h>

#include <cstdint>

namespace trainer {
namespace {

// In bytes, or 0 if it is not valid. A lenient terminal could take an overlong form for a control character.
size_t size_of_first_character(std::string_view text) {
  const auto first = static_cast<uint8_t>(text[0]);
  if (first < 0x80) return 1;
  const size_t size = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  if (first < 0xc2 || first > 0xf4 || text.size() < size) return 0;
  uint32_t code = first & (0x7fU >> size);
  for (const uint8_t byte : text.substr(1, size - 1)) {
    if (byte >> 6 != 2) return 0;
    code = code << 6 | (byte & 0x3fU);
  }
  const bool is_overlong = (size == 3 && code < 0x800) || (size == 4 && code < 0x10000);
  return is_overlong || (code >= 0xd800 && code < 0xe000) || code > 0x10ffff ? 0 : size;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t size = size_of_first_character(text);
    const std::string_view character = text.substr(0, size == 0 ? 1 : size);
    const auto last = static_cast<uint8_t>(character.back());
    const bool is_control = size == 1 ? (last < ' ' && last != '\t') || last == 0x7f : text[0] == '\xc2' && last < 0xa0;
    if (size == 0) {
      result += fmt::format("\\x{:02x}", last);
    } else if (is_control) {
      result += last == '\n' ? "\\n" : fmt::format("\\u{:04x}", last);
    } else {
      result += character;
    }
    text.remove_prefix(character.size());
  }
  return result;
}

}  // namespace trainer
