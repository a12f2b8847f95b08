#include "generate/cached_transformer.h"

#include <algorithm>
#include <cstring>

#include "model/forward_pass.h"

namespace trainer {
namespace {

int64_t tokens_per_pass(const CachedTransformer::Capacity& capacity, const Memory& memory) {
  const int64_t useful = memory.is_host() ? 2048 : 8192;  // more would cost memory and be no faster
  return std::max({capacity.rows, capacity.context, std::min(capacity.rows * capacity.context, useful)});
}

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

CachedTransformer::CachedTransformer(const Architecture& model, const TransformerLayout& layout,
                                     const Capacity& capacity, Backend& backend, Memory& memory)
    : backend_(backend),
      trunk_(model, layout,
             {.dtype = capacity.dtype,
              .tokens = tokens_per_pass(capacity, memory),
              .positions = capacity.context,
              .one_junction = true},
             ReplicaShape{}, backend, memory),
      caches_(model.layers) {
  const int64_t cached = capacity.rows * model.heads.key_value * capacity.context;
  const auto take_cache = [&] { return memory.take(Use::kActivations, capacity.dtype, cached, model.heads.size); };
  for (KeyValueCache& cache : caches_) cache = {take_cache(), take_cache(), capacity.context};
  logits_ = memory.take(Use::kLogits, capacity.dtype, capacity.rows, layout.head.rows);
  input_ = memory.take(Use::kInput, DType::kI32, input_size(most_tokens(), capacity.rows));
  input_on_host_ = memory.take_host(Use::kInput, DType::kI32, input_size(most_tokens(), capacity.rows));
  drawn_ = memory.take(Use::kInput, DType::kI32, capacity.rows);
  drawn_on_host_ = memory.take_host(Use::kInput, DType::kI32, capacity.rows);
  if (!capacity.shares_scratch) memory.reserve_scratch(trunk_.workload());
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

void CachedTransformer::attend(int64_t layer, const Attention& op, const Input& input) const {
  backend_.decoding().append_to_cache({.cache = caches_[layer],
                                       .qkv = op.qkv,
                                       .heads = op.heads,
                                       .slots = input.slots,
                                       .positions = op.rows.positions,
                                       .copies = input.copies});
  if (input.are_prompts) return backend_.attention(op);
  backend_.decoding().cached_attention({.out = op.out,
                                        .qkv = op.qkv,
                                        .heads = op.heads,
                                        .cache = caches_[layer],
                                        .slots = input.slots,
                                        .positions = op.rows.positions,
                                        .longest = op.rows.longest,
                                        .scale = op.scale});
}

// Picking rows of a matrix is what an embedding does.
Tensor CachedTransformer::last_tokens(const Tensor& normed, const Input& input) const {
  if (!input.are_prompts) return normed;
  const Tensor picked = trunk_.partial.head(input.last_tokens.rows);
  backend_.embed({.out = picked, .ids = input.last_tokens, .table = normed});
  return picked;
}

std::span<const int32_t> CachedTransformer::advance(const Tensor& weights, const Tokens& tokens,
                                                    const Sampling& sampling) {
  const Input input = upload(tokens);
  const auto through_cache = [&](int64_t layer, const Attention& op) { attend(layer, op, input); };
  const ForwardPass forward(trunk_,
                            {.weights = weights, .ids = input.ids, .rows = input.rows, .attend = through_cache});
  const Tensor logits = logits_.head(input.keys.rows);
  forward.logits(logits, last_tokens(forward.run(/*keep=*/false), input));
  backend_.decoding().draw_tokens({.ids = drawn_.head(logits.rows),
                                   .logits = logits,
                                   .vocab = trunk_.model.vocab,
                                   .sampling = sampling,
                                   .places = input.last_positions,
                                   .row_keys = input.keys});
  backend_.copy(drawn_on_host_.head(logits.rows), drawn_.head(logits.rows));
  backend_.synchronize();
  return {drawn_on_host_.data<int32_t>(), static_cast<size_t>(logits.rows)};
}

}  // namespace trainer
