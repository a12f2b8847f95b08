// The "pre_tokenizer" of a tokenizer.json: it splits a text into words, which no token spans.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "tokenize/definition.h"
#include "tokenize/normalizer.h"
#include "tokenize/unicode/pattern.h"

namespace trainer {

class PreTokenizer {
 public:
  using TakeWord = std::function<void(std::string_view)>;

  // What a cut at a cut point does to the words.
  enum class Cut : uint8_t { kChangesNone, kDividesOne, kMayChangeAny };

  PreTokenizer(const Field& definition, const Normalizer& normalizer);

  // Whether the vocabulary spells bytes rather than characters. Words are given as plain text either way.
  bool is_byte_level() const { return byte_level_; }
  void split(std::string_view text, Preceded preceded, const TakeWord& take) const;

  Cut effect_of_cut(CutPoint point) const;
  // The cut point as it appears within a word.
  CutPoint image(CutPoint point) const;

 private:
  struct Splitter {
    explicit Splitter(std::string_view expression);

    Pattern pattern;
    std::optional<Pattern> boundary;   // pairs of characters that it always parts, whatever surrounds them
    bool splits_nowhere_else = false;  // or only at single characters
    bool drops_unmatched = false;
    bool joins_previous = false;  // a match ends a word, and does not begin one
  };

  struct Metaspace {
    Replacement space;
    bool marks_start;
    bool marks_after_added_token;
    bool splits;
  };

  void add_split(const Field& step);
  void add_byte_level(const Field& step);
  static Metaspace read_metaspace(const Field& step, const Normalizer& normalizer);

  static void split_at_spaces(const Metaspace& metaspace, std::string_view text, Preceded preceded,
                              const TakeWord& take);
  void split_from(size_t step, std::string_view text, bool continues_a_piece, const TakeWord& take) const;

  std::vector<Splitter> splitters_;
  std::optional<size_t> step_that_adds_space_;
  std::optional<Metaspace> metaspace_;  // never together with the above
  bool byte_level_ = false;
};

}  // namespace trainer
