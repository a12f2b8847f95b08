// A block's dense MLP, from a junction's normed stream to a partial sum for the next one. Under tensor parallelism each
// rank has some of the hidden units.
#pragma once

#include "model/layers/context.h"
#include "model/layers/linear.h"
#include "model/transformer_spec.h"

namespace trainer {

class FeedForward {
 public:
  struct Activations {
    Tensor hidden, activated;
    Tensor low_in, low_out;  // see Adapter
  };

  FeedForward(const TransformerSpec& spec, const BlockSpec& block, const Scope& scope)
      : activation_(spec.activation),
        width_(width_on_rank(spec, scope.parameters.tensor_parallel().count)),
        in_(in_spec(spec, block, scope), scope),
        out_({.modules = {{spec.names.ffn_out, spec.width}},
              .inputs = spec.ffn_width,
              .has_bias = block.ffn_bias,
              .split = Split::kColumns,
              .is_transposed = spec.names.are_transposed,
              .deviation = residual_deviation(spec.layers()),
              .multiple = width_multiple(scope.parameters.tensor_parallel().count)},
             scope) {}

  static int64_t multiply_adds_per_token(const TransformerSpec& spec) {
    return spec.width * spec.ffn_width * (inputs_of(spec.activation) + 1);
  }

  // Parts of an MLP are padded to it with units whose weights are zero, get no gradient, and are never saved.
  static int64_t width_multiple(int ranks) { return ranks > 1 ? 8 : 1; }

  static int64_t width_on_rank(const TransformerSpec& spec, int ranks) {
    return round_up(ceil_div(spec.ffn_width, ranks), width_multiple(ranks));
  }

  int64_t width() const { return width_; }
  const LinearLayer& in() const { return in_; }
  const LinearLayer& out() const { return out_; }

  // With `shared`, `activated` takes no memory of its own.
  Activations take(const ActivationMemory& memory, const Activations* shared = nullptr) const {
    return {memory.per_token(inputs_of(activation_) * width_),
            shared != nullptr ? shared->activated : memory.per_token(width_), in_.take_low(memory),
            out_.take_low(memory)};
  }

  // Without `end.out`, it only makes the activations.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& x,
               const BranchEnd& end) const {
    in_.forward_activate(pass, weights, x, a.low_in, activation_of(pass, a));
    if (!end.out) return out_.adapter().project_down(pass, weights, a.low_out, pass.used(a.activated));
    out_.forward(pass, weights, end.out, pass.used(a.activated), a.low_out, end.residual);
  }

  // Makes `activated` from `hidden`.
  void activate(const PassContext& pass, const Activations& a) const { pass.backend.activate(activation_of(pass, a)); }

  // `scratch` is a vector of at least `backward_scratch` elements.
  void backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                const Activations& a, const LinearLayer::Flow& flow, const Tensor& scratch) const {
    const Tensor d_activated = scratch.matrix(pass.tokens(), width_);
    const Tensor hidden = pass.used(a.hidden);  // which its gradient overwrites
    out_.backward_activate(pass, weights, gradients,
                           {.d_x = d_activated, .d_out = flow.d_out, .x = pass.used(a.activated), .low = a.low_out},
                           {.kind = activation_,
                            .d_x = hidden,
                            .d_out = d_activated,
                            .x = hidden,
                            .d_bias = gradients[in_.bias()],
                            .accumulate = gradients.accumulate(),
                            .amax = in_.gradient_amax(pass)});
    in_.backward(pass, weights, gradients, {.d_x = flow.d_x, .d_out = hidden, .x = flow.x, .low = a.low_in});
  }

  int64_t backward_scratch(int64_t tokens) const { return tokens * width_; }

 private:
  Activate activation_of(const PassContext& pass, const Activations& a) const {
    return {
        .kind = activation_, .out = pass.used(a.activated), .x = pass.used(a.hidden), .amax = out_.input_amax(pass)};
  }

  // The inputs that each hidden unit's activation has.
  static int64_t inputs_of(Activation activation) { return is_gated(activation) ? 2 : 1; }

  static LinearSpec in_spec(const TransformerSpec& spec, const BlockSpec& block, const Scope& scope) {
    // One module may hold both gate and up.
    const int64_t sections = inputs_of(spec.activation) / std::ssize(spec.names.ffn_in);
    LinearSpec linear{.modules = {},
                      .inputs = spec.width,
                      .has_bias = block.ffn_bias,
                      .split = Split::kRows,
                      .sections = sections,
                      .is_transposed = spec.names.are_transposed,
                      .multiple = width_multiple(scope.parameters.tensor_parallel().count)};
    for (const std::string& name : spec.names.ffn_in) linear.modules.push_back({name, sections * spec.ffn_width});
    return linear;
  }

  Activation activation_;
  int64_t width_;  // this rank's hidden units, with any padding
  LinearLayer in_;
  LinearLayer out_;
};

}  // namespace trainer
