#include "tokenize/byte_spellings.h"

#include <array>

#include "base/utf8.h"

namespace trainer {
namespace {

struct Alphabet {
  std::array<std::string, 256> spellings;
  std::array<std::optional<char>, 512> bytes;  // by code point
};

const Alphabet kAlphabet = [] {
  Alphabet alphabet;
  char32_t next_stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= '!' && byte <= '~') || (byte >= 0xa1 && byte != 0xad);
    const char32_t code = printable ? byte : next_stand_in++;
    alphabet.spellings[byte] = to_utf8(code);
    alphabet.bytes[code] = static_cast<char>(byte);
  }
  return alphabet;
}();

}  // namespace

const std::string& spelling_of_byte(uint8_t byte) { return kAlphabet.spellings[byte]; }

std::optional<std::string> bytes_spelt_by(std::string_view token) {
  std::string bytes;
  while (!token.empty()) {
    const auto [code, size] = first_character(token);
    const std::optional<char> byte = size > 0 && code < kAlphabet.bytes.size() ? kAlphabet.bytes[code] : std::nullopt;
    if (!byte) return std::nullopt;
    bytes += *byte;
    token.remove_prefix(size);
  }
  return bytes;
}

}  // namespace trainer
