#include "model/backward_pass.h"

namespace trainer {

void BackwardPass::descend(const TokenGroups& groups) const {
  int bucket = 0;
  if (!model_.tied) sink_.finished(bucket++);

  Tensor d_branch = join_backward(2 * model_.layers, trunk_.last, slots_.final_norm, slots_.blocks.back().ffn_out.bias);
  for (int64_t layer = model_.layers - 1; layer >= sink_.frozen_layers; --layer) {
    const BlockSlots& p = slots_.blocks[layer];
    const BlockActivations& a = trunk_.blocks[layer];
    restore(layer);
    ffn_backward(layer, d_branch);
    d_branch = join_backward(2 * layer + 1, a.before_ffn, p.ffn_norm, p.attention_out.bias);
    attention_backward(layer, d_branch);
    sink_.finished(bucket++);
    d_branch = join_backward(2 * layer, a.before_attention, p.attention_norm,
                             layer > sink_.frozen_layers ? slots_.blocks[layer - 1].ffn_out.bias : Slot{});
  }
  if (sink_.frozen_layers == 0 && !sink_.observe) embed_backward(d_branch, groups);
  while (bucket < std::ssize(slots_.table.buckets())) sink_.finished(bucket++);
}

void BackwardPass::ffn_backward(int64_t layer, const Tensor& d_branch) const {
  const BlockSlots& p = slots_.blocks[layer];
  const BlockActivations& a = trunk_.blocks[layer];
  const Tensor d_activated = d_.inner.matrix(tokens(), model_.ffn_width);
  linear_backward(d_activated, d_branch, a.activated, p.ffn_out.weight);
  ops_.activate_backward({.kind = model_.activation,
                          .d_x = cut(a.hidden),
                          .d_out = d_activated,
                          .x = cut(a.hidden),
                          .d_bias = g(p.ffn_in.bias),
                          .accumulate = sink_.accumulate});
  linear_backward(trunk_.partial, a.hidden, a.before_ffn.normed, p.ffn_in.weight);
}

void BackwardPass::attention_backward(int64_t layer, const Tensor& d_branch) const {
  const BlockSlots& p = slots_.blocks[layer];
  const BlockActivations& a = trunk_.blocks[layer];
  const Tensor d_attended = d_.inner.matrix(tokens(), model_.heads.out_width());
  linear_backward(d_attended, d_branch, a.attended, p.attention_out.weight);
  const Attention att = attention(layer, a);
  ops_.attention_backward({cut(d_.qkv), d_attended, att.out, att.log_sum_exp, att.qkv, att.heads, att.rows, att.scale});
  if (model_.rope) {
    const Rotate rot = rotation(layer, a);
    ops_.rotate_backward({cut(d_.qkv), rot.heads, rot.rows, rot.angles, rot.q_weight, rot.k_weight, rot.eps,
                          rot.unnormed, g(p.q_norm), g(p.k_norm), sink_.accumulate});
  }
  linear_backward(trunk_.partial, d_.qkv, a.before_attention.normed, p.qkv.weight, p.qkv.bias);
}

void BackwardPass::embed_backward(const Tensor& d_out, const TokenGroups& groups) const {
  ops_.embed_backward({.d_out = d_out,
                       .ids = in_.ids,
                       .groups = groups,
                       .rows = in_.rows,
                       .d_table = g(slots_.embedding),
                       .accumulate_table = sink_.accumulate || model_.tied,
                       .d_position_table = g(slots_.positions),
                       .accumulate_positions = sink_.accumulate,
                       .frozen_id = model_.padding_id.value_or(-1),
                       .first_id = first_id()});
}

// Most biases get their gradient from the operation that produced `d_out`, which saves a pass over it.
void BackwardPass::linear_backward(const Tensor& d_x, const Tensor& d_out, const Tensor& x, const Slot& weight,
                                   const Slot& bias) const {
  if (sink_.observe) sink_.observe(weight, cut(x), cut(d_out));
  ops_.linear_backward({.d_x = cut(d_x),
                        .d_out = cut(d_out),
                        .x = cut(x),
                        .weight = w(weight),
                        .d_weight = sink_.observe ? Tensor{} : g(weight),
                        .d_bias = g(bias),
                        .accumulate = sink_.accumulate});
}

// Returns the gradient of the branch that joined here.
Tensor BackwardPass::join_backward(int64_t junction, const Junction& at, const LayerSlots& norm,
                                   const Slot& branch_bias) const {
  const Tensor d_branch = in_.dropout.rate > 0 ? d_.branch : Tensor{};
  ops_.add_norm_backward({.kind = model_.norm,
                          .d_stream = own(d_.stream),
                          .add_to_stream = junction < 2 * model_.layers,
                          .d_branch = own(d_branch),
                          .d_out = replica_.add_up(trunk_.partial, tokens()),
                          .sum = cut_own(at.sum),
                          .moments = cut_own(at.moments),
                          .dropout = dropout_at(junction),
                          .weight = w(norm.weight),
                          .d_weight = g(norm.weight),
                          .d_bias = g(norm.bias),
                          .d_branch_bias = g(branch_bias),
                          .accumulate = sink_.accumulate});
  const Tensor& result = d_branch ? d_branch : d_.stream;
  replica_.complete(result, tokens());
  return cut(result);
}

}  // namespace trainer
