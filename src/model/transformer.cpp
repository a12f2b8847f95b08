#include "model/transformer.h"

#include <algorithm>

namespace trainer {
namespace {

// The logits are done with before a block's backward pass begins, so its widest gradients take their place: first
// those of `qkv`, and then the inner ones.
int64_t inner_offset(const Trunk& trunk) {
  return round_up(trunk.capacity.tokens * trunk.model.heads.qkv_width(), kAlignment);
}
int64_t inner_size(const Trunk& trunk) {
  return trunk.capacity.tokens * std::max(trunk.model.ffn_width, trunk.model.heads.out_width());
}

}  // namespace

Transformer::Transformer(const Architecture& model, const TransformerLayout& layout, const Capacity& capacity,
                         const ReplicaShape& replica, Backend& backend, Memory& memory)
    : trunk_(model, layout,
             {.dtype = capacity.dtype,
              .tokens = capacity.rows * capacity.seq_len,
              .positions = capacity.seq_len,
              .backward = capacity.backward,
              .recompute = capacity.recompute},
             replica, backend, memory),
      head_(trunk_, capacity.backward ? inner_offset(trunk_) + inner_size(trunk_) : 0, memory) {
  if (capacity.backward) {
    const int64_t tokens = trunk_.capacity.tokens;
    const auto take_stream = [&] {
      return memory.take(Use::kActivations, capacity.dtype, trunk_.replica.all_rows(tokens), model.width);
    };
    d_ = {.stream = take_stream(),
          .branch = capacity.dropout ? take_stream() : Tensor{},
          .qkv = head_.spare().matrix(tokens, trunk_.model.heads.qkv_width()),
          .inner = head_.spare().elements(inner_offset(trunk_), inner_size(trunk_))};
  }
  memory.reserve_scratch(trunk_.workload());
}

ForwardPass Transformer::forward_pass(const Pass& pass, const MicroBatch& batch) const {
  return {trunk_, {pass.weights, batch.ids, batch.rows, {pass.dropout, pass.dropout_key, batch.places}}};
}

void Transformer::evaluate(const Pass& pass, const MicroBatch& batch) {
  const ForwardPass forward = forward_pass(pass, batch);
  forward.run(/*keep=*/false);
  head_.take_loss(forward, pass, batch, nullptr);
}

void Transformer::forward(const Pass& pass, const MicroBatch& batch) { forward_pass(pass, batch).run(/*keep=*/true); }

void Transformer::backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) {
  const ForwardPass forward = forward_pass(pass, batch);
  head_.take_loss(forward, pass, batch, &sink);
  BackwardPass(forward, d_, sink).descend(batch.groups);
}

}  // namespace trainer
