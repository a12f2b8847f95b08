// The "added_tokens" of a tokenizer.json, which are picked out of a text before the model sees it.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tokenize/definition.h"
#include "tokenize/normalizer.h"
#include "tokenize/vocabulary.h"

namespace trainer {

// Checks the ids of all added tokens against the model's.
Vocabulary read_added_vocabulary(const Field& definition, const Vocabulary& model);

// The added tokens that are sought at one stage: in the text as it is given, or once it is normalized.
class AddedTokens {
 public:
  using TakePiece = std::function<void(std::string_view, Preceded)>;

  enum class Stage : uint8_t { kOriginal, kNormalized };

  AddedTokens(const Field& definition, Stage stage, const Normalizer& normalizer);

  // Goes through a text in order: appends the id of each token, and hands over each piece between tokens.
  void split(std::string_view text, Preceded preceded, std::vector<int32_t>& ids, const TakePiece& take) const;
  // Whether a cut leaves every token as it is found in the whole text, and has a piece to its left.
  bool may_cut(CutPoint point) const;

 private:
  struct Token {
    std::string text;
    int32_t id;
    bool single_word;
    bool takes_space_before;
    bool takes_space_after;
  };

  void note_cut_points(const Token& token);
  const Token* longest_at_start(std::string_view text) const;

  std::vector<Token> tokens_;  // sorted by text
  std::bitset<256> first_bytes_;
  std::set<std::pair<char32_t, char32_t>> inner_pairs_;
  std::set<char32_t> last_characters_;
  std::set<char32_t> single_word_starts_;
  bool any_takes_space_ = false;
};

}  // namespace trainer
