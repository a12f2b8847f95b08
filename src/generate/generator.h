// Continues a batch of prompts, a token at a time, on one rank that runs all of each layer.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "generate/cached_transformer.h"

namespace trainer {

class Generator {
 public:
  using Capacity = CachedTransformer::Capacity;

  struct Prompt {
    std::span<const int32_t> ids;  // from one to `context` of them
    uint64_t key = 0;              // a token's noise follows from this and its position
  };

  struct Options {
    Sampling sampling;
    int64_t max_new_tokens = 0;
    std::vector<int32_t> stop_tokens;
  };

  // It hears each prompt's ids in order, as the host learns of them.
  using OnToken = std::function<void(size_t prompt, int32_t id, bool is_last)>;

  // The layers must be those of one rank, and outlive the generator.
  Generator(const TransformerLayers& layers, const Capacity& capacity, Backend& backend, Memory& memory);

  // Uploads what never changes. Call it once, before the first `generate`.
  void prepare() { model_.prepare(); }

  // The new ids of each prompt. Those beyond `rows` wait for the rows of others that have ended. The ids end with a
  // stop token, at `max_new_tokens`, or when they and the prompt are `context` + 1 ids: as in a row of training data,
  // the last id is never read.
  //
  // The weights have the capacity's type. The same call gives the same bits on any rank and any number of
  // threads; among other prompts, a prompt's logits may be rounded differently. Equal prompts that are neighbours are
  // read only once.
  std::vector<std::vector<int32_t>> generate(const WeightView& weights, std::span<const Prompt> prompts,
                                             const Options& options, const OnToken& on_token = {});
  // Each replica must call this after its last `generate` with these weights, even if it had none. If they are sharded,
  // it takes part in their gathers until all replicas have come to it.
  void wait_for_replicas(const WeightView& weights) { model_.wait_for_replicas(weights); }

 private:
  void check(std::span<const Prompt> prompts) const;
  // Reads these prompts into the first slots that the `running` sequences leave free.
  std::vector<CachedTransformer::Sequence> start(std::span<const Prompt> prompts, int64_t max_new_tokens,
                                                 std::span<const CachedTransformer::Sequence> running);

  Capacity capacity_;
  int64_t vocab_;
  CachedTransformer model_;
};

}  // namespace trainer
