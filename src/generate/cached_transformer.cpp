#include "generate/cached_transformer.h"

#include <algorithm>
#include <cstring>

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
  Tensor keys, ids;
  CachePlaces places;
  Tensor last_tokens, last_positions;
  Rows rows;  // `longest` includes what the cache holds
};

CachedTransformer::CachedTransformer(const TransformerLayers& layers, const Capacity& capacity, Backend& backend,
                                     Memory& memory)
    : backend_(backend),
      vocab_(layers.spec.vocab),
      most_tokens_(tokens_per_pass(capacity, memory)),
      model_(layers,
             {.dtype = capacity.dtype,
              .tokens = most_tokens_,
              .positions = capacity.context,
              .cached_rows = capacity.rows},
             /*parallel=*/{}, backend, memory) {
  input_ = memory.take(Use::kInput, DType::kI32, input_size(most_tokens(), capacity.rows));
  input_on_host_ = memory.take_host(Use::kInput, DType::kI32, input_size(most_tokens(), capacity.rows));
  drawn_ = memory.take(Use::kInput, DType::kI32, capacity.rows);
  drawn_on_host_ = memory.take_host(Use::kInput, DType::kI32, capacity.rows);
  if (!capacity.shares_scratch) memory.reserve_scratch(model_.workload());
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
                    .places = {place(tokens.slots_), place(tokens.copies_), tokens.are_prompts()},
                    .last_tokens = place(tokens.last_tokens_),
                    .last_positions = place(tokens.last_positions_),
                    .rows = {place(tokens.starts_), place(tokens.positions_), tokens.longest_}};
  backend_.copy(input_.head(used), input_on_host_.head(used));
  return input;
}

std::span<const int32_t> CachedTransformer::advance(const WeightView& weights, const Tokens& tokens,
                                                    const Sampling& sampling) {
  const Input input = upload(tokens);
  const Tensor logits = model_.decode(weights, input.ids, input.rows, input.places, input.last_tokens);
  backend_.decoding().draw_tokens({.ids = drawn_.head(logits.rows),
                                   .logits = logits,
                                   .vocab = vocab_,
                                   .sampling = sampling,
                                   .places = input.last_positions,
                                   .row_keys = input.keys});
  backend_.copy(drawn_on_host_.head(logits.rows), drawn_.head(logits.rows));
  backend_.synchronize();
  return {drawn_on_host_.data<int32_t>(), static_cast<size_t>(logits.rows)};
}

}  // namespace trainer
