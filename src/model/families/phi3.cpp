// Phi-3 and 4: Llama with one module for queries, keys and values, and one for gate and up. Only a part of a head may
// turn.
#include "model/families/llama.h"

namespace trainer {

struct Phi3 : Llama {
  static constexpr std::string_view kClassName = "Phi3ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(config, {.context = 4096, .norm_eps = 1e-5, .rope = RopeRules{.is_phi = true}, .padding_id = 32000},
                BlockSpec{}, spec);
    for (BlockSpec& block : spec.blocks) block.window = config.size_or_off("sliding_window", 0);
    spec.names.qkv = {"self_attn.qkv_proj"};
    spec.names.ffn_in = {"mlp.gate_up_proj"};
  }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config.update({{"original_max_position_embeddings", model.context},
                   {"resid_pdrop", model.dropout},
                   {"embd_pdrop", model.dropout},
                   {"pad_token_id", nullptr}});
  }
};

template Family family<Phi3>();

}  // namespace trainer
