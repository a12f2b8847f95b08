#include "model/transformer.h"

#include <fmt/format.h>

#include <algorithm>

namespace trainer {
namespace {

// Units are numbered as a backward pass meets them: the head, the blocks from last to first, and the embeddings.
constexpr UnitId kHeadUnit = kVectorUnit + 1;
UnitId unit_of_block(const TransformerSpec& spec, int64_t layer) { return kHeadUnit + spec.layers() - layer; }

std::vector<TransformerBlock> build_blocks(const TransformerSpec& spec, ModelParameters& parameters) {
  std::vector<TransformerBlock> blocks;
  for (int64_t layer = spec.layers() - 1; layer >= 0; --layer) {
    blocks.emplace_back(
        spec, Scope{parameters, unit_of_block(spec, layer), layer, fmt::format("{}.{}.", spec.names.blocks, layer)});
  }
  std::ranges::reverse(blocks);
  return blocks;
}

std::vector<ParameterId> matrices_of(const std::vector<TransformerBlock>& blocks) {
  std::vector<ParameterId> matrices;
  for (const TransformerBlock& block : blocks) {
    matrices.insert(matrices.end(), {block.attention().in().weight(), block.attention().out().weight(),
                                     block.ffn().in().weight(), block.ffn().out().weight()});
  }
  return matrices;
}

template <class Size>
int64_t most_of(const std::vector<TransformerBlock>& blocks, const Size& size) {
  return size(
      std::ranges::max_element(blocks, {}, [&](const TransformerBlock& each) { return size(each.ffn()); })->ffn());
}

}  // namespace

TransformerLayers::TransformerLayers(const TransformerSpec& spec, ModelParameters& parameters)
    : spec(spec),
      parameters(parameters),
      embedding(spec, {parameters, unit_of_block(spec, 0) + 1, 0}),
      head(spec, embedding, {parameters, kHeadUnit, spec.layers()}),
      blocks(build_blocks(spec, parameters)),
      final_norm(spec, spec.names.final_norm, 2 * spec.layers(), {parameters, kVectorUnit, spec.layers()}) {}

Transformer::Transformer(const TransformerLayers& layers, const Capacity& capacity,
                         const TensorParallel::Options& parallel, Backend& backend, Memory& memory)
    : layers_(layers),
      capacity_(capacity),
      backend_(backend),
      parallel_(parallel, capacity.dtype, capacity.tokens, layers.spec.width, backend, memory) {
  const ActivationMemory room{capacity, parallel_, memory};
  const TransformerSpec& spec = layers.spec;
  const TransformerBlock& first = layers.blocks.front();
  const bool generates = capacity.cached_rows > 0;
  for (const RopeSpec& rope : spec.ropes)
    angles_.push_back(memory.take(Use::kInput, DType::kF32, capacity.positions, rope.width()));
  last_ = layers.final_norm.take(room);
  work_.partial = room.all_rows(spec.width);

  lowest_learning_ = spec.layers();
  for (const Parameter& parameter : layers.parameters.trained().parameters())
    lowest_learning_ = std::min(lowest_learning_, parameter.layer);
  const bool ffn_learns = std::ranges::any_of(
      layers.blocks, [&](const TransformerBlock& block) { return block.ffn().reads_inputs(layers.parameters); });
  // The blocks that the backward pass does not reach keep nothing, and so work in the memory of the lowest that it
  // does.
  TransformerBlock::Activations shared = first.take(room, generates ? &last_ : nullptr);
  const auto is_unlike = [&](const TransformerBlock& block) {
    return block.ffn().has_experts() != first.ffn().has_experts();
  };
  if (const auto other = std::ranges::find_if(layers.blocks, is_unlike); other != layers.blocks.end())
    shared.ffn = other->ffn().take(room, shared.ffn);
  blocks_.assign(spec.layers(), shared);
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    if (capacity.backward && layer > lowest_learning_)
      blocks_[layer] = layers.blocks[layer].take_beside(room, blocks_.front(), ffn_learns);
    if (generates) blocks_[layer].attention.cache = layers.blocks[layer].attention().take_cache(room);
  }

  // The logits are done with before the blocks' backward pass begins, so that pass works in their memory.
  const int64_t scratch =
      std::max(first.attention().backward_scratch(capacity.tokens),
               most_of(layers.blocks, [&](const BlockMlp& ffn) { return ffn.backward_scratch(capacity.tokens); }));
  head_ = layers.head.take(room, capacity.backward ? scratch : 0);
  adapters_.is_present = layers.parameters.adapter() != nullptr;
  if (!capacity.backward) return;
  take_adapters_memory(room);
  work_.scratch = head_.logits;
  const bool has_branch = capacity.dropout || StreamGradients::model_has_branch(spec);
  work_.d = {room.all_rows(spec.width), has_branch ? room.all_rows(spec.width) : Tensor{}};
  if (!capacity.has_fp8()) return;
  fp8_ = std::make_unique<Fp8Operands>(layers.parameters, matrices_of(layers.blocks), capacity.tokens,
                                       TransformerBlock::keeps_normed(capacity.recompute, parallel_),
                                       !capacity.weights_are_sharded, backend, memory);
}

void Transformer::take_adapters_memory(const ActivationMemory& room) {
  const AttentionLayer& attention = layers_.blocks.front().attention();
  const BlockMlp& ffn = layers_.blocks.front().ffn();
  adapters_.d_low = room.per_token(std::max(attention.in().adapter().low_width(), ffn.in().adapter().low_width()));
  if (capacity_.adapter_dropout)
    adapters_.dropped =
        room.per_token(std::max({layers_.spec.width, attention.heads().out_width(), workload().ffn_width}));
}

Workload Transformer::workload() const {
  return {.dtype = capacity_.dtype,
          .tokens = capacity_.tokens,
          .width = layers_.spec.width,
          .ffn_width = most_of(layers_.blocks, std::mem_fn(&BlockMlp::width)),
          .vocab = layers_.embedding.rows(),
          .heads = layers_.blocks.front().attention().heads(),
          .operands = capacity_.operands};
}

void Transformer::prepare() {
  for (size_t i = 0; i < angles_.size(); ++i) {
    const std::vector<float> values = AttentionLayer::rotary_angles(layers_.spec.ropes[i], capacity_.positions);
    backend_.copy(angles_[i], host_tensor(values.data(), std::ssize(values)));
    backend_.synchronize();
  }
}

PassContext Transformer::context_of(const Pass& pass, const MicroBatch& batch, bool as_training) const {
  AdapterWork adapters = adapters_;
  adapters.dropout = pass.adapter_dropout;
  return {.backend = backend_,
          .parallel = parallel_,
          .ids = batch.ids,
          .rows = batch.rows,
          .dropout = {pass.dropout, pass.dropout_key, batch.places},
          .fp8 = as_training ? fp8_.get() : nullptr,
          .adapters = adapters,
          .angles = angles_,
          .positions = capacity_.positions,
          .shared = batch.shared,
          .balance = pass.balance};
}

UnitId Transformer::unit_after(size_t layer) const {
  return layer + 1 < layers_.blocks.size() ? layers_.blocks[layer + 1].unit() : layers_.head.unit();
}

Tensor Transformer::run_blocks(const PassContext& pass, const WeightView& weights, bool keep) const {
  const std::vector<TransformerBlock>& blocks = layers_.blocks;
  if (pass.fp8 != nullptr) pass.fp8->begin(/*backward_follows=*/keep);
  weights.prefetch(layers_.embedding.unit());
  weights.prefetch(blocks.front().unit());
  Tensor stream;
  layers_.embedding.forward(
      pass, {weights, layers_.embedding.unit()},
      blocks.front().entry().inlet(pass, blocks_.front().before_attention, stream, work_.partial).out);
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    const TransformerBlock::Activations& a = blocks_[keep ? layer : 0];
    weights.prefetch(unit_after(layer));
    const Junction::Activations& next =
        layer + 1 < blocks.size() ? blocks_[keep ? layer + 1 : 0].before_attention : last_;
    blocks[layer].forward(pass, {weights, blocks[layer].unit()}, a, stream, next, work_);
    stream = a.before_ffn.sum;
  }
  layers_.final_norm.forward(pass, {weights, kVectorUnit}, last_, stream, work_.partial);
  return pass.used(last_.normed);
}

Tensor Transformer::pick(const Tensor& indices, const Tensor& from, const Tensor& room) const {
  if (!indices) return from;
  // Picking rows of a matrix is what an embedding does.
  backend_.embed({.out = room.head(indices.rows), .ids = indices, .table = from});
  return room.head(indices.rows);
}

void Transformer::evaluate(const Pass& pass, const MicroBatch& batch) {
  const Tensor normed = run_blocks(context_of(pass, batch, pass.rounds_as_training), pass.weights, /*keep=*/false);
  layers_.head.run(backend_, {pass.weights, layers_.head.unit()}, head_, pass, batch,
                   pick(batch.picked, normed, work_.partial));
}

Tensor Transformer::final_states(const WeightView& weights, const MicroBatch& batch) {
  const Tensor normed = run_blocks(context_of({weights}, batch, /*as_training=*/false), weights, /*keep=*/false);
  return pick(batch.picked, normed, work_.partial);
}

Tensor Transformer::logits(const UnitWeights& of_head, const Tensor& states) {
  return layers_.head.logits(backend_, of_head, head_, states);
}

void Transformer::forward(const Pass& pass, const MicroBatch& batch) {
  PassContext context = context_of(pass, batch, /*as_training=*/true);
  context.counts_choices = pass.balance != nullptr;
  run_blocks(context, pass.weights, /*keep=*/true);
}

void Transformer::backward(const Pass& pass, const MicroBatch& batch, const Backward& backward) {
  const PassContext context = context_of(pass, batch, /*as_training=*/true);
  // An observer is shown the inputs in bf16, which fp8 does not keep.
  const Recompute recompute =
      fp8_ && backward.observe ? std::max(capacity_.recompute, Recompute::kActivations) : capacity_.recompute;
  const std::vector<TransformerBlock>& blocks = layers_.blocks;
  const auto open = [&](UnitId unit) { return UnitGradients(*pass.weights.parameters, backward, unit); };

  const UnitGradients of_head = open(layers_.head.unit());
  pass.weights.prefetch(blocks.back().unit());
  const Tensor x = pick(batch.picked, context.used(last_.normed), work_.partial);
  // The stream's gradient starts only at the last norm, so its memory is free until then.
  const Tensor d_x = (batch.picked ? work_.d.stream : work_.partial).head(x.rows);
  layers_.head.run(backend_, {pass.weights, layers_.head.unit()}, head_, pass, batch, x, &of_head, d_x);
  pick(batch.picked_as, d_x, work_.partial);
  // A tied head's unit stays open until the embeddings have added their share.
  if (!layers_.embedding.is_tied()) backward.store.close(layers_.head.unit());

  Tensor d_branch = layers_.final_norm.backward(context, {pass.weights, kVectorUnit}, open(kVectorUnit), last_, work_.d,
                                                work_.partial, &blocks.back().ffn().out());
  const int64_t lowest = std::max(backward.frozen_layers, lowest_learning_);
  const bool embedding_learns = lowest == 0 && layers_.parameters.is_trained(layers_.embedding.table());
  for (int64_t layer = std::ssize(blocks) - 1; layer >= lowest; --layer) {
    const TransformerBlock& block = blocks[layer];
    const TransformerBlock* below = layer > lowest ? &blocks[layer - 1] : nullptr;
    if (below != nullptr) pass.weights.prefetch(below->unit());
    const UnitWeights weights(pass.weights, block.unit());
    // No block has run after the last, so its activations are still there.
    if (&block != &blocks.back()) block.recompute(context, weights, blocks_[layer], recompute, work_);
    d_branch = block.backward(context, weights, open(block.unit()), blocks_[layer], d_branch,
                              below != nullptr ? &below->ffn().out() : nullptr,
                              /*is_lowest=*/below == nullptr && !embedding_learns, work_);
    backward.store.close(block.unit());
  }
  layers_.embedding.backward(context, open(layers_.embedding.unit()), d_branch, batch.groups);
  backend_.finish_vector_gradients();
  backward.store.close(kVectorUnit);
}

// It must prefetch, lease and close in just the order of the passes above.
void Transformer::sit_out(const WeightView& weights, const Backward* backward) {
  const std::vector<TransformerBlock>& blocks = layers_.blocks;
  const auto lease = [&](UnitId unit) { const UnitWeights unused(weights, unit); };
  weights.prefetch(layers_.embedding.unit());
  weights.prefetch(blocks.front().unit());
  lease(layers_.embedding.unit());
  for (size_t layer = 0; layer < blocks.size(); ++layer) {
    weights.prefetch(unit_after(layer));
    lease(blocks[layer].unit());
  }
  if (backward != nullptr) weights.prefetch(blocks.back().unit());
  lease(layers_.head.unit());
  if (backward == nullptr) return;

  if (!layers_.embedding.is_tied()) backward->store.close(layers_.head.unit());
  const int64_t lowest = std::max(backward->frozen_layers, lowest_learning_);
  for (int64_t layer = std::ssize(blocks) - 1; layer >= lowest; --layer) {
    if (layer > lowest) weights.prefetch(blocks[layer - 1].unit());
    lease(blocks[layer].unit());
    backward->store.close(blocks[layer].unit());
  }
  backward->store.close(kVectorUnit);
}

Tensor Transformer::decode(const WeightView& weights, const Tensor& ids, const Rows& rows, const CachePlaces& places,
                           const Tensor& picked) {
  const PassContext pass{.backend = backend_,
                         .parallel = parallel_,
                         .ids = ids,
                         .rows = rows,
                         .cache = &places,
                         .adapters = adapters_,
                         .angles = angles_,
                         .positions = capacity_.positions};
  const Tensor normed = run_blocks(pass, weights, /*keep=*/true);
  return layers_.head.logits(backend_, {weights, layers_.head.unit()}, head_, pick(picked, normed, work_.partial));
}

}  // namespace trainer
