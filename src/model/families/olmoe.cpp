// OLMoE: Llama with experts, and with OLMo 2's norm on the queries and keys of all heads.
#include "model/families/with_experts.h"

namespace trainer {

struct Olmoe : WithExperts {
  static constexpr std::string_view kClassName = "OlmoeForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    BlockSpec block = block_with_biases(config, /*has_mlp_bias=*/false);
    block.qk_norm = QkNorm::kAllHeads;
    read_shared(config, {.context = 4096, .norm_eps = 1e-5, .padding_id = 1}, block, spec);
    config.require_off("clip_qkv", nullptr);
    // transformers obeys it with some of its kernels of attention, and not with others.
    config.require_off("sliding_window", nullptr);
    read_experts(config,
                 {.count = 64,
                  .active = 8,
                  .width = spec.ffn_width,
                  .normalises = config.flag("norm_topk_prob", false),
                  .balance = 0.01},
                 spec);
  }

  static void write(const NewModel& model, Json& config) {
    WithExperts::write(model, config);
    config.update({{"num_experts", model.experts}, {"pad_token_id", nullptr}});
  }
};

template Family family<Olmoe>();

}  // namespace trainer
