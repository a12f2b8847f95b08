// What objectives do with a chunk of a transformer's logits. Under tensor parallelism each rank has only some of the
// columns, so every member is collective over the replica.
#pragma once

#include "objectives/objective.h"

namespace trainer {

class Softmax {
 public:
  explicit Softmax(const ObjectiveParts& parts) : Softmax(parts, parts.recipe.model.transformer->vocab) {}
  // Over only the first `vocab` logits.
  Softmax(const ObjectiveParts& parts, int64_t vocab)
      : backend_(parts.backend), ranks_(parts.layout.mesh.tensor_parallel), vocab_(vocab) {
    const Config& config = parts.recipe.config;
    const int64_t chunk = Head::tokens_per_chunk(
        parts.layout.micro * config.objective.rows_per_sample * config.data.seq_len, parts.memory);
    stats_ = parts.memory.take(Use::kLogits, DType::kF32, ranks_.count, 4 * chunk);
    drawn_targets_ = parts.memory.take(Use::kLogits, DType::kI32, chunk);
  }

  // The whole of a plain criterion. With the whole vocabulary on one rank, it is a single kernel.
  void cross_entropy(const Outputs& logits, const LossSettings& settings) const {
    SplitCrossEntropy op = operation(logits, 1);
    if (ranks_.index == 0) op.part.loss = settings.sum;  // all ranks find the same loss, which must count once
    op.part.smoothing = settings.smoothing;
    op.part.z_loss = settings.z_loss;
    if (settings.draw_key) {
      const Tensor& places = logits.batch.picked ? logits.batch.picked_places : logits.batch.places;
      const Tensor drawn = drawn_targets_.head(logits.values.rows);
      backend_.decoding().draw_tokens({.ids = drawn,
                                       .logits = logits.values,
                                       .vocab = vocab_,
                                       .key = *settings.draw_key,
                                       .places = places.slice(logits.first, drawn.rows)});
      backend_.objectives().mask_targets({drawn, op.part.targets});
      op.part.targets = drawn;
    }
    if (ranks_.count == 1) return backend_.cross_entropy(op.part);
    gather_stats(op);
    backend_.split_cross_entropy(op);
  }

  // Directly after `cross_entropy` without a gradient: adds the targets that have the largest logit to an exact sum.
  void count_correct(const Outputs& logits, const Tensor& correct) const {
    backend_.objectives().token_accuracy({correct, operation(logits, 1)});
  }

  // For a loss that is a function of each target's log-probability, with the logits times `logit_scale`. The first
  // gives what LogProbabilities and PolicyLoss read, until the next call. The second then overwrites the logits with
  // their gradient, given how much each target's cross-entropy counts.
  Tensor take_stats(const Outputs& logits, float logit_scale) const { return with_stats(logits, logit_scale).stats; }

  void take_gradient(const Outputs& logits, float logit_scale, const Tensor& token_weights) const {
    SplitCrossEntropy op = operation(logits, logit_scale);
    op.token_weights = token_weights;
    backend_.split_cross_entropy(op);
  }

  // As `take_stats`, with all else that is known of the logits.
  SplitCrossEntropy with_stats(const Outputs& logits, float logit_scale) const {
    const SplitCrossEntropy op = operation(logits, logit_scale);
    gather_stats(op);
    return op;
  }

 private:
  SplitCrossEntropy operation(const Outputs& logits, float logit_scale) const {
    const int64_t tokens = logits.values.rows;
    return {.part = {.loss = {},
                     .logits = logits.values,
                     .targets = logits.batch.targets.slice(logits.first, tokens),
                     .vocab = vocab_,
                     .gradient_scale = logits.gradient_scale},
            .index = ranks_.index,
            .stats = stats_.matrix(ranks_.count, 4 * tokens),
            .logit_scale = logit_scale};
  }

  void gather_stats(const SplitCrossEntropy& op) const {
    backend_.softmax_stats(op);
    ranks_.communicator->all_gather(op.stats).wait();
  }

  Backend& backend_;
  Group ranks_;
  int64_t vocab_;
  Tensor stats_;
  Tensor drawn_targets_;
};

}  // namespace trainer
