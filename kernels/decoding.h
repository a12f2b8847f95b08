// The operations that generating text needs beyond those of a forward pass. See operations.h for the conventions.
// They need no scratch memory beyond what a back end has reserved for any workload.
#pragma once

#include <functional>

#include "kernels/operations.h"

namespace trainer {

// One layer's keys and values. A sequence has a slot, in which the positions of each head lie together. Position p lies
// at p % context, so a layer with a sliding window needs a context of only that window.
struct KeyValueCache {
  Tensor keys;    // [slots x key-value heads x context, head size]
  Tensor values;  // the same
  int64_t context = 0;

  // The first element of a head's position 0.
  constexpr int64_t offset(const Heads& heads, int64_t slot, int64_t head) const {
    return (slot * heads.key_value + head) * context * heads.size;
  }
};

// Stores each token's keys and values. No two tokens may have the same position in the same slot.
// With `angles`, it begins with Rope, in place.
struct AppendToCache {
  KeyValueCache cache;
  Tensor qkv;  // [N, qkv_width]
  Heads heads;
  Tensor slots;        // [N] int32
  Tensor positions;    // [N] int32
  Tensor copies = {};  // [N] int32, optional: the token goes into so many slots from its own on, for equal prompts
  Tensor angles = {};  // optional, as are the weights
  Tensor q_weight = {};
  Tensor k_weight = {};
  float eps = 0;
  float weight_offset = 0;
  Rows prompts = {};  // optional: of each of these rows, only the last `cache.context` tokens are stored
};

// Each token's queries attend to the last `cache.context` positions of its slot, up to its own, which must have been
// appended already.
struct CachedAttention {
  Tensor out;  // [N, out_width]
  Tensor qkv;  // [N, qkv_width], of which only the queries are read
  Heads heads;
  KeyValueCache cache;
  Tensor slots;         // [N] int32
  Tensor positions;     // [N] int32
  int64_t longest = 0;  // more than any position
  float scale = 0;
  float soft_cap = 0;  // as in Attention
};

// As in transformers, and in this order. Tokens with equal logits are kept or dropped together.
// The defaults draw from the plain softmax.
struct Sampling {
  float temperature = 1;  // divides the logits; 0 takes the first of the largest
  int64_t top_k = 0;      // keeps the k likeliest; 0 for all
  float top_p = 1;        // of those, keeps the fewest likeliest that have this share of their probability
};

// Draws an id from each row of logits, with the noise random_bits(key, places[row]) and no other.
// The plain draw is `{.ids = ids, .logits = logits, .vocab = vocab, .key = key, .places = places}`.
//
// Each token that is kept holds a whole number of tickets, in proportion to its probability. The tickets are numbered
// in the order of the ids, and the noise, as a fraction of 2^64, picks one. Sums of whole numbers have no order.
// Whatever the logits are, the id is below `vocab`; for a row with a NaN, it means nothing.
struct DrawTokens {
  Tensor ids;     // [N] int32
  Tensor logits;  // [N, V], V a multiple of 8 and at least `vocab`; they are only read
  int64_t vocab = 0;
  Sampling sampling = {};
  uint64_t key = 0;
  Tensor places;         // [N] int32: each row's place in its key's sequence
  Tensor row_keys = {};  // [N] int64, optional: the bits of a key for each row, in place of `key`

  // What the likeliest token holds. The sum over 2^25 such tokens still fits 64 bits.
  static constexpr float kMostTickets = 0x1p38F;

  // Bits that rise with the logit, so that the k-th largest can be found a byte at a time; and the way back.
  static constexpr uint32_t rank_of(uint32_t bits) { return (bits >> 31) != 0 ? ~bits : bits | 1U << 31; }
  static constexpr uint32_t bits_of(uint32_t rank) { return (rank >> 31) != 0 ? rank ^ 1U << 31 : ~rank; }
};

// Keeps the id that each sequence has just drawn, and moves the sequence on, so that the next step needs nothing from
// the host. All tensors are int32.
//
// A sequence ends with a stop token, or with the last id that it had left. It then has none left and stays at position
// 0, where further steps cost least, and what they draw is dropped.
struct AdvanceSequences {
  Tensor ids;        // [N]
  Tensor positions;  // [N]: of the id that the next step reads
  Tensor left;       // [N]: the most ids that each may still draw
  Tensor counts;     // [N]: the ids in each row of `drawn`, which must have room for another
  Tensor drawn;      // [N, any]
  Tensor stops;      // a bit for each id of the vocabulary

  static constexpr int32_t kIdsPerWord = 32;
  static constexpr int32_t bit_of(int32_t id) { return static_cast<int32_t>(1U << id % kIdsPerWord); }
};

class Decoding {
 public:
  using Work = std::function<void()>;

  virtual ~Decoding() = default;

  virtual void append_to_cache(const AppendToCache& op) = 0;
  virtual void cached_attention(const CachedAttention& op) = 0;
  virtual void draw_tokens(const DrawTokens& op) = 0;
  virtual void advance_sequences(const AdvanceSequences& op) = 0;

  // Returns what has the effect of `work`, and may cost the host less: a GPU replays a graph. It queues nothing itself.
  // `work` must queue the same operations each time, do nothing else, and have run before.
  virtual Work record(const Work& work) { return work; }
};

}  // namespace trainer
