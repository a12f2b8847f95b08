// Qwen3: Llama with a norm on each head's queries and keys.
#include "model/families/llama.h"

namespace trainer {

struct Qwen3 : Llama {
  static constexpr std::string_view kClassName = "Qwen3ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    BlockSpec block = block_with_biases(config, /*has_mlp_bias=*/false);
    block.qk_norm = QkNorm::kEachHead;
    read_shared(config, {.context = 32768, .kv_heads = 32, .head_size = 128}, block, spec);
    read_qwen_windows(config, spec);
  }
};

template Family family<Qwen3>();

}  // namespace trainer
