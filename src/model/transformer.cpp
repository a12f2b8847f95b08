#include "model/transformer.h"

#include <algorithm>

#include "kernels/decoding.h"
#include "kernels/objectives.h"

namespace trainer {
namespace {

// Each chunk reads and writes the head's whole gradient, so it must be long enough to hide that; beyond this, more
// tokens only cost memory.
int64_t tokens_per_logit_chunk(const Memory& memory) { return memory.is_host() ? 512 : 8192; }

}  // namespace

// One pass over one micro-batch. Junctions are numbered 2 l before block l's attention and 2 l + 1 before its MLP.
class Transformer::Walk {
 public:
  Walk(Transformer& owner, const Pass& pass, const MicroBatch& batch, const GradientSink* sink = nullptr)
      : t_(owner),
        model_(owner.model_),
        slots_(owner.layout_),
        ops_(owner.backend_),
        replica_(owner.replica_),
        pass_(pass),
        batch_(batch),
        sink_(sink) {}

  // Without `keep`, all blocks share the first one's memory.
  void forward(bool keep) {
    const auto activations = [&](int64_t layer) -> const BlockActivations& { return t_.blocks_[keep ? layer : 0]; };
    ops_.embed({.out = cut(t_.partial_),
                .ids = batch_.ids,
                .table = w(slots_.embedding),
                .position_table = once(slots_.positions),
                .rows = batch_.rows,
                .first_id = first_id()});
    Tensor stream;
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const BlockSlots& p = slots_.blocks[layer];
      const BlockActivations& a = activations(layer);
      join(2 * layer, a.before_attention, stream, p.attention_norm);
      block(layer, a);
      branch(a.activated, p.ffn_out);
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
      cross_entropy({.loss = replica_.index() == 0 ? pass_.loss : Tensor{},
                     .logits = logits,
                     .targets = targets_for(logits, first),
                     .vocab = model_.vocab,
                     .smoothing = pass_.smoothing,
                     .z_loss = pass_.z_loss,
                     .gradient_scale = sink_ != nullptr ? sink_->scale : 0},
                    first);
      if (sink_ == nullptr) continue;
      const bool learns = !sink_->observe && !(model_.tied && sink_->frozen_layers > 0);
      ops_.linear_backward({.d_x = t_.partial_.slice(first, count),
                            .d_out = logits,
                            .x = x,
                            .weight = w(slots_.head),
                            .d_weight = learns ? g(slots_.head) : Tensor{},
                            .accumulate = sink_->accumulate || first > 0});
    }
  }

  void backward() {
    const Gradients& d = t_.d_;
    const Tensor d_activated = d.inner.matrix(batch_.tokens(), model_.ffn_width);
    const Tensor d_attended = d.inner.matrix(batch_.tokens(), model_.heads.out_width());
    int bucket = 0;
    if (!model_.tied) sink_->finished(bucket++);

    Tensor d_branch = join_backward(2 * model_.layers, t_.last_, slots_.final_norm, slots_.blocks.back().ffn_out.bias);
    for (int64_t layer = model_.layers - 1; layer >= sink_->frozen_layers; --layer) {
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
      linear_backward(t_.partial_, a.hidden, a.before_ffn.normed, p.ffn_in.weight);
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
      linear_backward(t_.partial_, d.qkv, a.before_attention.normed, p.qkv.weight, p.qkv.bias);
      sink_->finished(bucket++);
      d_branch = join_backward(2 * layer, a.before_attention, p.attention_norm,
                               layer > sink_->frozen_layers ? slots_.blocks[layer - 1].ffn_out.bias : Slot{});
    }
    if (sink_->frozen_layers == 0 && !sink_->observe) embed_backward(d_branch);
    while (bucket < std::ssize(slots_.table.buckets())) sink_->finished(bucket++);
  }

 private:
  void embed_backward(const Tensor& d_out) {
    ops_.embed_backward({.d_out = d_out,
                         .ids = batch_.ids,
                         .groups = batch_.groups,
                         .rows = batch_.rows,
                         .d_table = g(slots_.embedding),
                         .accumulate_table = sink_->accumulate || model_.tied,
                         .d_position_table = g(slots_.positions),
                         .accumulate_positions = sink_->accumulate,
                         .frozen_id = model_.padding_id.value_or(-1),
                         .first_id = first_id()});
  }

  Tensor w(const Slot& slot) const { return slot.in(pass_.weights); }
  Tensor g(const Slot& slot) const { return slot.in(sink_->gradients); }
  // What is added to a partial sum, only one rank may add.
  Tensor once(const Slot& slot) const { return replica_.index() == 0 ? w(slot) : Tensor{}; }
  int32_t first_id() const { return static_cast<int32_t>(replica_.index() * slots_.embedding.rows); }
  // Activations have room for the largest micro-batch.
  Tensor cut(const Tensor& activations) const { return activations.head(batch_.tokens()); }
  Tensor cut_own(const Tensor& own_rows) const { return own_rows.head(replica_.own_rows(batch_.tokens())); }
  Tensor own(const Tensor& all_rows) const { return replica_.own(all_rows, batch_.tokens()); }
  Dropout dropout_at(int64_t junction) const {
    return {pass_.dropout, random_bits(pass_.dropout_key, junction), own(batch_.places)};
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
    branch(a.attended, p.attention_out);

    join(2 * layer + 1, a.before_ffn, a.before_attention.sum, p.ffn_norm);
    linear(a.hidden, a.before_ffn.normed, p.ffn_in);
    activate(a);
  }

  // Makes again what later blocks have overwritten.
  void restore(int64_t layer) {
    if (t_.keeps_normed() || layer == model_.layers - 1) return;
    const BlockSlots& p = slots_.blocks[layer];
    const BlockActivations& a = t_.blocks_[layer];
    normalise(a.before_attention, p.attention_norm, {.stream = cut_own(a.before_attention.sum)});
    if (t_.recompute_ == Recompute::kBlocks) return block(layer, a);
    normalise(a.before_ffn, p.ffn_norm, {.stream = cut_own(a.before_ffn.sum)});
    if (t_.recompute_ == Recompute::kActivations) activate(a);
  }

  void activate(const BlockActivations& a) {
    ops_.activate({.kind = model_.activation, .out = cut(a.activated), .x = cut(a.hidden)});
  }

  void linear(const Tensor& out, const Tensor& x, const LayerSlots& layer) {
    ops_.linear({.out = cut(out), .x = cut(x), .weight = w(layer.weight), .bias = w(layer.bias)});
  }

  // A block's half ends in a partial sum, which the next junction takes.
  void branch(const Tensor& x, const LayerSlots& layer) {
    ops_.linear({.out = cut(t_.partial_), .x = cut(x), .weight = w(layer.weight), .bias = once(layer.bias)});
  }

  Tensor targets_for(const Tensor& logits, int64_t first) {
    const Tensor targets = batch_.targets.slice(first, logits.rows);
    if (!pass_.draw_key) return targets;
    const Tensor drawn = t_.drawn_targets_.head(logits.rows);
    ops_.decoding().draw_tokens({.ids = drawn,
                                 .logits = logits,
                                 .vocab = model_.vocab,
                                 .key = *pass_.draw_key,
                                 .places = batch_.places.slice(first, logits.rows)});
    ops_.objectives().keep_gaps({drawn, targets});
    return drawn;
  }

  void cross_entropy(const CrossEntropy& op, int64_t first) {
    if (replica_.count() == 1 && !pass_.judge) return ops_.cross_entropy(op);
    SplitCrossEntropy split{op, replica_.index(), t_.tallies_.matrix(replica_.count(), 4 * op.logits.rows),
                            pass_.logit_scale};
    ops_.tally_logits(split);
    if (pass_.judge) {
      split.token_weights = pass_.judge(split.tallies, batch_.first_token + first);
      split.part.loss = {};
      if (sink_ == nullptr) return;
    } else {
      replica_.gather(split.tallies);
    }
    ops_.split_cross_entropy(split);
  }

  // Most biases get their gradient from the operation that produced `d_out`, which saves a pass over it.
  void linear_backward(const Tensor& d_x, const Tensor& d_out, const Tensor& x, const Slot& weight,
                       const Slot& bias = {}) {
    if (sink_->observe) sink_->observe(weight, cut(x), cut(d_out));
    ops_.linear_backward({.d_x = cut(d_x),
                          .d_out = cut(d_out),
                          .x = cut(x),
                          .weight = w(weight),
                          .d_weight = sink_->observe ? Tensor{} : g(weight),
                          .d_bias = g(bias),
                          .accumulate = sink_->accumulate});
  }

  // At the first junction the branch is the embedding, and there is no stream yet.
  void join(int64_t junction, const Junction& at, const Tensor& stream, const LayerSlots& norm) {
    const Tensor total = replica_.add_up(t_.partial_, batch_.tokens());
    normalise(at, norm, {.stream = cut_own(stream), .branch = total, .dropout = dropout_at(junction)});
  }

  // `op` says what is added up.
  void normalise(const Junction& at, const LayerSlots& norm, AddNorm op) {
    op.kind = model_.norm;
    op.eps = model_.norm_eps;
    op.out = own(at.normed);
    op.sum = cut_own(at.sum);
    op.moments = cut_own(at.moments);
    op.weight = w(norm.weight);
    op.bias = w(norm.bias);
    ops_.add_norm(op);
    replica_.complete(at.normed, batch_.tokens());
  }

  // Returns the gradient of the branch that joined here.
  Tensor join_backward(int64_t junction, const Junction& at, const LayerSlots& norm, const Slot& branch_bias) {
    const Gradients& d = t_.d_;
    const Tensor d_branch = pass_.dropout > 0 ? d.branch : Tensor{};
    ops_.add_norm_backward({.kind = model_.norm,
                            .d_stream = own(d.stream),
                            .add_to_stream = junction < 2 * model_.layers,
                            .d_branch = own(d_branch),
                            .d_out = replica_.add_up(t_.partial_, batch_.tokens()),
                            .sum = cut_own(at.sum),
                            .moments = cut_own(at.moments),
                            .dropout = dropout_at(junction),
                            .weight = w(norm.weight),
                            .d_weight = g(norm.weight),
                            .d_bias = g(norm.bias),
                            .d_branch_bias = g(branch_bias),
                            .accumulate = sink_->accumulate});
    replica_.complete(d_branch ? d_branch : d.stream, batch_.tokens());
    return cut(d_branch ? d_branch : d.stream);
  }

  Transformer& t_;
  const Architecture& model_;
  const TransformerLayout& slots_;
  Backend& ops_;
  const Replica& replica_;
  const Pass& pass_;
  const MicroBatch& batch_;
  const GradientSink* sink_;
};

Transformer::Transformer(const Architecture& model, const TransformerLayout& layout, const Capacity& capacity,
                         const ReplicaShape& replica, Backend& backend, Memory& memory)
    : model_(model.part(replica.ranks.count)),
      layout_(layout),
      backend_(backend),
      replica_(replica, capacity.dtype, capacity.rows * capacity.seq_len, model.width, backend, memory),
      recompute_(capacity.recompute) {
  const int64_t tokens = capacity.rows * capacity.seq_len;
  const Heads& heads = model_.heads;
  const auto take = [&](int64_t rows, int64_t width) {
    return memory.take(Use::kActivations, capacity.dtype, rows, width);
  };
  const auto per_token = [&](int64_t width) { return take(tokens, width); };
  const auto own_stream = [&] { return take(replica_.own_rows(tokens), model.width); };
  const auto whole_stream = [&] { return take(replica_.all_rows(tokens), model.width); };
  const auto moments = [&] { return memory.take(Use::kActivations, DType::kF32, replica_.own_rows(tokens), 2); };

  blocks_.resize(capacity.backward ? model.layers : 1);
  for (BlockActivations& block : blocks_) {
    // What is made again need not be kept, so all blocks share the first one's memory for it.
    const bool is_first = &block == &blocks_.front();
    block = blocks_.front();
    block.before_attention.sum = own_stream();
    if (is_first || recompute_ != Recompute::kBlocks) {
      block.before_attention.moments = moments();
      block.qkv = per_token(heads.qkv_width());
      block.unnormed = per_token(model.qk_norm ? heads.rotated_width() : 0);
      block.attended = per_token(heads.out_width());
      block.log_sum_exp = memory.take(Use::kActivations, DType::kF32, tokens, heads.query);
      block.before_ffn.sum = own_stream();
      block.before_ffn.moments = moments();
      block.hidden = per_token(model_.ffn_in_width());
    }
    if (is_first || recompute_ == Recompute::kNone) block.activated = per_token(model_.ffn_width);
    if (is_first || keeps_normed()) {
      block.before_attention.normed = whole_stream();
      block.before_ffn.normed = whole_stream();
    }
  }
  last_ = {own_stream(), whole_stream(), moments()};
  partial_ = whole_stream();

  // The logits are done with before a block's backward pass begins, so its widest gradients take their place.
  const int64_t chunk = std::min(tokens, tokens_per_logit_chunk(memory));
  const int64_t inner_width = std::max(model_.ffn_width, heads.out_width());
  const int64_t qkv_size = round_up(tokens * heads.qkv_width(), kAlignment);
  const Tensor passing =
      memory.take(Use::kLogits, capacity.dtype,
                  std::max(chunk * layout.head.rows, capacity.backward ? qkv_size + tokens * inner_width : 0));
  logits_ = passing.matrix(chunk, layout.head.rows);
  tallies_ = memory.take(Use::kLogits, DType::kF32, replica_.count(), 4 * chunk);
  drawn_targets_ = memory.take(Use::kLogits, DType::kI32, chunk);
  if (capacity.backward) {
    d_ = {.stream = whole_stream(),
          .branch = capacity.dropout ? whole_stream() : Tensor{},
          .qkv = passing.matrix(tokens, heads.qkv_width()),
          .inner = passing.matrix(tokens, inner_width, qkv_size)};
  }
  if (model.rope) angles_ = memory.take(Use::kInput, DType::kF32, capacity.seq_len, heads.size);
  memory.reserve_scratch({.dtype = capacity.dtype,
                          .tokens = tokens,
                          .width = model.width,
                          .ffn_width = model_.ffn_width,
                          .vocab = layout.head.rows,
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
