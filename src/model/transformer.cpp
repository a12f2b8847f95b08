#include "model/transformer.h"

#include <algorithm>

namespace trainer {
namespace {

// Each chunk reads and writes the head's whole gradient, so it must be long enough to hide that; beyond this, more
// tokens only cost memory.
int64_t tokens_per_logit_chunk(const Backend& backend) { return backend.info().kind == DeviceKind::kCpu ? 512 : 8192; }

}  // namespace

// One pass over one micro-batch. Junctions are numbered 2 l before block l's attention and 2 l + 1 before its MLP.
class Transformer::Walk {
 public:
  Walk(Transformer& owner, const Pass& pass, const MicroBatch& batch, const GradientSink* sink = nullptr)
      : t_(owner),
        model_(owner.model_),
        slots_(owner.layout_),
        ops_(owner.backend_),
        pass_(pass),
        batch_(batch),
        sink_(sink) {}

  // Without `keep`, all blocks share the first one's memory.
  void forward(bool keep) {
    const auto activations = [&](int64_t layer) -> const BlockActivations& { return t_.blocks_[keep ? layer : 0]; };
    const auto entry = [&](int64_t layer) -> const Junction& {
      return layer < model_.layers ? activations(layer).before_attention : t_.last_;
    };
    ops_.embed({.out = cut(entry(0).sum),
                .ids = batch_.ids,
                .table = w(slots_.embedding),
                .position_table = w(slots_.positions),
                .rows = batch_.rows});
    Tensor stream;
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const BlockSlots& p = slots_.blocks[layer];
      const BlockActivations& a = activations(layer);
      join(2 * layer, a.before_attention, stream, p.attention_norm);
      block(layer, a);
      linear(entry(layer + 1).sum, a.activated, p.ffn_out);
      stream = a.before_ffn.sum;
    }
    join(2 * model_.layers, t_.last_, stream, slots_.final_norm);
  }

  // The loss and, given a sink, the head's backward pass.
  void head() {
    const int64_t chunks = ceil_div(batch_.tokens(), t_.logits_.rows);
    const int64_t per_chunk = std::min(round_up(ceil_div(batch_.tokens(), chunks), 8), t_.logits_.rows);
    for (int64_t first = 0; first < batch_.tokens(); first += per_chunk) {
      const int64_t count = std::min(per_chunk, batch_.tokens() - first);
      const Tensor logits = t_.logits_.head(count);
      const Tensor x = t_.last_.normed.slice(first, count);
      ops_.linear({.out = logits, .x = x, .weight = w(slots_.head)});
      ops_.cross_entropy({.loss = pass_.loss,
                          .logits = logits,
                          .targets = batch_.targets.slice(first, count),
                          .vocab = model_.vocab,
                          .smoothing = pass_.smoothing,
                          .gradient_scale = sink_ != nullptr ? sink_->scale : 0});
      if (sink_ == nullptr) continue;
      ops_.linear_backward({.d_x = t_.d_.normed.slice(first, count),
                            .d_out = logits,
                            .x = x,
                            .weight = w(slots_.head),
                            .d_weight = g(slots_.head),
                            .accumulate = sink_->accumulate || first > 0});
    }
  }

  void backward() {
    const Gradients& d = t_.d_;
    const Tensor d_activated = d.inner.matrix(batch_.tokens(), model_.ffn_width);
    const Tensor d_attended = d.inner.matrix(batch_.tokens(), model_.heads.out_width());
    if (slots_.head_bucket) sink_->finished(*slots_.head_bucket);

    Tensor d_branch = join_backward(2 * model_.layers, t_.last_, slots_.final_norm, slots_.blocks.back().ffn_out.bias);
    for (int64_t layer = model_.layers - 1; layer >= 0; --layer) {
      const BlockSlots& p = slots_.blocks[layer];
      const BlockActivations& a = t_.blocks_[layer];
      restore(layer);
      linear_backward(d_activated, d_branch, a.activated, p.ffn_out.weight);
      ops_.activate_backward({.kind = model_.activation,
                              .d_x = cut(a.hidden),
                              .d_out = d_activated,
                              .x = cut(a.hidden),
                              .d_bias = g(p.ffn_in.bias),
                              .accumulate = sink_->accumulate});
      linear_backward(d.normed, a.hidden, a.before_ffn.normed, p.ffn_in.weight);
      d_branch = join_backward(2 * layer + 1, a.before_ffn, p.ffn_norm, p.attention_out.bias);

      linear_backward(d_attended, d_branch, a.attended, p.attention_out.weight);
      ops_.attention_backward({.d_qkv = cut(d.qkv),
                               .d_out = d_attended,
                               .out = cut(a.attended),
                               .log_sum_exp = cut(a.log_sum_exp),
                               .qkv = cut(a.qkv),
                               .heads = model_.heads,
                               .rows = batch_.rows,
                               .scale = model_.attention_scale(layer)});
      if (model_.rope) {
        ops_.rotate_backward({.d_qkv = cut(d.qkv),
                              .heads = model_.heads,
                              .rows = batch_.rows,
                              .angles = t_.angles_,
                              .q_weight = w(p.q_norm),
                              .k_weight = w(p.k_norm),
                              .eps = model_.norm_eps,
                              .unnormed = cut(a.unnormed),
                              .d_q_weight = g(p.q_norm),
                              .d_k_weight = g(p.k_norm),
                              .accumulate = sink_->accumulate});
      }
      linear_backward(d.normed, d.qkv, a.before_attention.normed, p.qkv.weight, p.qkv.bias);
      sink_->finished(p.bucket);
      d_branch = join_backward(2 * layer, a.before_attention, p.attention_norm,
                               layer > 0 ? slots_.blocks[layer - 1].ffn_out.bias : Slot{});
    }
    ops_.embed_backward({.d_out = d_branch,
                         .ids = batch_.ids,
                         .groups = batch_.groups,
                         .rows = batch_.rows,
                         .d_table = g(slots_.embedding),
                         .accumulate_table = sink_->accumulate || model_.tied,
                         .d_position_table = g(slots_.positions),
                         .accumulate_positions = sink_->accumulate,
                         .frozen_id = model_.padding_id.value_or(-1)});
    sink_->finished(slots_.embedding_bucket);
    sink_->finished(slots_.vector_bucket);
  }

 private:
  Tensor w(const Slot& slot) const { return slot.in(pass_.weights); }
  Tensor g(const Slot& slot) const { return slot.in(sink_->gradients); }
  // Activations have room for the largest micro-batch.
  Tensor cut(const Tensor& activations) const { return activations.head(batch_.tokens()); }
  Dropout dropout_at(int64_t junction) const {
    return {pass_.dropout, random_bits(pass_.dropout_key, junction), batch_.places};
  }

  // From a block's first norm to its last matrix, without either.
  void block(int64_t layer, const BlockActivations& a) {
    const BlockSlots& p = slots_.blocks[layer];
    linear(a.qkv, a.before_attention.normed, p.qkv);
    if (model_.rope) {
      ops_.rotate({.qkv = cut(a.qkv),
                   .heads = model_.heads,
                   .rows = batch_.rows,
                   .angles = t_.angles_,
                   .q_weight = w(p.q_norm),
                   .k_weight = w(p.k_norm),
                   .eps = model_.norm_eps,
                   .unnormed = cut(a.unnormed)});
    }
    ops_.attention({.out = cut(a.attended),
                    .log_sum_exp = cut(a.log_sum_exp),
                    .qkv = cut(a.qkv),
                    .heads = model_.heads,
                    .rows = batch_.rows,
                    .scale = model_.attention_scale(layer)});
    linear(a.before_ffn.sum, a.attended, p.attention_out);

    join(2 * layer + 1, a.before_ffn, a.before_attention.sum, p.ffn_norm);
    linear(a.hidden, a.before_ffn.normed, p.ffn_in);
    activate(a);
  }

  // Makes again what later blocks have overwritten.
  void restore(int64_t layer) {
    if (t_.recompute_ == Recompute::kNone || layer == model_.layers - 1) return;
    const BlockActivations& a = t_.blocks_[layer];
    normalise(a.before_attention, slots_.blocks[layer].attention_norm, {.stream = cut(a.before_attention.sum)});
    if (t_.recompute_ == Recompute::kBlocks) return block(layer, a);
    normalise(a.before_ffn, slots_.blocks[layer].ffn_norm, {.stream = cut(a.before_ffn.sum)});
    activate(a);
  }

  void activate(const BlockActivations& a) {
    ops_.activate({.kind = model_.activation, .out = cut(a.activated), .x = cut(a.hidden)});
  }

  void linear(const Tensor& out, const Tensor& x, const LayerSlots& layer) {
    ops_.linear({.out = cut(out), .x = cut(x), .weight = w(layer.weight), .bias = w(layer.bias)});
  }

  // Most biases get their gradient from the operation that produced `d_out`, which saves a pass over it.
  void linear_backward(const Tensor& d_x, const Tensor& d_out, const Tensor& x, const Slot& weight,
                       const Slot& bias = {}) {
    ops_.linear_backward({.d_x = cut(d_x),
                          .d_out = cut(d_out),
                          .x = cut(x),
                          .weight = w(weight),
                          .d_weight = g(weight),
                          .d_bias = g(bias),
                          .accumulate = sink_->accumulate});
  }

  // The branch is already in `at.sum`. At the first junction it is the embedding, and there is no stream yet.
  void join(int64_t junction, const Junction& at, const Tensor& stream, const LayerSlots& norm) {
    if (!stream && pass_.dropout == 0) return normalise(at, norm, {.stream = cut(at.sum)});
    normalise(at, norm, {.stream = cut(stream), .branch = cut(at.sum), .dropout = dropout_at(junction)});
  }

  // `op` says what is added up.
  void normalise(const Junction& at, const LayerSlots& norm, AddNorm op) {
    op.kind = model_.norm;
    op.eps = model_.norm_eps;
    op.out = cut(at.normed);
    op.sum = cut(at.sum);
    op.moments = cut(at.moments);
    op.weight = w(norm.weight);
    op.bias = w(norm.bias);
    ops_.add_norm(op);
  }

  // Returns the gradient of the branch that joined here.
  Tensor join_backward(int64_t junction, const Junction& at, const LayerSlots& norm, const Slot& branch_bias) {
    const Gradients& d = t_.d_;
    const Tensor d_branch = pass_.dropout > 0 ? cut(d.branch) : Tensor{};
    ops_.add_norm_backward({.kind = model_.norm,
                            .d_stream = cut(d.stream),
                            .add_to_stream = junction < 2 * model_.layers,
                            .d_branch = d_branch,
                            .d_out = cut(d.normed),
                            .sum = cut(at.sum),
                            .moments = cut(at.moments),
                            .dropout = dropout_at(junction),
                            .weight = w(norm.weight),
                            .d_weight = g(norm.weight),
                            .d_bias = g(norm.bias),
                            .d_branch_bias = g(branch_bias),
                            .accumulate = sink_->accumulate});
    return d_branch ? d_branch : cut(d.stream);
  }

  Transformer& t_;
  const Architecture& model_;
  const TransformerLayout& slots_;
  Backend& ops_;
  const Pass& pass_;
  const MicroBatch& batch_;
  const GradientSink* sink_;
};

Transformer::Transformer(const Architecture& model, const TransformerLayout& layout, const Capacity& capacity,
                         Backend& backend, Memory& memory)
    : model_(model), layout_(layout), backend_(backend), recompute_(capacity.recompute) {
  const int64_t tokens = capacity.rows * capacity.seq_len;
  const Heads& heads = model.heads;
  const auto per_token = [&](int64_t width) { return memory.take(Use::kActivations, capacity.dtype, tokens, width); };
  const auto statistic = [&](int64_t width) { return memory.take(Use::kActivations, DType::kF32, tokens, width); };

  blocks_.resize(capacity.backward ? model.layers : 1);
  for (BlockActivations& block : blocks_) {
    // What is made again need not be kept, so all blocks share the first one's memory for it.
    block = blocks_.front();
    const auto is_kept_below = [&](Recompute level) { return &block == &blocks_.front() || recompute_ < level; };
    block.before_attention.sum = per_token(model.width);
    if (is_kept_below(Recompute::kBlocks)) {
      block.before_attention.moments = statistic(2);
      block.qkv = per_token(heads.qkv_width());
      block.unnormed = per_token(model.qk_norm ? heads.rotated_width() : 0);
      block.attended = per_token(heads.out_width());
      block.log_sum_exp = statistic(heads.query);
      block.before_ffn.sum = per_token(model.width);
      block.before_ffn.moments = statistic(2);
      block.hidden = per_token(model.ffn_in_width());
    }
    if (is_kept_below(Recompute::kActivations)) {
      block.before_attention.normed = per_token(model.width);
      block.before_ffn.normed = per_token(model.width);
      block.activated = per_token(model.ffn_width);
    }
  }
  last_ = {per_token(model.width), per_token(model.width), statistic(2)};

  // The logits are done with before a block's backward pass begins, so its widest gradients take their place.
  const int64_t chunk = std::min(tokens, tokens_per_logit_chunk(backend));
  const int64_t inner_width = std::max(model.ffn_width, heads.out_width());
  const int64_t qkv_size = round_up(tokens * heads.qkv_width(), kAlignment);
  const Tensor passing =
      memory.take(Use::kLogits, capacity.dtype,
                  std::max(chunk * model.padded_vocab(), capacity.backward ? qkv_size + tokens * inner_width : 0));
  logits_ = passing.matrix(chunk, model.padded_vocab());
  if (capacity.backward) {
    d_ = {.stream = per_token(model.width),
          .branch = per_token(capacity.dropout ? model.width : 0),
          .normed = per_token(model.width),
          .qkv = passing.matrix(tokens, heads.qkv_width()),
          .inner = passing.matrix(tokens, inner_width, qkv_size)};
  }
  if (model.rope) angles_ = memory.take(Use::kInput, DType::kF32, capacity.seq_len, heads.size);
  memory.reserve_scratch({.dtype = capacity.dtype,
                          .tokens = tokens,
                          .width = model.width,
                          .ffn_width = model.ffn_width,
                          .vocab = model.padded_vocab(),
                          .heads = heads});
}

void Transformer::prepare() {
  if (!model_.rope) return;
  const std::vector<float> angles = model_.rotary_angles(angles_.rows);
  backend_.copy(angles_, host_tensor(angles.data(), std::ssize(angles)));
  backend_.synchronize();
}

void Transformer::evaluate(const Pass& pass, const MicroBatch& batch) {
  Walk walk(*this, pass, batch);
  walk.forward(/*keep=*/false);
  walk.head();
}

void Transformer::forward(const Pass& pass, const MicroBatch& batch) {
  Walk(*this, pass, batch).forward(/*keep=*/true);
}

void Transformer::backward(const Pass& pass, const MicroBatch& batch, const GradientSink& sink) {
  Walk walk(*this, pass, batch, &sink);
  walk.head();
  walk.backward();
}

}  // namespace trainer
