// Llama, and what the families that descend from it share: rotary positions, RMS norm, SwiGLU and the modules' names.
#pragma once

#include "model/families/plug_in.h"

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
  };

  // Every block is like `block`, with the usual scale of attention.
  static void read_shared(const HfConfig& config, const Defaults& defaults, BlockSpec block, TransformerSpec& spec);
  // As Qwen's configs ask for them: in `layer_types`, or else from `max_window_layers` on.
  static void refuse_sliding_layers(const HfConfig& config, int64_t layers);
};

}  // namespace trainer
