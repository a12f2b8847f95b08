// Causal self-attention with rotary positions, from a junction's normed stream to a partial sum for the next one.
// Under tensor parallelism each rank has some of the heads.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/decoding.h"
#include "model/layers/context.h"
#include "model/layers/linear.h"
#include "model/layers/norm_across_heads.h"
#include "model/layers/shared_prefixes.h"
#include "model/transformer_spec.h"

namespace trainer {

class AttentionLayer {
 public:
  struct Activations {
    Tensor qkv, unnormed, attended, log_sum_exp;
    Tensor low_qkv, low_out;  // see Adapter
    NormAcrossHeadsLayer::Activations across_heads = {};
    KeyValueCache cache = {};  // only for generating
  };

  AttentionLayer(const TransformerSpec& spec, const BlockSpec& block, const Scope& scope)
      : heads_{spec.heads.query / scope.parameters.tensor_parallel().count,
               spec.heads.key_value / scope.parameters.tensor_parallel().count, spec.heads.size},
        block_(block),
        norm_eps_(spec.norm_eps),
        norm_offset_(spec.norm_offset),
        qkv_(qkv_spec(spec, block), scope),
        out_({.modules = {{spec.names.attention_out, spec.width}},
              .inputs = spec.heads.out_width(),
              .has_bias = block.attention_out_bias,
              .split = Split::kColumns,
              .is_transposed = spec.names.are_transposed,
              .deviation = residual_deviation(spec.layers())},
             scope) {
    if (block.qk_norm == QkNorm::kAllHeads) across_heads_.emplace(spec, heads_, scope);
    if (!norms_each_head()) return;
    // All heads share these weights, so each rank's gradient is that of its own heads alone.
    const auto declare = [&](const std::string& module) {
      return scope.declare(Sharing::kPartial,
                           {{.name = module + ".weight", .rows = heads_.size, .mean = 1 - norm_offset_}});
    };
    q_norm_ = declare(spec.names.q_norm);
    k_norm_ = declare(spec.names.k_norm);
  }

  // With the weights, in each block.
  static int64_t multiply_adds_per_token(const TransformerSpec& spec) {
    return spec.width * (spec.heads.qkv_width() + spec.heads.out_width());
  }

  // With keys and values, in all blocks together. A token attends to half of its row on average, in two products; a
  // window takes away the corner that lies before it.
  static int64_t attending_multiply_adds_per_token(const TransformerSpec& spec, int64_t seq_len) {
    int64_t keys = 0;
    for (const BlockSpec& block : spec.blocks) {
      const int64_t before = block.window > 0 ? std::max<int64_t>(seq_len - block.window, 0) : 0;
      keys += seq_len - (before > 0 ? before * before / seq_len : 0);
    }
    return spec.heads.out_width() * keys;
  }

  // Rope::angles for so many positions. LongRoPE goes by their number too, since that of a pass follows the layout.
  static std::vector<float> rotary_angles(const RopeSpec& rope, int64_t positions) {
    const bool is_long = !rope.long_frequencies.empty() && static_cast<double>(positions) > rope.original_context;
    const int64_t width = rope.width();
    std::vector<float> table(positions * width);
    for (int64_t pair = 0; pair < width / 2; ++pair) {
      const auto rate = static_cast<float>((is_long ? rope.long_frequencies : rope.frequencies)[pair]);
      for (int64_t position = 0; position < positions; ++position) {
        // The angle is rounded to fp32 because that is what pretrained models saw.
        const double angle = rate * static_cast<float>(position);
        table[position * width + pair] = static_cast<float>(rope.amplitude * std::cos(angle));
        table[position * width + width / 2 + pair] = static_cast<float>(rope.amplitude * std::sin(angle));
      }
    }
    return table;
  }

  const Heads& heads() const { return heads_; }
  const LinearLayer& in() const { return qkv_; }
  const LinearLayer& out() const { return out_; }

  Activations take(const ActivationMemory& memory) const {
    return {.qkv = memory.per_token(heads_.qkv_width()),
            .unnormed = memory.per_token(norms_each_head() ? heads_.rotated_width() : 0),
            .attended = memory.per_token(heads_.out_width()),
            .log_sum_exp = memory.memory.take(Use::kActivations, DType::kF32, memory.capacity.tokens, heads_.query),
            .low_qkv = qkv_.take_low(memory),
            .low_out = out_.take_low(memory),
            .across_heads = across_heads_ ? across_heads_->take(memory) : NormAcrossHeadsLayer::Activations{}};
  }

  KeyValueCache take_cache(const ActivationMemory& memory) const {
    const int64_t context = window(memory.capacity.positions) > 0 ? block_.window : memory.capacity.positions;
    const int64_t rows = memory.capacity.cached_rows * heads_.key_value * context;
    return {memory.take(rows, heads_.size), memory.take(rows, heads_.size), context};
  }

  void forward(const PassContext& pass, const UnitWeights& weights, const Activations& a, const Tensor& x,
               const BranchEnd& end) const {
    qkv_.forward(pass, weights, pass.used(a.qkv), x, a.low_qkv);
    if (across_heads_) across_heads_->forward(pass, weights, a.across_heads, pass.used(a.qkv));
    if (block_.rope && pass.cache == nullptr) pass.backend.rope(rope(pass, weights, a));
    pass.cache != nullptr ? attend_through_cache(pass, weights, a) : attend(pass, attention(pass, a));
    out_.forward(pass, weights, end.out, pass.used(a.attended), a.low_out, end.residual);
  }

  // `scratch` is a vector of at least `backward_scratch` elements.
  void backward(const PassContext& pass, const UnitWeights& weights, const UnitGradients& gradients,
                const Activations& a, const LinearLayer::Flow& flow, const Tensor& scratch) const {
    const Tensor d_qkv = scratch.matrix(pass.tokens(), heads_.qkv_width());
    const Tensor d_attended = scratch.matrix(pass.tokens(), heads_.out_width(), d_attended_offset(pass.tokens()));
    out_.backward(pass, weights, gradients,
                  {.d_x = d_attended, .d_out = flow.d_out, .x = pass.used(a.attended), .low = a.low_out});
    // Attention turns its gradients back and sums them for the bias, unless something else lies in between.
    const bool turns_apart = norms_each_head() || (block_.rope && angles(pass).cols < heads_.size);
    const bool ends_later = turns_apart || across_heads_;
    const Tensor amax = qkv_.gradient_amax(pass);
    pass.backend.attention_backward({.forward = attention(pass, a),
                                     .d_qkv = d_qkv,
                                     .d_out = d_attended,
                                     .angles = turns_apart ? Tensor{} : angles(pass),
                                     .d_bias = ends_later ? Tensor{} : gradients[qkv_.bias()],
                                     .accumulate = gradients.accumulate(),
                                     .amax = ends_later ? Tensor{} : amax});
    if (turns_apart) {
      pass.backend.rope_backward({.forward = rope(pass, weights, a),
                                  .d_qkv = d_qkv,
                                  .d_q_weight = gradients[q_norm_],
                                  .d_k_weight = gradients[k_norm_],
                                  .accumulate = gradients.accumulate(),
                                  .amax = norms_each_head() ? amax : Tensor{}});
    }
    if (across_heads_) across_heads_->backward(pass, weights, gradients, a.across_heads, d_qkv);
    if (amax && ends_later && !norms_each_head()) pass.backend.fp8().raise_amax(amax, d_qkv);
    qkv_.backward(pass, weights, gradients,
                  {.d_x = flow.d_x, .d_out = d_qkv, .x = flow.x, .low = a.low_qkv, .with_bias = ends_later});
  }

  int64_t backward_scratch(int64_t tokens) const { return d_attended_offset(tokens) + tokens * heads_.out_width(); }

 private:
  static LinearSpec qkv_spec(const TransformerSpec& spec, const BlockSpec& block) {
    const std::vector<std::string>& names = spec.names.qkv;
    const Heads& heads = spec.heads;
    const int64_t kv_width = heads.key_value * heads.size;
    const bool is_fused = names.size() == 1;
    using Modules = std::vector<LinearSpec::Module>;
    return {.modules = is_fused ? Modules{{names[0], heads.qkv_width()}}
                                : Modules{{names[0], heads.out_width()}, {names[1], kv_width}, {names[2], kv_width}},
            .inputs = spec.width,
            .has_bias = block.qkv_bias,
            .split = Split::kRows,
            .sections = is_fused ? 3 : 1,
            .first_share = is_fused ? heads.query / heads.key_value : 1,
            .is_transposed = spec.names.are_transposed};
  }

  Tensor angles(const PassContext& pass) const { return block_.rope ? pass.angles[*block_.rope] : Tensor{}; }
  // One that no row can fill is none.
  int64_t window(int64_t positions) const { return block_.window < positions ? block_.window : 0; }
  bool norms_each_head() const { return block_.qk_norm == QkNorm::kEachHead; }

  int64_t d_attended_offset(int64_t tokens) const { return round_up(tokens * heads_.qkv_width(), kAlignment); }
  Rope rope(const PassContext& pass, const UnitWeights& weights, const Activations& a) const {
    return {.qkv = pass.used(a.qkv),
            .heads = heads_,
            .rows = pass.rows,
            .angles = angles(pass),
            .q_weight = weights[q_norm_],
            .k_weight = weights[k_norm_],
            .eps = norm_eps_,
            .unnormed = pass.used(a.unnormed),
            .weight_offset = norm_offset_};
  }

  Attention attention(const PassContext& pass, const Activations& a) const {
    return {.out = pass.used(a.attended),
            .log_sum_exp = pass.used(a.log_sum_exp),
            .qkv = pass.used(a.qkv),
            .heads = heads_,
            .rows = pass.rows,
            .scale = block_.attention_scale,
            .amax = out_.input_amax(pass),
            .window = window(pass.positions),
            .soft_cap = block_.soft_cap};
  }

  void attend_through_cache(const PassContext& pass, const UnitWeights& weights, const Activations& a) const {
    const bool may_overflow = pass.cache->are_prompts && window(pass.positions) > 0;
    pass.backend.decoding().append_to_cache({.cache = a.cache,
                                             .qkv = pass.used(a.qkv),
                                             .heads = heads_,
                                             .slots = pass.cache->slots,
                                             .positions = pass.rows.positions,
                                             .copies = pass.cache->copies,
                                             .angles = angles(pass),
                                             .q_weight = weights[q_norm_],
                                             .k_weight = weights[k_norm_],
                                             .eps = norm_eps_,
                                             .weight_offset = norm_offset_,
                                             .prompts = may_overflow ? pass.rows : Rows{}});
    if (pass.cache->are_prompts) return pass.backend.attention(attention(pass, a));
    pass.backend.decoding().cached_attention({.out = pass.used(a.attended),
                                              .qkv = pass.used(a.qkv),
                                              .heads = heads_,
                                              .cache = a.cache,
                                              .slots = pass.cache->slots,
                                              .positions = pass.rows.positions,
                                              .longest = pass.rows.longest,
                                              .scale = block_.attention_scale,
                                              .soft_cap = block_.soft_cap});
  }

  Heads heads_;  // this rank's
  BlockSpec block_;
  float norm_eps_;
  float norm_offset_;
  LinearLayer qkv_;
  LinearLayer out_;
  ParameterId q_norm_, k_norm_;
  std::optional<NormAcrossHeadsLayer> across_heads_;
};

}  // namespace trainer
