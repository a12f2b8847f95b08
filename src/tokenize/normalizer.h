// The "normalizer" of a tokenizer.json: changes to a text before it is split.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tokenize/definition.h"
#include "tokenize/unicode/normal_form.h"

namespace trainer {

// What comes before a piece of text. Stages that put a space in front of a piece decide by this.
enum class Preceded : uint8_t { kByNothing, kByAddedToken, kByCut };

// The characters on either side of a place where a document might be cut.
struct CutPoint {
  char32_t left;
  char32_t right;
};

struct Replacement {
  char32_t from;
  char32_t to;

  std::string apply(std::string_view text) const;
  char32_t image(char32_t code) const { return code == from ? to : code; }
};

class Normalizer {
 public:
  explicit Normalizer(const Field& definition);

  bool is_identity() const { return steps_.empty(); }
  // The result lies in `text` or in `storage`.
  std::string_view apply(std::string_view text, Preceded preceded, std::string& storage) const;
  // What a cut point becomes, if its sides are sure to be normalized apart as they are together. `following` comes
  // after the right side, and might combine with it.
  std::optional<CutPoint> image(CutPoint point, char32_t following) const;

 private:
  struct Prefix {
    char32_t code;
  };

  std::optional<char32_t> image(char32_t code) const;

  std::vector<std::variant<NormalForm, Replacement, Prefix>> steps_;
};

}  // namespace trainer
