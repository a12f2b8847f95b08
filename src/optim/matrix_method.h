// An optimizer that works on whole matrices. AdamW has the parameters that it does not take.
#pragma once

#include "base/figures.h"
#include "model/model.h"
#include "optim/state.h"

namespace trainer {

class Optimizer;

// What an optimizer is built on.
struct OptimizerParts {
  const Shards& shards;
  Weights& weights;
  Model& model;
  Notebook& notebook;
  Backend& backend;
  Memory& memory;
  DType dtype = DType::kF32;
  bool exact = false;
  int64_t most_micro_batches = 0;  // in a mini-batch
  int64_t most_tokens = 0;         // in a micro-batch
};

// What one update learns from.
struct Lesson {
  const MiniBatch& mini;
  const Pass& pass;
  int64_t frozen_layers = 0;
  uint64_t draw_key = 0;  // for noise, with the places of the step's tokens
  double lr = 0;
  Tensor squared_norm;  // an exact sum; it and the gradient are complete only for `update`
  Tensor gradient;
};

// `observe` and `update` are collective.
class MatrixMethod {
 public:
  virtual ~MatrixMethod() = default;

  virtual bool takes(const Piece& piece) const = 0;
  virtual std::vector<KeptState> kept_states() { return {}; }
  virtual void reset() {}

  // Whether it wants a look at the next mini-batch before the gradient is taken, whose memory it may use till then.
  virtual bool observes() const { return false; }
  virtual void observe(const Lesson& /*lesson*/) {}
  // Changes `slices`, which are the unfrozen ones that it takes and this replica owns. It may overwrite their gradient.
  virtual void update(const Lesson& lesson, const std::vector<Slice>& slices, Optimizer& optimizer) = 0;
  // Of the last update, and from reduced sums alone.
  virtual Figures figures() const { return {}; }
};

}  // namespace trainer
