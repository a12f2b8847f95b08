// A transformer of any family as the loop sees it: a trunk and a head, and the passes through them.
#pragma once

#include "model/backward_pass.h"
#include "model/loss_head.h"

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

  void prepare() override { trunk_.prepare(); }
  void evaluate(const Pass& pass, const MicroBatch& batch) override;
  // Up to the last norm. The head belongs to the backward pass, because its logits exist only a chunk at a time.
  void forward(const Pass& pass, const MicroBatch& batch) override;
  void backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) override;

 private:
  ForwardPass forward_pass(const Pass& pass, const MicroBatch& batch) const;

  Trunk trunk_;
  LossHead head_;
  TrunkGradients d_;
};

}  // namespace trainer
