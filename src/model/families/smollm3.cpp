// SmolLM3: Llama in which some layers, by default every fourth, have no positions.
#include "model/families/llama.h"

namespace trainer {

struct SmolLm3 : Llama {
  static constexpr std::string_view kClassName = "SmolLM3ForCausalLM";
  static constexpr bool kIsTiedByDefault = true;

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(
        config,
        {.context = 32768, .kv_heads = 4, .rope = RopeRules{2e6}, .padding_id = 128004, .tied = kIsTiedByDefault},
        block_with_biases(config, /*has_mlp_bias=*/true), spec);
    // Against its name, the list has a 1 for each layer that turns.
    std::vector<int64_t> turns;
    if (config.has("no_rope_layers")) {
      turns = config.list<int64_t>("no_rope_layers", spec.layers(), "0 or 1",
                                   [](const Json& each) { return each == 0 || each == 1; });
    }
    for (int64_t layer = 0; layer < spec.layers(); ++layer) {
      if (turns.empty() ? (layer + 1) % config.size("no_rope_layer_interval", 4) == 0 : turns[layer] == 0)
        spec.blocks[layer].rope.reset();
    }
    const int64_t window = config.flag("use_sliding_window", false) ? config.size_or_off("sliding_window", 0) : 0;
    read_windows(
        config, window, [&](int64_t layer) { return window > 0 && !spec.blocks[layer].rope; }, spec);
  }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config["pad_token_id"] = nullptr;
  }
};

template Family family<SmolLm3>();

}  // namespace trainer
