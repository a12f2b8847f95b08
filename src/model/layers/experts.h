// A block's mixture of experts, from a junction's normed stream to a partial sum for the next one. A router sends each
// token to a few of them, and their results are summed with its weights.
//
// Under tensor parallelism each rank has some of every expert's hidden units, and the whole router. All ranks see the
// same tokens and so choose alike, and no token travels.
#pragma once

#include "kernels/experts.h"
#include "model/layers/grouped_linear.h"
#include "model/transformer_spec.h"

namespace trainer {

class ExpertsLayer {
 public:
  // What no block keeps, and so all share.
  struct Work {
    Tensor rows;  // the experts' inputs or results, or the gradients of those
    Tensor d_weights, d_low;
  };

  struct Activations {
    Tensor logits;
    Routing routing;
    Tensor hidden, activated;
    Tensor low_router, low_in, low_out;  // see Adapter
    Work work;
  };

  ExpertsLayer(const TransformerSpec& spec, const Scope& scope);

  // With the active experts alone.
  static int64_t multiply_adds_per_token(const TransformerSpec& spec);

  int64_t width() const { return width_; }
  const LinearLayer& router() const { return router_; }
  // Whether the backward pass reads the layer's input, or `activated`.
  bool reads_inputs(const ModelParameters& parameters) const;

  // For the first block, and for a later one.
  Activations take(const ActivationMemory& memory) const;
  Activations take_beside(const ActivationMemory& memory, const Activations& first, bool shares_activated) const;

  // Without `end.out`, it only makes the activations.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& x,
               const BranchEnd& end) const;
  // Makes `activated` from `hidden`.
  void activate(const PassContext& pass, const Activations& a) const;
  // `scratch` is a vector of at least `backward_scratch` elements.
  void backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                const Activations& a, const LinearLayer::Flow& flow, const Tensor& scratch) const;
  int64_t backward_scratch(int64_t tokens) const { return d_logits_offset(tokens) + tokens * logits_; }

 private:
  int64_t d_logits_offset(int64_t tokens) const { return round_up(tokens * spec_->active * width_, kAlignment); }
  // The rows that this pass uses, of a tensor with one for each choice of each token.
  Tensor used(const PassContext& pass, const Tensor& per_row) const {
    return per_row.head(pass.tokens() * spec_->active);
  }
  Route route(const PassContext& pass, const Activations& a) const;
  // Copies each token's vector to its rows of `work.rows`.
  Tensor spread(const PassContext& pass, const Activations& a, const Tensor& per_token) const;

  const ExpertsSpec* spec_;
  int64_t layer_;
  int64_t stream_width_;
  int64_t width_;   // this rank's hidden units of an expert, with any padding
  int64_t logits_;  // of a token, with their padding
  LinearLayer router_;
  GroupedLinear in_;
  GroupedLinear out_;
};

}  // namespace trainer
