// Unicode's normal forms: NFC, NFD, NFKC and NFKD.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace trainer {

struct NormalForm {
  bool composed;
  bool compatible = {};

  std::string apply(std::string_view text) const;
  // What a character becomes, if it stays one character and nothing that precedes it can combine with it.
  std::optional<char32_t> image(char32_t code) const;
};

}  // namespace trainer
