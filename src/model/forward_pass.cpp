#include "model/forward_pass.h"

namespace trainer {

ForwardPass::ForwardPass(const Trunk& trunk, Input input)
    : trunk_(trunk),
      model_(trunk.model),
      slots_(trunk.layout),
      ops_(trunk.backend),
      replica_(trunk.replica),
      in_(std::move(input)) {}

Tensor ForwardPass::run(bool keep) const {
  ops_.embed({.out = cut(trunk_.partial),
              .ids = in_.ids,
              .table = w(slots_.embedding),
              .position_table = once(slots_.positions),
              .rows = in_.rows,
              .first_id = first_id()});
  Tensor stream;
  for (int64_t layer = 0; layer < model_.layers; ++layer) {
    const BlockSlots& p = slots_.blocks[layer];
    const BlockActivations& a = trunk_.blocks[keep ? layer : 0];
    join(2 * layer, a.before_attention, stream, p.attention_norm);
    block(layer, a);
    branch(a.activated, p.ffn_out);
    stream = a.before_ffn.sum;
  }
  join(2 * model_.layers, trunk_.last, stream, slots_.final_norm);
  return cut(trunk_.last.normed);
}

void ForwardPass::logits(const Tensor& out, const Tensor& normed) const {
  ops_.linear({.out = out, .x = normed, .weight = w(slots_.head)});
}

// From a block's first norm to its last matrix, without either.
void ForwardPass::block(int64_t layer, const BlockActivations& a) const {
  const BlockSlots& p = slots_.blocks[layer];
  linear(a.qkv, a.before_attention.normed, p.qkv);
  if (model_.rope) ops_.rotate(rotation(layer, a));
  in_.attend ? in_.attend(layer, attention(layer, a)) : ops_.attention(attention(layer, a));
  branch(a.attended, p.attention_out);

  join(2 * layer + 1, a.before_ffn, a.before_attention.sum, p.ffn_norm);
  linear(a.hidden, a.before_ffn.normed, p.ffn_in);
  activate(a);
}

void ForwardPass::restore(int64_t layer) const {
  if (trunk_.keeps_normed() || layer == model_.layers - 1) return;
  const BlockSlots& p = slots_.blocks[layer];
  const BlockActivations& a = trunk_.blocks[layer];
  normalise(a.before_attention, p.attention_norm, {.stream = cut_own(a.before_attention.sum)});
  if (trunk_.capacity.recompute == Recompute::kBlocks) return block(layer, a);
  normalise(a.before_ffn, p.ffn_norm, {.stream = cut_own(a.before_ffn.sum)});
  if (trunk_.capacity.recompute == Recompute::kActivations) activate(a);
}

Rotate ForwardPass::rotation(int64_t layer, const BlockActivations& a) const {
  return {.qkv = cut(a.qkv),
          .heads = model_.heads,
          .rows = in_.rows,
          .angles = trunk_.angles,
          .q_weight = w(slots_.blocks[layer].q_norm),
          .k_weight = w(slots_.blocks[layer].k_norm),
          .eps = model_.norm_eps,
          .unnormed = cut(a.unnormed)};
}

Attention ForwardPass::attention(int64_t layer, const BlockActivations& a) const {
  return {.out = cut(a.attended),
          .log_sum_exp = cut(a.log_sum_exp),
          .qkv = cut(a.qkv),
          .heads = model_.heads,
          .rows = in_.rows,
          .scale = model_.attention_scale(layer)};
}

Dropout ForwardPass::dropout_at(int64_t junction) const {
  return {in_.dropout.rate, random_bits(in_.dropout.key, junction), own(in_.dropout.places)};
}

void ForwardPass::activate(const BlockActivations& a) const {
  ops_.activate({.kind = model_.activation, .out = cut(a.activated), .x = cut(a.hidden)});
}

void ForwardPass::linear(const Tensor& out, const Tensor& x, const LayerSlots& layer) const {
  ops_.linear({.out = cut(out), .x = cut(x), .weight = w(layer.weight), .bias = w(layer.bias)});
}

// A block's half ends in a partial sum, which the next junction takes.
void ForwardPass::branch(const Tensor& x, const LayerSlots& layer) const {
  ops_.linear({.out = cut(trunk_.partial), .x = cut(x), .weight = w(layer.weight), .bias = once(layer.bias)});
}

// At the first junction the branch is the embedding, and there is no stream yet.
void ForwardPass::join(int64_t junction, const Junction& at, const Tensor& stream, const LayerSlots& norm) const {
  const Tensor total = replica_.add_up(trunk_.partial, tokens());
  normalise(at, norm, {.stream = cut_own(stream), .branch = total, .dropout = dropout_at(junction)});
}

// `op` says what is added up.
void ForwardPass::normalise(const Junction& at, const LayerSlots& norm, AddNorm op) const {
  op.kind = model_.norm;
  op.eps = model_.norm_eps;
  op.out = own(at.normed);
  op.sum = cut_own(at.sum);
  op.moments = cut_own(at.moments);
  op.weight = w(norm.weight);
  op.bias = w(norm.bias);
  ops_.add_norm(op);
  replica_.complete(at.normed, tokens());
}

}  // namespace trainer
