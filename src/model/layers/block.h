// A transformer's block: a junction and attention, then a junction and the MLP. Each of the two branches may end
// with a norm.
#pragma once

#include "model/layers/attention.h"
#include "model/layers/block_mlp.h"
#include "model/layers/junction.h"
#include "model/layers/result_norm.h"

namespace trainer {

// The memory that all blocks work in, one after another.
struct Workspace {
  Tensor partial = {};  // on its way into a junction: a branch, or the gradient of what the junction has normed
  StreamGradients d = {};
  Tensor scratch = {};  // for the gradients within a layer
};

// The branch that a block ends with joins the stream in the next block's first junction.
class TransformerBlock {
 public:
  struct Activations {
    Junction::Activations before_attention, before_ffn;
    AttentionLayer::Activations attention;
    BlockMlp::Activations ffn;
    ResultNorm::Activations after_attention, after_ffn;
  };

  TransformerBlock(const TransformerSpec& spec, const Scope& scope)
      : unit_(scope.unit),
        before_attention_(spec, spec.names.attention_norm, 2 * scope.layer, scope),
        before_ffn_(spec, spec.names.ffn_norm, 2 * scope.layer + 1, scope),
        attention_(spec, spec.blocks[scope.layer], scope),
        ffn_(spec, spec.blocks[scope.layer], scope),
        after_attention_(spec, spec.names.attention_result_norm, scope),
        after_ffn_(spec, spec.names.ffn_result_norm, scope) {}

  UnitId unit() const { return unit_; }
  const Junction& entry() const { return before_attention_; }
  const AttentionLayer& attention() const { return attention_; }
  const BlockMlp& ffn() const { return ffn_; }

  // For the first block. With `junction`, both junctions use that memory.
  Activations take(const ActivationMemory& memory, const Junction::Activations* junction) const {
    return {junction != nullptr ? *junction : before_attention_.take(memory),
            junction != nullptr ? *junction : before_ffn_.take(memory),
            attention_.take(memory),
            ffn_.take(memory, {}),
            after_attention_.take(memory),
            after_ffn_.take(memory)};
  }

  // For a later one. What is recomputed need not be kept, so it shares the first block's memory for that. Nor
  // need the inputs of the MLP's layers, without `ffn_learns` in any block.
  Activations take_beside(const ActivationMemory& memory, Activations first, bool ffn_learns) const {
    using Keeps = Junction::Keeps;
    // In fp8 the linear layers keep their own inputs, which are just what recomputing the activations would make.
    const bool keeps_casts = memory.capacity.has_fp8() && keeps_normed(memory.capacity.recompute, memory.parallel);
    const Recompute recompute = keeps_casts ? Recompute::kActivations : memory.capacity.recompute;
    if (recompute == Recompute::kBlocks) {
      first.before_attention = before_attention_.take(memory, Keeps::kSum, first.before_attention);
      return first;
    }
    const Keeps keeps = keeps_normed(recompute, memory.parallel) ? Keeps::kAll : Keeps::kMoments;
    return {before_attention_.take(memory, keeps, first.before_attention),
            before_ffn_.take(memory, ffn_learns ? keeps : Keeps::kMoments, first.before_ffn),
            attention_.take(memory),
            ffn_.take_beside(memory, first.ffn, recompute == Recompute::kActivations || !ffn_learns),
            after_attention_.take(memory),
            after_ffn_.take(memory)};
  }

  // Takes the stream and the branch before it, and leaves its own in `a.before_ffn.sum` and at the inlet of `next`.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& stream,
               const Junction::Activations& next, const Workspace& work) const {
    before_attention_.forward(pass, weights, a.before_attention, stream, work.partial,
                              attention_.in().input_amax(pass));
    // All junctions after the first take a branch in the same way.
    run_branches(pass, weights, a, work.partial, before_ffn_.inlet(pass, next, a.before_ffn.sum, work.partial));
  }

  // Makes again the activations that later blocks have overwritten.
  void recompute(const PassContext& pass, const UnitWeights& weights, const Activations& a, Recompute what,
                 const Workspace& work) const {
    if (keeps_normed(what, pass.parallel)) return;
    before_attention_.recompute(pass, weights, a.before_attention);
    if (what == Recompute::kBlocks) return run_branches(pass, weights, a, work.partial, /*ffn_end=*/{});
    before_ffn_.recompute(pass, weights, a.before_ffn);
    if (what == Recompute::kActivations) ffn_.activate(pass, a.ffn);
  }

  // From the gradient of its own last branch to that of the branch before it, which ended with `layer_before`. With
  // `is_lowest`, nothing below the block learns, and it returns nothing.
  Tensor backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                  const Activations& a, const Tensor& d_branch, const LinearLayer* layer_before, bool is_lowest,
                  const Workspace& work) const {
    const Tensor d_normed = pass.used(work.partial);
    const Tensor d_ffn = after_ffn_.backward(pass, weights, gradients, a.after_ffn, work.d, d_branch, ffn_.out());
    ffn_.backward(pass, weights, gradients, a.ffn,
                  {.d_x = d_normed, .d_out = d_ffn, .x = pass.used(a.before_ffn.normed)}, work.scratch);
    const Tensor d_joined =
        before_ffn_.backward(pass, weights, gradients, a.before_ffn, work.d, work.partial, &attention_.out());
    const Tensor d_attention =
        after_attention_.backward(pass, weights, gradients, a.after_attention, work.d, d_joined, attention_.out());
    const bool ends_here = is_lowest && !before_attention_.learns(gradients);
    attention_.backward(
        pass, weights, gradients, a.attention,
        {.d_x = ends_here ? Tensor{} : d_normed, .d_out = d_attention, .x = pass.used(a.before_attention.normed)},
        work.scratch);
    if (ends_here) return {};
    return before_attention_.backward(pass, weights, gradients, a.before_attention, work.d, work.partial, layer_before);
  }

  // A normed stream has the tokens of all ranks. Keeping it for each block would undo half of what splitting the stream
  // by tokens saves, so it is then recomputed whatever the config says.
  static bool keeps_normed(Recompute recompute, const TensorParallel& parallel) {
    return recompute == Recompute::kNone && !parallel.splits_tokens();
  }

 private:
  void run_branches(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& partial,
                    const BranchEnd& ffn_end) const {
    const BranchEnd attention_end = before_ffn_.inlet(pass, a.before_ffn, a.before_attention.sum, partial);
    attention_.forward(pass, weights, a.attention, pass.used(a.before_attention.normed),
                       after_attention_.inlet(pass, a.after_attention, partial, attention_end));
    after_attention_.forward(pass, weights, a.after_attention, partial);
    before_ffn_.forward(pass, weights, a.before_ffn, a.before_attention.sum, partial, ffn_.in().input_amax(pass));
    ffn_.forward(pass, weights, a.ffn, pass.used(a.before_ffn.normed),
                 after_ffn_.inlet(pass, a.after_ffn, partial, ffn_end));
    after_ffn_.forward(pass, weights, a.after_ffn, partial);
  }

  UnitId unit_;
  // The layers declare their parameters in this order, which `weights_hash` follows.
  Junction before_attention_;
  Junction before_ffn_;
  AttentionLayer attention_;
  BlockMlp ffn_;
  ResultNorm after_attention_;
  ResultNorm after_ffn_;
};

}  // namespace trainer
