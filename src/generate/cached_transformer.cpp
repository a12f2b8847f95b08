#include "generate/cached_transformer.h"

#include <algorithm>
#include <cstring>

namespace trainer {
namespace {

// Prompts are read in passes of about this many tokens. More would cost memory and be no faster.
int64_t useful_tokens(const Memory& memory) { return memory.is_host() ? 2048 : 8192; }

// The int32 that a pass uploads at most. A key takes two.
int64_t input_size(int64_t tokens, int64_t rows) { return 4 * tokens + (rows + 1) + 4 * rows; }

}  // namespace

void CachedTransformer::Tokens::add_prompt(std::span<const int32_t> ids, int32_t slot, std::span<const uint64_t> keys) {
  const auto length = static_cast<int32_t>(ids.size());
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  for (int32_t position = 0; position < length; ++position) positions_.push_back(position);
  slots_.resize(ids_.size(), slot);
  copies_.resize(ids_.size(), static_cast<int32_t>(keys.size()));
  starts_.push_back(starts_.back() + length);
  longest_ = std::max<int64_t>(longest_, length);
  for (const uint64_t key : keys) {
    sequence_slots_.push_back(slot++);
    last_tokens_.push_back(starts_.back() - 1);
    last_positions_.push_back(length - 1);
    keys_.push_back(key);
  }
}

void CachedTransformer::Tokens::add_next(int32_t id, int32_t position, int32_t slot, uint64_t key) {
  ids_.push_back(id);
  positions_.push_back(position);
  slots_.push_back(slot);
  starts_.push_back(starts_.back() + 1);
  longest_ = std::max<int64_t>(longest_, position + 1);
  sequence_slots_.push_back(slot);
  last_positions_.push_back(position);
  keys_.push_back(key);
}

// Tokens, on the device.
struct CachedTransformer::Input {
  Tensor keys, ids, slots, copies, last_tokens, last_positions;
  Rows rows;  // `longest` includes what the cache holds
  bool are_prompts = false;
};

class CachedTransformer::Walk {
 public:
  Walk(CachedTransformer& owner, const Tensor& weights, const Input& input)
      : t_(owner), model_(owner.model_), slots_(owner.layout_), ops_(owner.backend_), weights_(weights), in_(input) {}

  // Of each sequence's last token.
  Tensor logits() {
    ops_.embed({.out = cut(t_.branch_),
                .ids = in_.ids,
                .table = w(slots_.embedding),
                .position_table = w(slots_.positions),
                .rows = in_.rows});
    for (int64_t layer = 0; layer < model_.layers; ++layer) {
      const BlockSlots& p = slots_.blocks[layer];
      join(layer == 0 ? Tensor{} : t_.stream_, p.attention_norm);
      linear(t_.qkv_, t_.normed_, p.qkv);
      if (model_.rope) rotate(p);
      attend(layer);
      linear(t_.branch_, t_.attended_, p.attention_out);

      join(t_.stream_, p.ffn_norm);
      linear(t_.hidden_, t_.normed_, p.ffn_in);
      ops_.activate({.kind = model_.activation, .out = cut(t_.activated_), .x = cut(t_.hidden_)});
      linear(t_.branch_, t_.activated_, p.ffn_out);
    }
    join(t_.stream_, slots_.final_norm);
    const Tensor logits = t_.logits_.head(in_.keys.rows);
    ops_.linear({.out = logits, .x = last_tokens(), .weight = w(slots_.head)});
    return logits;
  }

 private:
  Tensor w(const Slot& slot) const { return slot.in(weights_); }
  Tensor cut(const Tensor& activations) const { return activations.head(in_.ids.rows); }

  void linear(const Tensor& out, const Tensor& x, const LayerSlots& layer) {
    ops_.linear({.out = cut(out), .x = cut(x), .weight = w(layer.weight), .bias = w(layer.bias)});
  }

  void join(const Tensor& stream, const LayerSlots& norm) {
    ops_.add_norm({.kind = model_.norm,
                   .eps = model_.norm_eps,
                   .out = cut(t_.normed_),
                   .sum = cut(t_.stream_),
                   .moments = cut(t_.moments_),
                   .stream = cut(stream),
                   .branch = cut(t_.branch_),
                   .weight = w(norm.weight),
                   .bias = w(norm.bias)});
  }

  void rotate(const BlockSlots& p) {
    ops_.rotate({.qkv = cut(t_.qkv_),
                 .heads = model_.heads,
                 .rows = in_.rows,
                 .angles = t_.angles_,
                 .q_weight = w(p.q_norm),
                 .k_weight = w(p.k_norm),
                 .eps = model_.norm_eps,
                 .unnormed = cut(t_.unnormed_)});
  }

  void attend(int64_t layer) {
    ops_.decoding().append_to_cache({.cache = t_.caches_[layer],
                                     .qkv = cut(t_.qkv_),
                                     .heads = model_.heads,
                                     .slots = in_.slots,
                                     .positions = in_.rows.positions,
                                     .copies = in_.copies});
    if (in_.are_prompts) {
      ops_.attention({.out = cut(t_.attended_),
                      .log_sum_exp = cut(t_.log_sum_exp_),
                      .qkv = cut(t_.qkv_),
                      .heads = model_.heads,
                      .rows = in_.rows,
                      .scale = model_.attention_scale(layer)});
    } else {
      ops_.decoding().cached_attention({.out = cut(t_.attended_),
                                        .qkv = cut(t_.qkv_),
                                        .heads = model_.heads,
                                        .cache = t_.caches_[layer],
                                        .slots = in_.slots,
                                        .positions = in_.rows.positions,
                                        .longest = in_.rows.longest,
                                        .scale = model_.attention_scale(layer)});
    }
  }

  // Picking rows of a matrix is what an embedding does.
  Tensor last_tokens() {
    if (!in_.are_prompts) return cut(t_.normed_);
    const Tensor picked = t_.branch_.head(in_.last_tokens.rows);
    ops_.embed({.out = picked, .ids = in_.last_tokens, .table = cut(t_.normed_)});
    return picked;
  }

  CachedTransformer& t_;
  const Architecture& model_;
  const TransformerLayout& slots_;
  Backend& ops_;
  const Tensor& weights_;
  const Input& in_;
};

CachedTransformer::CachedTransformer(const Architecture& model, const TransformerLayout& layout,
                                     const Capacity& capacity, Backend& backend, Memory& memory)
    : model_(model),
      layout_(layout),
      backend_(backend),
      most_tokens_(std::max(
          {capacity.rows, capacity.context, std::min(capacity.rows * capacity.context, useful_tokens(memory))})) {
  const Heads& heads = model.heads;
  const auto take = [&](int64_t rows, int64_t cols) {
    return memory.take(Use::kActivations, capacity.dtype, rows, cols);
  };
  const int64_t cached = capacity.rows * heads.key_value * capacity.context;
  caches_.resize(model.layers);
  for (KeyValueCache& cache : caches_) cache = {take(cached, heads.size), take(cached, heads.size), capacity.context};

  for (Tensor* tensor : {&stream_, &branch_, &normed_}) *tensor = take(most_tokens_, model.width);
  moments_ = memory.take(Use::kActivations, DType::kF32, most_tokens_, 2);
  qkv_ = take(most_tokens_, heads.qkv_width());
  unnormed_ = take(most_tokens_, model.qk_norm ? heads.rotated_width() : 0);
  attended_ = take(most_tokens_, heads.out_width());
  log_sum_exp_ = memory.take(Use::kActivations, DType::kF32, most_tokens_, heads.query);
  hidden_ = take(most_tokens_, model.ffn_in_width());
  activated_ = take(most_tokens_, model.ffn_width);
  logits_ = memory.take(Use::kLogits, capacity.dtype, capacity.rows, layout.head.rows);

  if (model.rope) angles_ = memory.take(Use::kInput, DType::kF32, capacity.context, heads.size);
  input_ = memory.take(Use::kInput, DType::kI32, input_size(most_tokens_, capacity.rows));
  input_on_host_ = memory.take_host(Use::kInput, DType::kI32, input_size(most_tokens_, capacity.rows));
  drawn_ = memory.take(Use::kInput, DType::kI32, capacity.rows);
  drawn_on_host_ = memory.take_host(Use::kInput, DType::kI32, capacity.rows);
  if (capacity.shares_scratch) return;
  memory.reserve_scratch({.dtype = capacity.dtype,
                          .tokens = most_tokens_,
                          .width = model.width,
                          .ffn_width = model.ffn_width,
                          .vocab = layout.head.rows,
                          .heads = heads});
}

void CachedTransformer::prepare() {
  if (!model_.rope) return;
  const std::vector<float> angles = model_.rotary_angles(angles_.rows);
  backend_.copy(angles_, host_tensor(angles.data(), std::ssize(angles)));
  backend_.synchronize();
}

// All in one copy.
CachedTransformer::Input CachedTransformer::upload(const Tokens& tokens) {
  int64_t used = 0;
  const auto place = [&]<class T>(const std::vector<T>& values, DType dtype = DType::kI32) -> Tensor {
    if (values.empty()) return {};
    const int64_t words = std::ssize(values) * size_of(dtype) / size_of(DType::kI32);
    std::memcpy(input_on_host_.elements(used, words).address, values.data(), values.size() * sizeof(T));
    used += words;
    return {input_.elements(used - words, words).address, dtype, std::ssize(values)};
  };
  const Input input{.keys = place(tokens.keys_, DType::kI64),  // first, where they are aligned
                    .ids = place(tokens.ids_),
                    .slots = place(tokens.slots_),
                    .copies = place(tokens.copies_),
                    .last_tokens = place(tokens.last_tokens_),
                    .last_positions = place(tokens.last_positions_),
                    .rows = {place(tokens.starts_), place(tokens.positions_), tokens.longest_},
                    .are_prompts = tokens.are_prompts()};
  backend_.copy(input_.head(used), input_on_host_.head(used));
  return input;
}

std::span<const int32_t> CachedTransformer::advance(const Tensor& weights, const Tokens& tokens,
                                                    const Sampling& sampling) {
  const Input input = upload(tokens);
  const Tensor logits = Walk(*this, weights, input).logits();
  backend_.decoding().draw_tokens({.ids = drawn_.head(logits.rows),
                                   .logits = logits,
                                   .vocab = model_.vocab,
                                   .sampling = sampling,
                                   .places = input.last_positions,
                                   .row_keys = input.keys});
  backend_.copy(drawn_on_host_.head(logits.rows), drawn_.head(logits.rows));
  backend_.synchronize();
  return {drawn_on_host_.data<int32_t>(), static_cast<size_t>(logits.rows)};
}

}  // namespace trainer
