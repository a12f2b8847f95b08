// The norm of all of a token's queries together, and of all its keys. Under tensor parallelism each rank has the
// weights of its own heads, and the ranks exchange two sums for each token. All add them in the order of the ranks.
#pragma once

#include "kernels/family_operations.h"
#include "model/layers/context.h"
#include "model/stores/gradient_store.h"
#include "model/transformer_spec.h"

namespace trainer {

class NormAcrossHeadsLayer {
 public:
  struct Activations {
    Tensor unnormed = {}, squares = {}, products = {};
  };

  // `heads` are this rank's.
  NormAcrossHeadsLayer(const TransformerSpec& spec, const Heads& heads, const Scope& scope)
      : heads_(heads), eps_(spec.norm_eps) {
    const auto weight_of = [&](const std::string& module, int64_t count) {
      return Parameter{.name = module + ".weight", .rows = count * heads.size, .split = Split::kRows, .mean = 1};
    };
    weight_ = scope.declare(Sharing::kSplit, {weight_of(spec.names.q_norm, spec.heads.query),
                                              weight_of(spec.names.k_norm, spec.heads.key_value)});
  }

  Activations take(const ActivationMemory& memory) const {
    const auto sums = [&] {
      return memory.memory.take(Use::kActivations, DType::kF32, memory.parallel.count(), 2 * memory.capacity.tokens);
    };
    return {memory.per_token(heads_.rotated_width()), sums(), memory.capacity.backward ? sums() : Tensor{}};
  }

  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& qkv) const {
    const NormAcrossHeads op = operation(pass, weights, a, qkv);
    pass.backend.family_operations().sum_across_heads(op);
    pass.parallel.exchange(op.squares);
    pass.backend.family_operations().norm_across_heads(op);
  }

  void backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                const Activations& a, const Tensor& d_qkv) const {
    const NormAcrossHeadsBackward op{.forward = operation(pass, weights, a, /*qkv=*/{}),
                                     .d_qkv = d_qkv,
                                     .products = used_sums(pass, a.products),
                                     .d_weight = gradients[weight_],
                                     .accumulate = gradients.accumulate()};
    pass.backend.family_operations().sum_across_heads_backward(op);
    pass.parallel.exchange(op.products);
    pass.backend.family_operations().norm_across_heads_backward(op);
  }

 private:
  static Tensor used_sums(const PassContext& pass, const Tensor& sums) {
    return sums.matrix(pass.parallel.count(), 2 * pass.tokens());
  }

  NormAcrossHeads operation(const PassContext& pass, const UnitWeights& weights, const Activations& a,
                            const Tensor& qkv) const {
    return {.qkv = qkv,
            .heads = heads_,
            .index = pass.parallel.index(),
            .squares = used_sums(pass, a.squares),
            .weight = weights[weight_],
            .eps = eps_,
            .unnormed = pass.used(a.unnormed)};
  }

  Heads heads_;
  float eps_;
  ParameterId weight_;
};

}  // namespace trainer
