#include "model/replica.h"

namespace trainer {

Replica::Replica(const ReplicaShape& shape, DType dtype, int64_t most_tokens, int64_t width, Backend& backend,
                 Memory& memory)
    : ranks_(shape.ranks), splits_tokens_(shape.splits_tokens), backend_(backend) {
  // The order in which NCCL adds follows how the GPUs are wired. Two terms have no order.
  if (shape.exact && count() > 2) by_rank_ = memory.take(Use::kScratch, dtype, count(), all_rows(most_tokens) * width);
}

Tensor Replica::add_up(const Tensor& partial, int64_t tokens) const {
  const Tensor all = partial.head(all_rows(tokens));
  if (count() == 1) return all;
  if (all.rows > tokens) backend_.zero(all.slice(tokens, all.rows - tokens));
  if (by_rank_) {
    const Tensor parts = by_rank_.matrix(count(), all.size());
    backend_.copy(parts.slice(index(), 1), all);
    gather(parts);
    backend_.add_parts(all, parts);
  } else {
    splits_tokens_ ? ranks_.communicator->reduce_scatter(all) : ranks_.communicator->all_reduce(all);
    ranks_.communicator->join();
  }
  return own(all, tokens);
}

void Replica::complete(const Tensor& all, int64_t tokens) const {
  if (splits_tokens_) gather(all.head(all_rows(tokens)));
}

void Replica::gather(const Tensor& by_rank) const {
  ranks_.communicator->all_gather(by_rank);
  ranks_.communicator->join();
}

}  // namespace trainer
