#include "tokenize/vocabulary.h"

#include <algorithm>
#include <array>
#include <vector>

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

Vocabulary::Vocabulary(const Field& definition) {
  const auto members = definition.members();
  if (members.empty()) definition.refuse("must not be empty");
  ids_.reserve(members.size());
  std::vector<bool> taken;
  for (const auto& [token, field] : members) {
    const int32_t id = field.id();
    add(token, id);
    taken.resize(id_limit_);
    if (taken[id]) field.refuse("another token has the same id");
    taken[id] = true;
  }
}

void Vocabulary::add(std::string_view token, int32_t id) {
  ids_.emplace(token, id);
  id_limit_ = std::max(id_limit_, id + 1);
}

std::optional<int32_t> Vocabulary::find(std::string_view token) const {
  const auto found = ids_.find(token);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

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
