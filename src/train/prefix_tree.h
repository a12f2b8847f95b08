// The tokens of one forward pass over some choices, with each prefix that they share only once. See SharedPrefixes.
#pragma once

#include <unordered_map>

#include "data/questions.h"

namespace trainer {

class PrefixTree {
 public:
  using Numbers = std::vector<int32_t>;

  // Rows written out in full.
  struct Part {
    Numbers starts = {0};
    Numbers positions = {};
    Numbers tokens = {};
    Numbers places = {};
  };

  // The most numbers in all of its lists that go to the device.
  static int64_t most_numbers(int64_t capacity) { return (7 + 2 * kMostSharing) * capacity; }

  // Of the pass, and of each part, in tokens. Any one choice must fit.
  explicit PrefixTree(int64_t capacity) : capacity_(capacity) {}

  // It errs on the safe side.
  bool has_room_for(std::span<const Choice> choices) const;
  void add(const Choice& choice);

  Numbers ids, positions;  // of each token
  std::vector<Part> parts;
  Numbers picked, targets;     // each token and next id whose log-probability is wanted
  std::vector<Numbers> terms;  // for each choice, those that add up to its own

 private:
  // Written out, the rows have at most so many times the capacity.
  static constexpr int64_t kMostSharing = 16;

  using Branches = std::unordered_map<uint64_t, int32_t>;
  static uint64_t branch(int32_t token, int32_t id) {
    return uint64_t{static_cast<uint32_t>(token)} << 32 | static_cast<uint32_t>(id);
  }

  // The tokens of as much of the row as is there already.
  Numbers follow(std::span<const int32_t> row) const;

  int64_t capacity_;
  int64_t written_out_ = 0;
  Branches tokens_;  // by the token before, or -1, and the id
  Branches picks_;
};

}  // namespace trainer
