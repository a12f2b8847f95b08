// The ranks that split one model between them, as in Megatron-LM, and what they exchange in a pass.
//
// A block's first matrices are split by outputs and its last ones by inputs, so each rank ends with a partial sum for
// every token. The residual stream is either copied on all ranks, or split by tokens. With one rank nothing happens.
#pragma once

#include "comm/communicator.h"
#include "kernels/memory.h"

namespace trainer {

struct ReplicaShape {
  Group ranks;
  bool splits_tokens = false;
  bool exact = false;
};

class Replica {
 public:
  Replica(const ReplicaShape& shape, DType dtype, int64_t most_tokens, int64_t width, Backend& backend, Memory& memory);

  int index() const { return ranks_.index; }
  int count() const { return ranks_.count; }
  bool splits_tokens() const { return splits_tokens_; }

  // The rows of the stream on each rank, and on all together. Split evenly, that may be more than there are tokens.
  int64_t own_rows(int64_t tokens) const { return splits_tokens_ ? ceil_div(tokens, count()) : tokens; }
  int64_t all_rows(int64_t tokens) const { return splits_tokens_ ? round_up(tokens, count()) : tokens; }
  Tensor own(const Tensor& all, int64_t tokens) const {
    return all.slice(splits_tokens_ ? index() * own_rows(tokens) : 0, own_rows(tokens));
  }

  // These work in place, on tensors with room for `all_rows`, and are collective.
  // Adds up the ranks' partial sums, and returns this rank's rows of the total. Rows without a token become zero.
  Tensor add_up(const Tensor& partial, int64_t tokens) const;
  // Fills in the rows of the other ranks.
  void complete(const Tensor& all, int64_t tokens) const;
  // Row r goes from rank r to all others.
  void gather(const Tensor& by_rank) const;

 private:
  Group ranks_;
  bool splits_tokens_;
  Backend& backend_;
  Tensor by_rank_;  // for adding in rank order; absent where the order is left to the library
};

}  // namespace trainer
