// What a transformer computes. The families differ only in these values, and in the names of their tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/operations.h"

namespace trainer {

struct Rope {
  enum class Scaling : uint8_t { kNone, kLinear, kLlama3 };

  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  double low_frequency_factor = 0;  // this and the next two are for Llama 3 scaling
  double high_frequency_factor = 0;
  double original_context = 0;
};

// What the backward pass makes again, rather than keep it from the forward pass. It changes no number.
enum class Recompute : uint8_t { kNone, kActivations, kBlocks };

struct Architecture {
  std::string family;
  int64_t layers = 0;
  int64_t width = 0;
  int64_t ffn_width = 0;
  int64_t vocab = 0;
  int64_t context = 0;
  Heads heads;
  bool tied = false;  // whether the head is the embedding table

  NormKind norm = NormKind::kLayer;
  float norm_eps = 0;
  Activation activation = Activation::kGelu;
  std::optional<Rope> rope;  // without it, positions are learned
  bool qk_norm = false;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool ffn_bias = false;
  bool scale_by_head_size = true;
  bool scale_by_layer = false;
  std::optional<int32_t> padding_id;  // looking this token up gives no gradient, as with nn.Embedding's padding_idx

  std::string config_json;  // what a checkpoint's config.json holds

  // The heads and the MLP that each has when so many ranks split the model.
  Architecture part(int ranks) const;
  // Parts of an MLP are padded to it with units whose weights are zero, get no gradient, and are never saved.
  static int64_t ffn_multiple(int ranks) { return ranks > 1 ? 8 : 1; }
  int64_t ffn_in_width() const { return activation == Activation::kSwiGlu ? 2 * ffn_width : ffn_width; }
  float attention_scale(int64_t layer) const;
  // Forward and backward, with attention counted as causal.
  double flops_per_token(int64_t seq_len) const;
  // Rotate::angles for the first `positions`.
  std::vector<float> rotary_angles(int64_t positions) const;
};

}  // namespace trainer
