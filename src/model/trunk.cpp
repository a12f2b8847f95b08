#include "model/trunk.h"

#include <span>

namespace trainer {

Trunk::Trunk(const Architecture& whole, const TransformerLayout& layout, const Capacity& capacity,
             const ReplicaShape& shape, Backend& backend, Memory& memory)
    : model(whole.part(shape.ranks.count)),
      layout(layout),
      capacity(capacity),
      backend(backend),
      replica(shape, capacity.dtype, capacity.tokens, whole.width, backend, memory) {
  const int64_t tokens = capacity.tokens;
  const auto take = [&](int64_t rows, int64_t width) {
    return memory.take(Use::kActivations, capacity.dtype, rows, width);
  };
  const auto own_stream = [&] { return take(replica.own_rows(tokens), model.width); };
  const auto whole_stream = [&] { return take(replica.all_rows(tokens), model.width); };
  const auto moments = [&] { return memory.take(Use::kActivations, DType::kF32, replica.own_rows(tokens), 2); };
  const auto junction = [&] { return Junction{own_stream(), whole_stream(), moments()}; };
  const auto take_branches = [&](BlockActivations& block, bool with_activated) {
    block.qkv = take(tokens, model.heads.qkv_width());
    block.unnormed = take(tokens, model.qk_norm ? model.heads.rotated_width() : 0);
    block.attended = take(tokens, model.heads.out_width());
    block.log_sum_exp = memory.take(Use::kActivations, DType::kF32, tokens, model.heads.query);
    block.hidden = take(tokens, model.ffn_in_width());
    if (with_activated) block.activated = take(tokens, model.ffn_width);
  };

  last = junction();
  partial = whole_stream();
  if (model.rope) angles = memory.take(Use::kInput, DType::kF32, capacity.positions, model.heads.size);
  BlockActivations first =
      capacity.one_junction ? BlockActivations{last, last} : BlockActivations{junction(), junction()};
  take_branches(first, /*with_activated=*/true);

  // What is made again need not be kept, so the other blocks share the first one's memory for it.
  blocks.assign(capacity.backward ? model.layers : 1, first);
  for (BlockActivations& block : std::span(blocks).subspan(1)) {
    block.before_attention.sum = own_stream();
    if (capacity.recompute == Recompute::kBlocks) continue;
    block.before_ffn.sum = own_stream();
    for (Junction* each : {&block.before_attention, &block.before_ffn}) {
      each->moments = moments();
      if (keeps_normed()) each->normed = whole_stream();
    }
    take_branches(block, /*with_activated=*/capacity.recompute == Recompute::kNone);
  }
}

void Trunk::prepare() const {
  if (!model.rope) return;
  const std::vector<float> values = model.rotary_angles(angles.rows);
  backend.copy(angles, host_tensor(values.data(), std::ssize(values)));
  backend.synchronize();
}

Workload Trunk::workload() const {
  return {.dtype = capacity.dtype,
          .tokens = capacity.tokens,
          .width = model.width,
          .ffn_width = model.ffn_width,
          .vocab = layout.head.rows,
          .heads = model.heads};
}

}  // namespace trainer
