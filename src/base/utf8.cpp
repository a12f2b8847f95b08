#include "base/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace trainer {
namespace {

constexpr size_t kLongestCharacter = 4;

bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

bool starts_with_eight_ascii(std::string_view text) {
  uint64_t bytes = 0;
  if (text.size() < sizeof bytes) return false;
  std::memcpy(&bytes, text.data(), sizeof bytes);
  return (bytes & 0x8080808080808080ULL) == 0;
}

// Whether the bytes are some, and not all, of a valid character.
bool begins_a_character(std::string_view bytes) {
  // Only a second byte is ever restricted, and then to a range that has one of these at its end.
  return std::ranges::any_of(std::string_view("\x80\xbf"), [&](char filler) {
    return first_character(std::string(bytes).append(kLongestCharacter - 1, filler)).size > bytes.size();
  });
}

}  // namespace

std::string with_valid_utf8(std::string_view bytes) {
  std::string text;
  while (const std::optional<size_t> invalid = first_invalid_utf8(bytes)) {
    text.append(bytes.substr(0, *invalid)).append(kReplacementCharacter);
    bytes.remove_prefix(*invalid);
    size_t broken = 1;
    while (broken < bytes.size() && begins_a_character(bytes.substr(0, broken + 1))) ++broken;
    bytes.remove_prefix(broken);
  }
  return text.append(bytes);
}

size_t unfinished_utf8(std::string_view bytes) {
  for (size_t size = 1; size < kLongestCharacter && size <= bytes.size(); ++size) {
    const std::string_view tail = bytes.substr(bytes.size() - size);
    if (!is_continuation(tail[0])) return begins_a_character(tail) ? size : 0;
  }
  return 0;
}

std::optional<size_t> first_invalid_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t valid = starts_with_eight_ascii(rest) ? 8 : first_character(rest).size;
    if (valid == 0) return text.size() - rest.size();
    rest.remove_prefix(valid);
  }
  return std::nullopt;
}

Character first_character(std::string_view text) {
  if (text.empty()) return {};
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return size > 0 ? Character{static_cast<char32_t>(code), static_cast<size_t>(size)} : Character{};
}

Character last_character(std::string_view text) {
  for (size_t size = 1; size <= std::min(kLongestCharacter, text.size()); ++size) {
    const std::string_view tail = text.substr(text.size() - size);
    if (is_continuation(tail[0])) continue;
    const Character character = first_character(tail);
    return character.size == size ? character : Character{};
  }
  return {};
}

std::string to_utf8(char32_t code) {
  std::array<uint8_t, kLongestCharacter> bytes{};
  return {bytes.data(), bytes.data() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data())};
}

}  // namespace trainer
