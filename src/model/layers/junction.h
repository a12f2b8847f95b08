// The point where a branch joins the residual stream, which is then normalised for the next branch.
#pragma once

#include <bit>

#include "model/layers/context.h"
#include "model/layers/linear.h"
#include "model/transformer_spec.h"

namespace trainer {

// The gradients of the residual stream. One set serves all junctions.
struct StreamGradients {
  Tensor stream;
  Tensor branch;  // only with dropout, or if `model_has_branch`

  static bool model_has_branch(const TransformerSpec& spec) {
    return spec.embedding_scale != 1 || spec.branch_scale != 1 || spec.norms_results();
  }
};

// A branch arrives in `partial`, as each rank's partial sum, unless it can go straight into the stream. On the way
// back, the gradient of `normed` always does. From a ResultNorm, only this rank's rows arrive, and they are complete.
class Junction {
 public:
  // Of a stream that is split by tokens, only `normed` has all ranks' rows.
  struct Activations {
    Tensor sum, normed, moments;
  };

  // Junctions are numbered from the embeddings up: 2 l before block l's attention, and 2 l + 1 before its MLP.
  // Without a `norm`, the stream goes to the next branch as it is.
  Junction(const TransformerSpec& spec, const std::string& norm, int64_t number, const Scope& scope)
      : kind_(norm.empty() ? NormKind::kNone : spec.norm),
        eps_(spec.norm_eps),
        weight_offset_(spec.norm_offset),
        scale_(number == 0 ? spec.embedding_scale : spec.branch_scale),
        rounds_scale_(number == 0 && spec.rounds_embedding_scale),
        follows_norm_(number > 0 && spec.norms_results()),
        width_(spec.width),
        number_(number),
        is_last_(number == 2 * spec.layers()) {
    if (kind_ == NormKind::kNone) return;
    weight_ =
        scope.declare(Sharing::kLikeStream, {{.name = norm + ".weight", .rows = width_, .mean = 1 - weight_offset_}});
    if (kind_ == NormKind::kLayer)
      bias_ = scope.declare(Sharing::kLikeStream, {{.name = norm + ".bias", .rows = width_}});
  }

  // The activations that get memory of their own. Each value includes those before it.
  enum class Keeps : uint8_t { kSum, kMoments, kAll };
  // The others are those of `shared`.
  Activations take(const ActivationMemory& memory, Keeps keeps = Keeps::kAll, Activations shared = {}) const {
    shared.sum = memory.own_rows(width_);
    if (keeps >= Keeps::kMoments)
      shared.moments =
          memory.memory.take(Use::kActivations, DType::kF32, memory.parallel.own_rows(memory.capacity.tokens), 2);
    if (keeps == Keeps::kAll) shared.normed = memory.all_rows(width_);
    return shared;
  }

  // Where the branch must have gone before `forward`. At the first junction it is the embedding, and `stream` is
  // absent.
  BranchEnd inlet(const PassContext& pass, const Activations& a, const Tensor& stream, const Tensor& partial) const {
    if (branch_adds_itself(pass)) return {.out = pass.used(a.sum), .residual = pass.used(stream)};
    return {.out = pass.used(partial)};
  }

  // `amax` is that of `normed`, over all ranks' tokens.
  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& stream,
               const Tensor& partial, const Tensor& amax = {}) const {
    if (branch_adds_itself(pass)) return normalise(pass, weights, a, a.sum, {}, amax);
    normalise(pass, weights, a, stream,
              follows_norm_ ? pass.own_of(partial) : pass.parallel.reduce(partial, pass.tokens()), amax);
  }

  // Makes `normed` and `moments` again from `sum`.
  void recompute(const PassContext& pass, const UnitWeights& weights, const Activations& a) const {
    normalise(pass, weights, a, a.sum, {}, {});
  }

  // Returns the gradient of the branch, and makes that of the bias of the layer that it ended with, if any.
  // After a ResultNorm it leaves both to that, and returns only this rank's rows.
  Tensor backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                  const Activations& a, const StreamGradients& d, const Tensor& partial,
                  const LinearLayer* branch_end) const {
    if (follows_norm_) branch_end = nullptr;
    const Tensor amax = branch_end != nullptr ? branch_end->gradient_amax(pass) : Tensor{};
    const Tensor d_branch = pass.dropout.rate > 0 || scale_ != 1 ? d.branch : Tensor{};
    pass.backend.add_norm_backward({.kind = kind_,
                                    .d_stream = pass.own_of(d.stream),
                                    .add_to_stream = !is_last_,
                                    .d_branch = pass.own_of(d_branch),
                                    .d_out = pass.parallel.reduce(partial, pass.tokens()),
                                    .sum = pass.used_own(a.sum),
                                    .moments = pass.used_own(a.moments),
                                    .dropout = dropout(pass),
                                    .weight = weights[weight_],
                                    .d_weight = gradients[weight_],
                                    .d_bias = gradients[bias_],
                                    .d_branch_bias = branch_end != nullptr ? gradients[branch_end->bias()] : Tensor{},
                                    .accumulate = gradients.accumulate(),
                                    .amax = if_whole(pass, amax),
                                    .branch_scale = scale(a.sum.dtype),
                                    .weight_offset = weight_offset_});
    const Tensor& result = d_branch ? d_branch : d.stream;
    if (follows_norm_) return pass.own_of(result);
    gather(pass, result, amax);
    return pass.used(result);
  }

  bool learns(const UnitGradients& gradients) const { return static_cast<bool>(gradients[weight_]); }

  // Where the stream is split by tokens, a norm sees only this rank's rows, and padding among them. The maximum is then
  // taken once all rows are here, which needs no collective of its own.
  static Tensor if_whole(const PassContext& pass, const Tensor& amax) {
    return pass.parallel.splits_tokens() ? Tensor{} : amax;
  }
  static void gather(const PassContext& pass, const Tensor& all, const Tensor& amax) {
    pass.parallel.all_gather(all, pass.tokens());
    if (amax && pass.parallel.splits_tokens()) pass.backend.fp8().raise_amax(amax, pass.used(all));
  }

 private:
  // That saves a trip through memory, where nothing has to be done to the branch first. An adapter's share is
  // small, and in bf16 much of it would be rounded away if it were added to the stream, which is larger than a branch.
  bool branch_adds_itself(const PassContext& pass) const {
    return scale_ == 1 && !follows_norm_ && pass.dropout.rate == 0 && pass.parallel.count() == 1 &&
           !pass.adapters.is_present;
  }

  float scale(DType dtype) const {
    if (!rounds_scale_ || dtype != DType::kBf16) return scale_;
    const auto bits = std::bit_cast<uint32_t>(scale_);
    return std::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);  // to the nearest even
  }

  Dropout dropout(const PassContext& pass) const {
    return {pass.dropout.rate, random_bits(pass.dropout.key, number_), pass.own_of(pass.dropout.places)};
  }

  void normalise(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& stream,
                 const Tensor& branch, const Tensor& amax) const {
    pass.backend.add_norm({.kind = kind_,
                           .eps = eps_,
                           .out = pass.own_of(a.normed),
                           .sum = pass.used_own(a.sum),
                           .moments = pass.used_own(a.moments),
                           .stream = pass.used_own(stream),
                           .branch = branch,
                           .dropout = branch ? dropout(pass) : Dropout{},
                           .weight = weights[weight_],
                           .bias = weights[bias_],
                           .amax = if_whole(pass, amax),
                           .branch_scale = scale(a.sum.dtype),
                           .weight_offset = weight_offset_});
    gather(pass, a.normed, amax);
  }

  NormKind kind_;
  float eps_;
  float weight_offset_;
  float scale_;  // of the branch
  bool rounds_scale_;
  bool follows_norm_;
  int64_t width_;
  int64_t number_;
  bool is_last_;
  ParameterId weight_, bias_;
};

}  // namespace trainer
