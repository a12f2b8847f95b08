// The order of samples is a pure function of seed, epoch and position: there is nothing to save or to replay.
#pragma once

#include <cstdint>

namespace trainer {

// A random permutation of 0..size-1 in constant memory: a Feistel network over the next even power of two, applied
// again until the result is in range.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key);

  int64_t operator()(int64_t position) const;

 private:
  uint64_t size_;
  uint64_t key_;
  int half_bits_;
};

// Consecutive positions of one epoch: the samples of one step.
struct Stretch {
  int64_t epoch = 0;
  int64_t first = 0;
  int64_t count = 0;

  bool operator==(const Stretch&) const = default;
};

}  // namespace trainer
