// Qwen3-MoE: Qwen3 with experts, which have a width of their own. Some blocks may keep the dense MLP.
#include "model/families/with_experts.h"

namespace trainer {

struct Qwen3Moe : WithExperts {
  static constexpr std::string_view kClassName = "Qwen3MoeForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    BlockSpec block = block_with_biases(config, /*has_mlp_bias=*/false);
    block.qk_norm = QkNorm::kEachHead;
    read_shared(config, {.context = 32768, .kv_heads = 4}, block, spec);
    if (config.flag("use_sliding_window", false)) give_window(config.size_or_off("sliding_window", 4096), spec);
    constexpr int64_t kExperts = 128;
    if (count_experts(config, kExperts) == 0) return;
    read_experts(config,
                 {.count = kExperts,
                  .active = 8,
                  .width = config.size("moe_intermediate_size", 768),
                  .normalises = config.flag("norm_topk_prob", false),
                  .balance = 0.001},
                 spec);
    keep_dense_blocks(config, spec);
  }

  static void write(const NewModel& model, Json& config) {
    WithExperts::write(model, config);
    const int64_t width = config["intermediate_size"];
    config.update({{"num_experts", model.experts},
                   {"moe_intermediate_size", width},
                   {"intermediate_size", width * model.active_experts},
                   {"norm_topk_prob", true}});
  }

 private:
  static void keep_dense_blocks(const HfConfig& config, TransformerSpec& spec) {
    const int64_t step = config.size("decoder_sparse_step", 1);
    const Json dense = config.has("mlp_only_layers") ? config.at("mlp_only_layers") : Json::array();
    if (!dense.is_array() || !std::ranges::all_of(dense, &Json::is_number_integer))
      config.refuse(fmt::format("mlp_only_layers must be a list of layers' numbers, not {}", quote(dense)));
    for (int64_t layer = 0; layer < spec.layers(); ++layer)
      spec.blocks[layer].has_experts = (layer + 1) % step == 0 && std::count(dense.begin(), dense.end(), layer) == 0;
    if (spec.layers_with_experts() == 0) spec.experts.reset();
  }
};

template Family family<Qwen3Moe>();

}  // namespace trainer
