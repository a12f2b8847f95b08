// The "model" of a tokenizer.json: byte-pair encoding of one word.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenize/cut_point.h"
#include "tokenize/definition.h"
#include "tokenize/merges.h"
#include "tokenize/vocabulary.h"

namespace trainer {

class Bpe {
 public:
  Bpe(const Field& definition, bool byte_level);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  void encode(std::string_view word, std::vector<int32_t>& ids) const;
  // Whether every word with this cut point has the ids of its two sides.
  bool may_cut(CutPoint point) const;

 private:
  using IdOfByte = std::array<std::optional<int32_t>, 256>;

  std::optional<int32_t> find_whole(std::string_view word) const;
  void append_unmerged(std::string_view word, std::vector<int32_t>& ids) const;
  bool append_fallback(std::string_view character, std::vector<int32_t>& ids) const;

  Vocabulary vocabulary_;
  Merges merges_;
  bool byte_level_;
  bool ignore_merges_;  // for a word that is a token as it stands
  bool fuse_unknown_;
  std::optional<int32_t> unknown_;
  IdOfByte lone_bytes_;  // bytes that are a token by themselves
  IdOfByte fallbacks_;   // the tokens <0x00> to <0xFF>, if the model uses them
  bool knows_every_character_ = true;
};

}  // namespace trainer
