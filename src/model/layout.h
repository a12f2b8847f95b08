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
  int bucket = 0;  // of its matrices
};

struct TransformerLayout {
  TransformerLayout(const Architecture& model, int64_t granule);

  ParameterTable table;
  Slot embedding, positions;
  std::vector<BlockSlots> blocks;
  LayerSlots final_norm;
  Slot head;  // the embedding's slot again, if they are tied
  std::optional<int> head_bucket;
  int embedding_bucket = 0;
  int vector_bucket = 0;  // all norms and biases: they are small, and the only ones without weight decay
};

// Tied and padded weights do not count.
int64_t count_parameters(const Architecture& model);

}  // namespace trainer
