// Granite: Llama with a factor on the embeddings, the scores, each branch and the logits.
#include <cmath>

#include "model/families/llama.h"

namespace trainer {

struct Granite : Llama {
  static constexpr std::string_view kClassName = "GraniteForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    Llama::read(config, spec);
    read_factors(config, spec);
  }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config["attention_multiplier"] = std::sqrt(static_cast<double>(model.heads) / static_cast<double>(model.width));
  }

 protected:
  static void read_factors(const HfConfig& config, TransformerSpec& spec) {
    for (BlockSpec& block : spec.blocks)
      block.attention_scale = static_cast<float>(config.positive("attention_multiplier", 1));
    spec.embedding_scale = static_cast<float>(config.positive("embedding_multiplier", 1));
    spec.branch_scale = static_cast<float>(config.positive("residual_multiplier", 1));
    spec.logit_scale = static_cast<float>(1 / config.positive("logits_scaling", 1));
  }
};

// Those models of Granite 4 that have neither Mamba layers nor experts. Their MLP is the class's shared expert.
struct Granite4 : Granite {
  static constexpr std::string_view kClassName = "GraniteMoeHybridForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    const bool turns = config.has("position_embedding_type") &&
                       config.one_of("position_embedding_type", {}, {"rope", "nope"}) == "rope";
    read_shared(config, {.context = 2048, .rope = turns ? std::optional(RopeRules{}) : std::nullopt},
                block_with_biases(config, /*has_mlp_bias=*/false), spec);
    config.list<std::string>("layer_types", spec.layers(), "attention (Mamba is not supported)",
                             [](const Json& kind) { return kind == "attention" || kind == kFullAttention; });
    if (!config.has("num_local_experts"))
      config.refuse("num_local_experts is left out, so it is 8, which is not supported");
    config.require_off("num_local_experts", 0);
    read_factors(config, spec);
    spec.ffn_width = config.size("shared_intermediate_size", 1024);
    spec.names.ffn_in = {"shared_mlp.input_linear"};
    spec.names.ffn_out = "shared_mlp.output_linear";
  }

  static void write(const NewModel& model, Json& config) {
    Granite::write(model, config);
    config.update({{"layer_types", std::vector<std::string>(model.layers, "attention")},
                   {"position_embedding_type", "rope"},
                   {"shared_intermediate_size", config["intermediate_size"]},
                   {"num_local_experts", 0},
                   {"num_experts_per_tok", 0},
                   {"mamba_n_heads", 1}});  // transformers wants it to divide the width, used or not
  }
};

template Family family<Granite>();
template Family family<Granite4>();

}  // namespace trainer
