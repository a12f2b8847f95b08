// A trunk's gradients, from the last norm down to the embeddings.
#pragma once

#include "model/forward_pass.h"
#include "model/model.h"

namespace trainer {

// Of the activations. One block's are enough.
struct TrunkGradients {
  Tensor stream;
  Tensor branch;  // only with dropout
  Tensor qkv;
  Tensor inner;  // of `activated`, and later of `attended`
};

// It builds on the forward pass, whose arguments it needs again and parts of which it may run again.
class BackwardPass : private ForwardPass {
 public:
  BackwardPass(const ForwardPass& forward, const TrunkGradients& room, const GradientSink& sink)
      : ForwardPass(forward), d_(room), sink_(sink) {}

  // It starts from what the head has left in Trunk::partial, and finishes every bucket.
  void descend(const TokenGroups& groups) const;

 private:
  Tensor g(const Slot& slot) const { return slot.in(sink_.gradients); }

  void ffn_backward(int64_t layer, const Tensor& d_branch) const;
  void attention_backward(int64_t layer, const Tensor& d_branch) const;
  void embed_backward(const Tensor& d_out, const TokenGroups& groups) const;
  void linear_backward(const Tensor& d_x, const Tensor& d_out, const Tensor& x, const Slot& weight,
                       const Slot& bias = {}) const;
  Tensor join_backward(int64_t junction, const Junction& at, const LayerSlots& norm, const Slot& branch_bias) const;

  const TrunkGradients& d_;
  const GradientSink& sink_;
};

}  // namespace trainer
