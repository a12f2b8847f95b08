// Qwen3: Llama with a norm on each head's queries and keys.
#include "model/families/llama.h"

namespace trainer {

struct Qwen3 : Llama {
  static constexpr std::string_view kClassName = "Qwen3ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    const bool bias = config.flag("attention_bias", false);
    read_shared(config, {.context = 32768, .kv_heads = 32, .head_size = 128},
                {.qk_norm = true, .qkv_bias = bias, .attention_out_bias = bias}, spec);
    refuse_sliding_layers(config, spec.layers());
  }
};

template Family family<Qwen3>();

}  // namespace trainer
