// The forward and backward pass of every family, written once against the back ends' operations.
#pragma once

#include "model/layout.h"
#include "model/model.h"
#include "model/replica.h"

namespace trainer {

class Transformer final : public Model {
 public:
  struct Capacity {
    DType dtype = DType::kF32;
    int64_t rows = 0;
    int64_t seq_len = 0;
    bool backward = false;
    bool dropout = false;
    Recompute recompute = Recompute::kNone;
  };

  Transformer(const Architecture& model, const TransformerLayout& layout, const Capacity& capacity,
              const ReplicaShape& replica, Backend& backend, Memory& memory);

  void prepare() override;
  void evaluate(const Pass& pass, const MicroBatch& batch) override;
  // Up to the last norm. The head belongs to the backward pass, because its logits exist only a chunk at a time.
  void forward(const Pass& pass, const MicroBatch& batch) override;
  void backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) override;

 private:
  // A point where a branch joins the residual stream, which is then normalised. Of a stream that is split by tokens,
  // only `normed` has all ranks' rows.
  struct Junction {
    Tensor sum, normed, moments;
  };
  struct BlockActivations {
    Junction before_attention, before_ffn;
    Tensor qkv, unnormed, attended, log_sum_exp, hidden, activated;
  };
  struct Gradients {
    Tensor stream, branch, qkv;
    Tensor inner;  // of `activated`, and later of `attended`
  };
  class Walk;

  // Keeping all tokens of it would undo half of what splitting them saves.
  bool keeps_normed() const { return recompute_ == Recompute::kNone && !replica_.splits_tokens(); }

  Architecture model_;  // this rank's part
  const TransformerLayout& layout_;
  Backend& backend_;
  Replica replica_;
  Recompute recompute_;
  std::vector<BlockActivations> blocks_;
  Junction last_;
  Gradients d_;
  Tensor partial_;  // on its way into a junction: a branch, or the gradient of `normed`
  Tensor logits_;
  Tensor tallies_;
  Tensor drawn_targets_;
  Tensor angles_;
};

}  // namespace trainer
