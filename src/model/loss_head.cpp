#include "model/loss_head.h"

#include <algorithm>

#include "kernels/decoding.h"
#include "kernels/objectives.h"

namespace trainer {
namespace {

// Each chunk reads and writes the head's whole gradient, so it must be long enough to hide that; beyond this, more
// tokens only cost memory.
int64_t tokens_per_chunk(const Memory& memory) { return memory.is_host() ? 512 : 8192; }

}  // namespace

LossHead::LossHead(const Trunk& trunk, int64_t least_spare_size, Memory& memory)
    : trunk_(trunk),
      ops_(trunk.backend),
      chunk_(std::min(trunk.capacity.tokens, tokens_per_chunk(memory))),
      logits_(
          memory.take(Use::kLogits, trunk.capacity.dtype, std::max(chunk_ * trunk.layout.head.rows, least_spare_size))),
      tallies_(memory.take(Use::kLogits, DType::kF32, trunk.replica.count(), 4 * chunk_)),
      drawn_targets_(memory.take(Use::kLogits, DType::kI32, chunk_)) {}

void LossHead::take_loss(const ForwardPass& forward, const Pass& pass, const MicroBatch& batch,
                         const GradientSink* sink) const {
  const Slot& head = trunk_.layout.head;
  const int64_t chunks = ceil_div(batch.tokens(), chunk_);
  const int64_t per_chunk = std::min(round_up(ceil_div(batch.tokens(), chunks), 8), chunk_);
  for (int64_t first = 0; first < batch.tokens(); first += per_chunk) {
    const int64_t count = std::min(per_chunk, batch.tokens() - first);
    const Tensor logits = logits_.matrix(count, head.rows);
    const Tensor x = trunk_.last.normed.slice(first, count);
    forward.logits(logits, x);
    cross_entropy({.loss = trunk_.replica.index() == 0 ? pass.loss : Tensor{},
                   .logits = logits,
                   .targets = targets_for(logits, pass, batch, first),
                   .vocab = trunk_.model.vocab,
                   .smoothing = pass.smoothing,
                   .z_loss = pass.z_loss,
                   .gradient_scale = sink != nullptr ? sink->scale : 0},
                  pass, batch.first_token + first, /*with_gradient=*/sink != nullptr);
    if (sink == nullptr) continue;
    const bool learns = !sink->observe && !(trunk_.model.tied && sink->frozen_layers > 0);
    ops_.linear_backward({.d_x = trunk_.partial.slice(first, count),
                          .d_out = logits,
                          .x = x,
                          .weight = head.in(pass.weights),
                          .d_weight = learns ? head.in(sink->gradients) : Tensor{},
                          .accumulate = sink->accumulate || first > 0});
  }
}

Tensor LossHead::targets_for(const Tensor& logits, const Pass& pass, const MicroBatch& batch, int64_t first) const {
  const Tensor targets = batch.targets.slice(first, logits.rows);
  if (!pass.draw_key) return targets;
  const Tensor drawn = drawn_targets_.head(logits.rows);
  ops_.decoding().draw_tokens({.ids = drawn,
                               .logits = logits,
                               .vocab = trunk_.model.vocab,
                               .key = *pass.draw_key,
                               .places = batch.places.slice(first, logits.rows)});
  ops_.objectives().keep_gaps({drawn, targets});
  return drawn;
}

void LossHead::cross_entropy(const CrossEntropy& op, const Pass& pass, int64_t first_token, bool with_gradient) const {
  const Replica& replica = trunk_.replica;
  if (replica.count() == 1 && !pass.judge) return ops_.cross_entropy(op);
  SplitCrossEntropy split{op, replica.index(), tallies_.matrix(replica.count(), 4 * op.logits.rows), pass.logit_scale};
  ops_.tally_logits(split);
  if (pass.judge) {
    split.token_weights = pass.judge(split.tallies, first_token);
    split.part.loss = {};
    if (!with_gradient) return;
  } else {
    replica.gather(split.tallies);
  }
  ops_.split_cross_entropy(split);
}

}  // namespace trainer
