// The "model" of a tokenizer.json: byte-pair encoding of one word.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tokenize/definition.h"
#include "tokenize/normalizer.h"
#include "tokenize/vocabulary.h"

namespace trainer {

// Which neighbouring tokens join, and in what order.
class Merges {
 public:
  Merges(const Field& definition, const Vocabulary& vocabulary);

  // Merges a word in place, and returns how many ids are left at its start.
  size_t apply(std::span<int32_t> word) const;
  // False only if no merge can ever span two neighbours, whatever each has grown into. The two sides of such a place
  // can be merged apart.
  bool may_join(int32_t left, int32_t right) const { return joinable_[junction(left, right)]; }

 private:
  static constexpr int32_t kNone = -1;

  struct Rule {
    int32_t left = kNone;
    int32_t right = kNone;
    int32_t rank = 0;
    int32_t merged = kNone;
  };

  struct Ends {
    char32_t first = 0;
    char32_t last = 0;
  };

  void add(const Field& merge, int32_t rank, const Vocabulary& vocabulary);
  // Where the rule for a pair is, or else the free slot where it belongs.
  size_t slot_of(int32_t left, int32_t right) const;
  size_t junction(int32_t left, int32_t right) const;
  size_t merge_remembering(std::span<int32_t> run) const;
  size_t merge(std::span<int32_t> run) const;

  std::vector<Rule> rules_;     // a hash table with linear probing, at most half full
  std::vector<Ends> ends_;      // of each token's spelling
  std::vector<bool> joinable_;  // by a hash of the two characters that meet: a collision only makes runs longer
  uint64_t serial_;             // tells this object's entries from others' in a thread's cache
  bool empty_ = true;
};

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
