// The RMS norm that some families put on a branch's result, between its last product and the junction. It needs the
// sum of all ranks' parts, and so does the adding up that is otherwise the junction's.
#pragma once

#include "model/layers/junction.h"

namespace trainer {

class ResultNorm {
 public:
  // Of this rank's rows of the stream.
  struct Activations {
    Tensor result = {}, moments = {};
  };

  // Without a name there is none, and a branch passes it untouched.
  ResultNorm(const TransformerSpec& spec, const std::string& name, const Scope& scope)
      : exists_(!name.empty()), eps_(spec.norm_eps), weight_offset_(spec.norm_offset), width_(spec.width) {
    if (!exists_) return;
    weight_ =
        scope.declare(Sharing::kLikeStream, {{.name = name + ".weight", .rows = width_, .mean = 1 - weight_offset_}});
  }

  Activations take(const ActivationMemory& memory) const {
    if (!exists_) return {};
    return {memory.own_rows(width_),
            memory.memory.take(Use::kActivations, DType::kF32, memory.parallel.own_rows(memory.capacity.tokens), 2)};
  }

  // Where the branch must have gone before `forward`, given the junction's inlet.
  BranchEnd inlet(const PassContext& pass, const Activations& a, const Tensor& partial, const BranchEnd& after) const {
    return exists_ ? BranchEnd{.out = pass.used(pass.parallel.splits_tokens() ? partial : a.result)} : after;
  }

  // Leaves this rank's rows in `partial`.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& partial) const {
    if (!exists_) return;
    if (pass.parallel.splits_tokens()) {
      pass.backend.copy(pass.used_own(a.result), pass.parallel.reduce(partial, pass.tokens()));
    } else {
      pass.parallel.reduce(a.result, pass.tokens());
    }
    pass.backend.add_norm({.kind = NormKind::kRms,
                           .eps = eps_,
                           .out = pass.own_of(partial),
                           .sum = {},
                           .moments = pass.used_own(a.moments),
                           .stream = pass.used_own(a.result),
                           .branch = {},
                           .dropout = {},
                           .weight = weights[weight_],
                           .weight_offset = weight_offset_});
  }

  // From what the junction's backward pass returned to the gradient of the result of `branch_end`, whose bias gets its
  // own. `d_out` may lie in `d.branch` already: a norm reads each element before it writes that one.
  Tensor backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                  const Activations& a, const StreamGradients& d, const Tensor& d_out,
                  const LinearLayer& branch_end) const {
    if (!exists_) return d_out;
    const Tensor amax = branch_end.gradient_amax(pass);
    pass.backend.add_norm_backward({.kind = NormKind::kRms,
                                    .d_stream = pass.own_of(d.branch),
                                    .add_to_stream = false,
                                    .d_out = d_out,
                                    .sum = pass.used_own(a.result),
                                    .moments = pass.used_own(a.moments),
                                    .dropout = {},
                                    .weight = weights[weight_],
                                    .d_weight = gradients[weight_],
                                    .d_branch_bias = gradients[branch_end.bias()],
                                    .accumulate = gradients.accumulate(),
                                    .amax = Junction::if_whole(pass, amax),
                                    .weight_offset = weight_offset_});
    Junction::gather(pass, d.branch, amax);
    return pass.used(d.branch);
  }

 private:
  bool exists_;
  float eps_;
  float weight_offset_;
  int64_t width_;
  ParameterId weight_;
};

}  // namespace trainer
