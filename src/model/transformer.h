// The forward and backward pass of every family, written once against the back ends' operations.
#pragma once

#include <functional>

#include "model/layout.h"
#include "model/replica.h"

namespace trainer {

// Views of one micro-batch on the device. Its tensors are int32.
struct MicroBatch {
  Tensor ids;
  Tensor targets;
  Tensor places;  // see Dropout; with room for Replica::all_rows
  Rows rows;
  TokenGroups groups;

  int64_t tokens() const { return ids.rows; }
};

// What a pass is run with. Weights and gradients are flat vectors in the layout's order.
struct Pass {
  Tensor weights;
  Tensor loss;  // the exact sum that each target's loss is added to
  float smoothing = 0;
  float dropout = 0;
  uint64_t dropout_key = 0;
};

struct GradientSink {
  Tensor gradients;
  float scale = 0;  // of the loss
  bool accumulate = false;
  std::function<void(int bucket)> finished;  // called for each bucket in order, once its work is queued
};

class Transformer {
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

  // Uploads what never changes. Call it once, before the first pass.
  void prepare();

  // Adds up the loss, and keeps nothing.
  void evaluate(const Pass& pass, const MicroBatch& batch);
  // Runs up to the last norm, and keeps what `backward` needs.
  void forward(const Pass& pass, const MicroBatch& batch);
  // Adds up the loss and takes its gradient. The head belongs here because its logits exist only a chunk at a time.
  void backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink);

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
  Tensor angles_;
};

}  // namespace trainer
