// OLMo 2 and 3: a norm on each branch's result and none on its input, and one on the queries and keys of all heads.
#include "model/families/llama.h"

namespace trainer {

struct Olmo2 : Llama {
  static constexpr std::string_view kClassName = "Olmo2ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) { read_olmo(config, RopeRules{}, spec); }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config["pad_token_id"] = nullptr;
  }

 protected:
  static void read_olmo(const HfConfig& config, const std::optional<RopeRules>& rope, TransformerSpec& spec) {
    BlockSpec block = block_with_biases(config, /*has_mlp_bias=*/false);
    block.qk_norm = QkNorm::kAllHeads;
    read_shared(config, {.context = 2048, .norm_eps = 1e-5, .rope = rope, .padding_id = 1}, block, spec);
    spec.names.attention_norm = spec.names.ffn_norm = "";
    spec.names.attention_result_norm = "post_attention_layernorm";
    spec.names.ffn_result_norm = "post_feedforward_layernorm";
  }
};

// With a window in three layers of four, whose rope is not scaled.
struct Olmo3 : Olmo2 {
  static constexpr std::string_view kClassName = "Olmo3ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    constexpr double kTheta = 500000;
    read_olmo(config, std::nullopt, spec);
    read_windows(
        config, config.size_or_off("sliding_window", 4096), [](int64_t layer) { return layer % 4 != 3; }, spec);
    const double theta = config.positive("rope_theta", kTheta);
    // Version 4 gives it to all layers, and version 5 only to the full ones.
    if (theta != kTheta && !config.has("rope_parameters"))
      config.refuse("another rope_theta than 500000 must be given in rope_parameters, for each kind of layer");
    read_ropes_by_kind(config, theta, kTheta, spec);
  }

  static void write(const NewModel& model, Json& config) {
    Olmo2::write(model, config);
    config.erase("rope_theta");
    for (const char* kind : {kFullAttention, kSlidingAttention})
      config["rope_parameters"][kind] = {{"rope_type", "default"}, {"rope_theta", model.rope_theta}};
  }
};

template Family family<Olmo2>();
template Family family<Olmo3>();

}  // namespace trainer
