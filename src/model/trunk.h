// One rank's part of a transformer below the head, with the memory that its passes work in.
#pragma once

#include "model/layout.h"
#include "model/replica.h"

namespace trainer {

// A point where a branch joins the residual stream, which is then normalised. Of a stream that is split by tokens,
// only `normed` has all ranks' rows.
struct Junction {
  Tensor sum, normed, moments;
};

struct BlockActivations {
  Junction before_attention, before_ffn;
  Tensor qkv, unnormed, attended, log_sum_exp, hidden, activated;
};

struct Trunk {
  struct Capacity {
    DType dtype = DType::kF32;
    int64_t tokens = 0;
    int64_t positions = 0;
    bool backward = false;  // without it, there is room for one block only
    Recompute recompute = Recompute::kNone;
    bool one_junction = false;  // all share their memory, which leaves nothing for a backward pass
  };

  Trunk(const Architecture& whole, const TransformerLayout& layout, const Capacity& capacity, const ReplicaShape& shape,
        Backend& backend, Memory& memory);

  // Uploads what never changes.
  void prepare() const;
  // For the back end's scratch memory.
  Workload workload() const;
  // Keeping all tokens of it would undo half of what splitting them saves.
  bool keeps_normed() const { return capacity.recompute == Recompute::kNone && !replica.splits_tokens(); }

  Architecture model;  // this rank's part
  const TransformerLayout& layout;
  Capacity capacity;
  Backend& backend;
  Replica replica;

  std::vector<BlockActivations> blocks;
  Junction last;
  Tensor partial;  // on its way into a junction: a branch, or the gradient of `normed`
  Tensor angles;
};

}  // namespace trainer
