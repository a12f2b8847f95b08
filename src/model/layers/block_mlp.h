// What follows a block's attention: a dense MLP, or experts. A model may have blocks of both kinds.
#pragma once

#include <optional>

#include "model/layers/experts.h"
#include "model/layers/feed_forward.h"

namespace trainer {

class BlockMlp {
 public:
  struct Activations {
    FeedForward::Activations dense = {};
    ExpertsLayer::Activations experts = {};
  };

  BlockMlp(const TransformerSpec& spec, const BlockSpec& block, const Scope& scope) {
    block.has_experts ? void(experts_.emplace(spec, scope)) : void(dense_.emplace(spec, block, scope));
  }

  static int64_t multiply_adds_per_token(const TransformerSpec& spec, const BlockSpec& block) {
    return block.has_experts ? ExpertsLayer::multiply_adds_per_token(spec) : FeedForward::multiply_adds_per_token(spec);
  }

  bool has_experts() const { return experts_.has_value(); }
  int64_t width() const { return dense_ ? dense_->width() : experts_->width(); }
  // The linear layers at its two ends, for their bias and their scales in fp8. Experts end with one that has neither.
  const LinearLayer& in() const { return dense_ ? dense_->in() : experts_->router(); }
  const LinearLayer& out() const { return dense_ ? dense_->out() : no_layer_; }
  // Whether the backward pass reads the inputs of its linear layers.
  bool reads_inputs(const ModelParameters& parameters) const {
    return dense_ ? in().reads_input(parameters) || out().reads_input(parameters) : experts_->reads_inputs(parameters);
  }

  // Any block may work in the first one's memory, so that has the activations of both kinds. This adds its own kind's.
  Activations take(const ActivationMemory& memory, Activations first) const {
    dense_ ? void(first.dense = dense_->take(memory)) : void(first.experts = experts_->take(memory));
    return first;
  }
  Activations take_beside(const ActivationMemory& memory, const Activations& first, bool shares_activated) const {
    if (dense_) return {.dense = dense_->take(memory, shares_activated ? &first.dense : nullptr)};
    return {.experts = experts_->take_beside(memory, first.experts, shares_activated)};
  }

  // These four are as in FeedForward.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& x,
               const BranchEnd& end) const {
    dense_ ? dense_->forward(pass, weights, a.dense, x, end) : experts_->forward(pass, weights, a.experts, x, end);
  }
  void activate(const PassContext& pass, const Activations& a) const {
    dense_ ? dense_->activate(pass, a.dense) : experts_->activate(pass, a.experts);
  }
  void backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                const Activations& a, const LinearLayer::Flow& flow, const Tensor& scratch) const {
    dense_ ? dense_->backward(pass, weights, gradients, a.dense, flow, scratch)
           : experts_->backward(pass, weights, gradients, a.experts, flow, scratch);
  }
  int64_t backward_scratch(int64_t tokens) const {
    return dense_ ? dense_->backward_scratch(tokens) : experts_->backward_scratch(tokens);
  }

 private:
  std::optional<FeedForward> dense_;  // or else the next
  std::optional<ExpertsLayer> experts_;
  LinearLayer no_layer_{ParameterId{}};
};

}  // namespace trainer
