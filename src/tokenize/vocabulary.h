#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "tokenize/definition.h"

namespace trainer {

// The id of each token, by its spelling.
class Vocabulary {
 public:
  Vocabulary() = default;
  // Refuses two tokens with one id.
  explicit Vocabulary(const Field& definition);

  void add(std::string_view token, int32_t id);
  std::optional<int32_t> find(std::string_view token) const;
  int32_t size() const { return static_cast<int32_t>(ids_.size()); }
  // The highest id plus one, which exceeds the size if ids are left out.
  int32_t id_limit() const { return id_limit_; }

  auto begin() const { return ids_.begin(); }
  auto end() const { return ids_.end(); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  int32_t id_limit_ = 0;
};

// A byte-level vocabulary spells a printable byte as that code point, and the others as the code points from 256 on.
const std::string& spelling_of_byte(uint8_t byte);
// Nothing if one of the token's characters stands for no byte.
std::optional<std::string> bytes_spelt_by(std::string_view token);

}  // namespace trainer
