// The ranks that split one model between them, as in Megatron-LM, and what they exchange in a pass.
//
// A block's first matrices are split by outputs and its last ones by inputs, so each rank ends with a partial sum for
// every token. The residual stream is either copied on all ranks, or split by tokens. With one rank nothing happens.
#pragma once

#include "comm/communicator.h"
#include "kernels/memory.h"

namespace trainer {

class TensorParallel {
 public:
  struct Options {
    Group ranks = {};
    bool splits_tokens = false;
    bool exact = false;
  };

  TensorParallel(const Options& options, DType dtype, int64_t most_tokens, int64_t width, Backend& backend,
                 Memory& memory)
      : ranks_(options.ranks), splits_tokens_(options.splits_tokens), backend_(backend) {
    // The order in which NCCL adds follows how the GPUs are wired. Two terms have no order.
    if (options.exact && count() > 2)
      by_rank_ = memory.take(Use::kScratch, dtype, count(), all_rows(most_tokens) * width);
  }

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
  Tensor reduce(const Tensor& partial, int64_t tokens) const {
    const Tensor all = partial.head(all_rows(tokens));
    if (count() == 1) return all;
    if (all.rows > tokens) backend_.zero(all.slice(tokens, all.rows - tokens));
    if (by_rank_) {
      const Tensor parts = by_rank_.matrix(count(), all.size());
      backend_.copy(parts.slice(index(), 1), all);
      ranks_.communicator->all_gather(parts).wait();
      backend_.add_parts(all, parts);
    } else {
      (splits_tokens_ ? ranks_.communicator->reduce_scatter(all) : ranks_.communicator->all_reduce(all)).wait();
    }
    return own(all, tokens);
  }

  // Fills in the rows of the other ranks.
  void all_gather(const Tensor& all, int64_t tokens) const {
    if (splits_tokens_) ranks_.communicator->all_gather(all.head(all_rows(tokens))).wait();
  }

  // The same for a matrix with a row for each rank.
  void exchange(const Tensor& by_rank) const {
    if (count() > 1) ranks_.communicator->all_gather(by_rank).wait();
  }

 private:
  Group ranks_;
  bool splits_tokens_;
  Backend& backend_;
  Tensor by_rank_;  // for adding in rank order; absent where the order is left to the library
};

}  // namespace trainer
