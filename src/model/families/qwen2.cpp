// Qwen2 and 2.5: Llama with biases on queries, keys and values.
#include "model/families/llama.h"

namespace trainer {

struct Qwen2 : Llama {
  static constexpr std::string_view kClassName = "Qwen2ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(config, {.context = 32768, .kv_heads = 32}, {.qkv_bias = true}, spec);
    read_qwen_windows(config, spec);
  }
};

template Family family<Qwen2>();

}  // namespace trainer
