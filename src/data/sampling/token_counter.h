#pragma once

#include "data/sampling/mixture.h"
#include "data/sampling/order.h"

namespace trainer {

// Counts the tokens of a run's samples before it starts, so that a length in tokens is that many.
class TokenCounter {
 public:
  // Throws InputError if samples differ in length, and their lengths cannot be known.
  TokenCounter(const Mixture& mixture, const std::optional<Shuffle>& shuffle);

  // The tokens in a sample, if all samples are equally long.
  std::optional<int64_t> per_sample() const;
  // The tokens in an epoch, if every epoch has each sample once.
  std::optional<int64_t> per_epoch();
  int64_t tokens_in(const SampleRange& range);

 private:
  struct Pass {
    int64_t number;
    PassOrder order;
  };

  const Mixture& mixture_;
  std::optional<Shuffle> shuffle_;
  // By source: the tokens of each sample if all have as many, and the pass that was last looked at.
  std::vector<std::optional<int64_t>> lengths_;
  std::vector<std::optional<Pass>> passes_;
  std::optional<int64_t> per_epoch_;
};

}  // namespace trainer
