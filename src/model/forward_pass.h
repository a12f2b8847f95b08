// How every family is wired, from ids to logits. Training, evaluating and generating all run this.
#pragma once

#include <functional>

#include "model/trunk.h"

namespace trainer {

// A view that is cheap to make: what it computes stays in the trunk.
// Junctions are numbered 2 l before block l's attention and 2 l + 1 before its MLP.
class ForwardPass {
 public:
  struct Input {
    Tensor weights;  // flat, in the table's order
    Tensor ids;
    Rows rows;
    Dropout dropout;  // of the whole pass, with all ranks' places
    // If set, it takes the place of each block's attention.
    std::function<void(int64_t layer, const Attention& op)> attend;
  };

  ForwardPass(const Trunk& trunk, Input input);

  // Up to the last norm, whose result it returns. Without `keep`, all blocks share the first one's memory.
  Tensor run(bool keep) const;
  // Of some rows of that result, and for this rank's part of the vocabulary.
  void logits(const Tensor& out, const Tensor& normed) const;

 protected:
  // Makes again what later blocks have overwritten.
  void restore(int64_t layer) const;

  Rotate rotation(int64_t layer, const BlockActivations& a) const;
  Attention attention(int64_t layer, const BlockActivations& a) const;
  Dropout dropout_at(int64_t junction) const;
  int32_t first_id() const { return static_cast<int32_t>(replica_.index() * slots_.embedding.rows); }

  int64_t tokens() const { return in_.ids.rows; }
  Tensor w(const Slot& slot) const { return slot.in(in_.weights); }
  // Activations have room for the largest micro-batch.
  Tensor cut(const Tensor& activations) const { return activations.head(tokens()); }
  Tensor cut_own(const Tensor& own_rows) const { return own_rows.head(replica_.own_rows(tokens())); }
  Tensor own(const Tensor& all_rows) const { return replica_.own(all_rows, tokens()); }

  const Trunk& trunk_;
  const Architecture& model_;
  const TransformerLayout& slots_;
  Backend& ops_;
  const Replica& replica_;
  Input in_;

 private:
  // What is added to a partial sum, only one rank may add.
  Tensor once(const Slot& slot) const { return replica_.index() == 0 ? w(slot) : Tensor{}; }

  void block(int64_t layer, const BlockActivations& a) const;
  void activate(const BlockActivations& a) const;
  void linear(const Tensor& out, const Tensor& x, const LayerSlots& layer) const;
  void branch(const Tensor& x, const LayerSlots& layer) const;
  void join(int64_t junction, const Junction& at, const Tensor& stream, const LayerSlots& norm) const;
  void normalise(const Junction& at, const LayerSlots& norm, AddNorm op) const;
};

}  // namespace trainer
