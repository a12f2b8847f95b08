// From a transformer's last norm to the loss and back, a chunk of tokens at a time, so that all logits never exist.
#pragma once

#include "model/forward_pass.h"
#include "model/model.h"

namespace trainer {

class LossHead {
 public:
  LossHead(const Trunk& trunk, int64_t least_spare_size, Memory& memory);

  // Adds up the loss. Given a sink, it also takes the head's gradient, and leaves that of its input in Trunk::partial.
  void take_loss(const ForwardPass& forward, const Pass& pass, const MicroBatch& batch, const GradientSink* sink) const;

  // The logits' memory, as a vector. It is free between calls.
  const Tensor& spare() const { return logits_; }

 private:
  Tensor targets_for(const Tensor& logits, const Pass& pass, const MicroBatch& batch, int64_t first) const;
  void cross_entropy(const CrossEntropy& op, const Pass& pass, int64_t first_token, bool with_gradient) const;

  const Trunk& trunk_;
  Backend& ops_;
  int64_t chunk_;  // the most tokens in one
  Tensor logits_;
  Tensor tallies_;
  Tensor drawn_targets_;
};

}  // namespace trainer
