// The merges of byte-pair encoding: which neighbouring tokens join, and in what order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tokenize/definition.h"
#include "tokenize/vocabulary.h"

namespace trainer {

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

}  // namespace trainer
