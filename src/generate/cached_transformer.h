// Runs the forward pass over a key-value cache, from ids on the host to the ids that are drawn after them.
#pragma once

#include <span>
#include <vector>

#include "kernels/decoding.h"
#include "model/transformer.h"

namespace trainer {

class CachedTransformer {
 public:
  struct Capacity {
    DType dtype = DType::kF32;
    int64_t rows = 0;
    int64_t context = 0;  // the most positions that a row reads
    // Set it beside a Transformer of the same model, whose scratch is enough and would otherwise be replaced.
    bool shares_scratch = false;
  };

  // What one pass reads: whole prompts, or the next token of sequences that the cache holds, but not both.
  class Tokens {
   public:
    // Starts a sequence for each key, in the slots from `slot` on.
    void add_prompt(std::span<const int32_t> ids, int32_t slot, std::span<const uint64_t> keys);
    void add_next(int32_t id, int32_t position, int32_t slot, uint64_t key);

    int64_t size() const { return std::ssize(ids_); }
    // Of the sequences, in the order in which they were added.
    const std::vector<int32_t>& slots() const { return sequence_slots_; }

   private:
    friend class CachedTransformer;

    bool are_prompts() const { return !copies_.empty(); }

    std::vector<int32_t> ids_, positions_, slots_, copies_;  // of each token
    std::vector<int32_t> starts_{0};                         // see Rows
    std::vector<int32_t> sequence_slots_, last_tokens_, last_positions_;
    std::vector<uint64_t> keys_;
    int64_t longest_ = 0;
  };

  CachedTransformer(const TransformerLayers& layers, const Capacity& capacity, Backend& backend, Memory& memory);

  void prepare() { model_.prepare(); }

  // In one pass. It is enough for any one prompt, and for a token of each row.
  int64_t most_tokens() const { return most_tokens_; }

  // Reads the tokens into the cache, and waits for each sequence's next id. The result lasts until the next call.
  std::span<const int32_t> advance(const WeightView& weights, const Tokens& tokens, const Sampling& sampling);

 private:
  struct Input;

  Input upload(const Tokens& tokens);

  Backend& backend_;
  int64_t vocab_;
  int64_t most_tokens_;
  Transformer model_;
  Tensor input_, input_on_host_;
  Tensor drawn_, drawn_on_host_;
};

}  // namespace trainer
