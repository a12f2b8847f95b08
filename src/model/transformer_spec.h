// What a transformer computes. The families differ only in these values.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "kernels/operations.h"

namespace trainer {

// How the queries and keys of some blocks are turned by their position.
struct RopeSpec {
  std::vector<double> frequencies;  // in radians a position, for each pair of the elements that turn
  double amplitude = 1;             // of the cosines and sines
  // LongRoPE's, for rows that may be longer than the original context.
  std::vector<double> long_frequencies = {};
  // What a scaling was made from, and where config.json has it, as a JSON pointer. Both numbers may follow from the
  // model's context, and must stay when that is lengthened. They are 0 where they cannot.
  double original_context = 0;
  double factor = 0;
  std::string section = {};

  int64_t width() const { return 2 * std::ssize(frequencies); }
};

// How the names of a text model begin inside one with vision, in place of "model.". We save it alone, without this.
inline constexpr std::string_view kBesideVision = "model.language_model.";

// The names of a family's modules in Hugging Face's files.
struct ModuleNames {
  std::string embedding;
  std::string positions = {};  // where they are learned
  std::string final_norm;
  std::string head = "lm_head";
  std::string blocks;            // a block's modules are named "BLOCKS.NUMBER.MODULE"
  std::string attention_norm;    // of the branch's input; this and `ffn_norm` are empty in a family without
  std::vector<std::string> qkv;  // one fused module, or three
  std::string q_norm = {};
  std::string k_norm = {};
  std::string attention_out;
  std::string ffn_norm;
  std::vector<std::string> ffn_in;  // one module, or gate and up
  std::string ffn_out;
  std::string attention_result_norm = {};  // where a branch's result is normalised before it joins the stream
  std::string ffn_result_norm = {};
  bool are_transposed = false;  // whether the files hold a block's matrices as [inputs, outputs]
};

// Whether queries and keys are normalised, and over what.
enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };

// A mixture of experts, which some blocks have in place of the dense MLP.
struct ExpertsSpec {
  static constexpr int64_t kMost = 4096;

  int64_t count = 0;
  int64_t active = 0;       // that each token chooses
  int64_t width = 0;        // an expert's hidden units
  bool normalises = false;  // as in Route
  double balance = 0;       // the weight of the balancing loss; see ExpertBalance
  // Within a block, expert N's modules are named "PREFIX.N.MODULE".
  std::string router = "mlp.gate";
  std::string prefix = "mlp.experts";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";

  // Of a module's or a tensor's whole name.
  bool is_of_an_expert(const std::string& name) const { return name.find("." + prefix + ".") != std::string::npos; }
  // The share of the tokens that such a module sees.
  double share_of(const std::string& name) const {
    return is_of_an_expert(name) ? static_cast<double>(active) / static_cast<double>(count) : 1;
  }
};

// What may differ from block to block. Sizes may not, because blocks share the memory of their activations.
struct BlockSpec {
  float attention_scale = 0;
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool ffn_bias = false;
  int64_t window = 0;  // this and the next are as in Attention
  float soft_cap = 0;
  std::optional<size_t> rope = {};  // which of the model's it has
  bool has_experts = false;
};

// The blocks' frozen matrices are kept in NF4.
struct Quantization {
  bool is_saved = false;                  // whether the model's files hold them so already
  std::vector<std::string> skipped = {};  // the modules that such files leave as they were
};

struct TransformerSpec {
  std::string family;  // only to be shown
  int64_t width = 0;
  int64_t ffn_width = 0;
  int64_t vocab = 0;
  int64_t new_tokens = 0;  // the last of the vocabulary, by which it exceeds that of the model that is loaded
  int64_t context = 0;
  Heads heads;
  bool tied = false;  // whether the head is the embedding table

  NormKind norm = NormKind::kLayer;
  float norm_eps = 0;
  float norm_offset = 0;  // a norm multiplies by this plus its weight
  Activation activation = Activation::kGelu;
  std::vector<RopeSpec> ropes;
  std::optional<int32_t> padding_id;  // looking this token up gives no gradient, as with nn.Embedding's padding_idx
  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the type of the activations
  float branch_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;  // above 0, a soft cap on the scaled logits
  std::vector<BlockSpec> blocks;
  std::optional<ExpertsSpec> experts;  // if any block has them
  ModuleNames names;
  std::optional<Quantization> quantization;
  bool is_beside_vision = false;  // whether its files also hold a model of images, which is left out

  std::string config_json;  // what a checkpoint's config.json holds

  int64_t layers() const { return std::ssize(blocks); }
  int64_t layers_with_experts() const { return std::ranges::count(blocks, true, &BlockSpec::has_experts); }
  bool learns_positions() const { return !names.positions.empty(); }
  bool norms_results() const { return !names.attention_result_norm.empty(); }
};

}  // namespace trainer
