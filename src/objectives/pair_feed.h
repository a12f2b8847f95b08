// Sends a replica's share of some pairs to the device, with where each answer's targets lie.
#pragma once

#include "objectives/feed.h"
#include "objectives/reference_sums.h"

namespace trainer {

class PairFeed {
 public:
  // What the device has of the pairs of one micro-batch. See kernels/preference.h.
  struct Pairs {
    Tensor starts;
    Tensor reference;  // [pairs, 2]
    int64_t mini = 0;  // the number of its mini-batch
    int64_t first_target = 0;
  };

  // The sizes count pairs. `salt` goes into their keys.
  PairFeed(const BatchSizes& sizes, uint64_t salt, const Recipe& recipe, const Mesh& mesh, Backend& backend,
           Memory& memory);

  int64_t most_pairs() const { return sizes_.global; }
  bool takes(int64_t sample) const { return sizes_.deals_to(replicas_, sample); }
  // Stands for a pair's content, and is never 0.
  uint64_t key_of(const Batch::Sample& pair) const;

  // As Feed::send. The counts are of pairs, and the targets of `counts_by_mini` only those of the chosen answers.
  // Without `known`, the reference's sums are left for a pass to write.
  LocalBatch send(const Batch& batch, const ReferenceSums* known);
  // For a micro-batch of the last call.
  const Pairs& pairs_of(const MicroBatch& batch) const;
  // Waits for the device, and returns the reference's sums for each sample of the last call that was sent, in order.
  std::span<const ReferenceSums::Sums> fetch_reference();

 private:
  BatchSizes sizes_;
  uint64_t salt_;
  Group replicas_;
  bool leads_replica_;
  Backend& backend_;
  Feed rows_;
  Tensor starts_, starts_on_host_, reference_, reference_on_host_;
  std::vector<Pairs> sent_;
  int64_t pairs_sent_ = 0;
};

}  // namespace trainer
