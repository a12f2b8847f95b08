// A transformer's parameters: their places in the table, and their Hugging Face names.
#pragma once

#include "model/architecture.h"
#include "model/parameters.h"

namespace trainer {

// Of a linear layer or a norm.
struct LayerSlots {
  Slot weight;
  Slot bias;
};

struct BlockSlots {
  LayerSlots attention_norm, qkv, attention_out;
  Slot q_norm, k_norm;
  LayerSlots ffn_norm, ffn_in, ffn_out;
};

struct TransformerLayout {
  // For a replica of so many ranks.
  explicit TransformerLayout(const Architecture& model, int64_t granule = 1, int ranks = 1, bool splits_tokens = false);

  // Its buckets are the head if it is not tied, the matrices of each block from last to first, and then the rest.
  ParameterTable table;
  Slot embedding, positions;
  std::vector<BlockSlots> blocks;
  LayerSlots final_norm;
  Slot head;  // the embedding's slot again, if they are tied
};

}  // namespace trainer
