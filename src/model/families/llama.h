// Llama, and what the families that descend from it share: rotary positions, RMS norm, SwiGLU and the modules' names.
#pragma once

#include <functional>

#include "model/families/plug_in.h"
#include "model/families/rope.h"

namespace trainer {

struct Llama {
  static constexpr std::string_view kClassName = "LlamaForCausalLM";
  static constexpr bool kIsRotary = true;
  static constexpr bool kIsTiedByDefault = false;

  static void read(const HfConfig& config, TransformerSpec& spec);
  static void write(const NewModel& model, Json& config);

 protected:
  // What a family takes a key that is left out to be.
  struct Defaults {
    int64_t context = 0;
    std::optional<int64_t> kv_heads = {};   // else as many as there are query heads
    std::optional<int64_t> head_size = {};  // else the heads' share of the width
    double norm_eps = 1e-6;
    std::optional<RopeRules> rope = RopeRules{};  // without them, the family reads its ropes itself
    std::optional<int64_t> padding_id = {};
    bool tied = false;
    bool has_hidden_act = true;  // else the family reads its activation itself
  };

  // Every block is like `block`, with the usual scale of attention.
  static void read_shared(const HfConfig& config, const Defaults& defaults, BlockSpec block, TransformerSpec& spec);
  // With the biases that `attention_bias` and, if the family has that key, `mlp_bias` ask for.
  static BlockSpec block_with_biases(const HfConfig& config, bool has_mlp_bias);

  // Gives `window` to the blocks that `layer_types` names, or without that key to those for which `slides` holds.
  static void read_windows(const HfConfig& config, int64_t window, const std::function<bool(int64_t layer)>& slides,
                           TransformerSpec& spec);
  // As Qwen's configs ask for them: from `max_window_layers` on.
  static void read_qwen_windows(const HfConfig& config, TransformerSpec& spec);
  // One for the blocks with a window, and one for the others.
  static void read_ropes_by_kind(const HfConfig& config, double full_theta, double sliding_theta,
                                 TransformerSpec& spec);
};

}  // namespace trainer
