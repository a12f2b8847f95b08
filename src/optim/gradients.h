// Sums the gradients of a mini-batch over its micro-batches and over the replicas.
#pragma once

#include "kernels/memory.h"
#include "model/model.h"
#include "optim/shards.h"

namespace trainer {

// With `exact`, each micro-batch's gradient is turned to fixed point before it is added to anything, so that the sum
// has the same bits however the micro-batches were dealt.
class Gradients {
 public:
  Gradients(const Shards& shards, bool exact, int64_t most_micro_batches, Backend& backend, Memory& memory);

  // `squared_norm` is an exact sum, all zero, that `finish` leaves the same on every replica.
  void begin(const MiniBatch& mini, int64_t frozen_layers, const Tensor& squared_norm);
  // Where this replica's next backward pass writes. In its last one, each bucket's reduction starts as it finishes.
  const GradientSink& next_sink();
  // The flat gradient, which is right in the slices that this replica owns. Collective.
  Tensor finish();

  // Between updates the gradients' memory is free for other uses.
  Tensor lend();

 private:
  Tensor summed() const { return in_fixed_point_ ? fixed_point_ : flat_; }
  void on_finished(const Bucket& bucket);
  void reduce(const Bucket& bucket);

  const Shards& shards_;
  Backend& backend_;
  Tensor flat_;
  Tensor fixed_point_;
  bool gaps_are_zero_ = false;

  GradientSink sink_;
  Tensor squared_norm_;
  bool in_fixed_point_ = false;
  float largest_term_ = 0;
  int64_t mine_ = 0;
  int64_t started_ = 0;
};

}  // namespace trainer
