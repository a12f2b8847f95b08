// Gemma 2 and 3: norms on both ends of each branch, which multiply by 1 + weight; GeGLU; scaled embeddings; and a
// window in some of the layers.
#include <cmath>

#include "model/families/llama.h"

namespace trainer {
namespace {

struct Gemma : Llama {
  static constexpr bool kIsTiedByDefault = true;

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config.erase("hidden_act");
    config.update({{"hidden_activation", "gelu_pytorch_tanh"},
                   {"query_pre_attn_scalar", model.width / model.heads},
                   {"sliding_window", 4096},
                   {"pad_token_id", nullptr}});
  }

 protected:
  // By default the last of each `period` layers has no window.
  static void read_gemma(const HfConfig& config, Defaults defaults, QkNorm qk_norm, int64_t period,
                         TransformerSpec& spec) {
    config.require_off("use_bidirectional_attention", false);
    config.one_of("hidden_activation", "gelu_pytorch_tanh", {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"});
    defaults.kv_heads = 4;
    defaults.head_size = 256;
    defaults.padding_id = 0;
    defaults.tied = kIsTiedByDefault;
    defaults.has_hidden_act = false;
    read_shared(config, defaults, block_with_biases(config, /*has_mlp_bias=*/false), spec);
    read_windows(
        config, config.size_or_off("sliding_window", 4096), [&](int64_t layer) { return (layer + 1) % period != 0; },
        spec);
    for (BlockSpec& block : spec.blocks) {
      block.attention_scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
      block.qk_norm = qk_norm;
    }
    spec.activation = Activation::kGeGlu;
    spec.norm_offset = 1;
    spec.embedding_scale = static_cast<float>(std::sqrt(static_cast<double>(spec.width)));
    spec.rounds_embedding_scale = true;
    spec.names.attention_result_norm = "post_attention_layernorm";
    spec.names.ffn_norm = "pre_feedforward_layernorm";
    spec.names.ffn_result_norm = "post_feedforward_layernorm";
  }
};

}  // namespace

// With soft caps on the scores and the logits.
struct Gemma2 : Gemma {
  static constexpr std::string_view kClassName = "Gemma2ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_gemma(config, {.context = 8192}, QkNorm::kNone, /*period=*/2, spec);
    for (BlockSpec& block : spec.blocks)
      block.soft_cap = static_cast<float>(config.positive_or_off("attn_logit_softcapping", 50));
    spec.logit_cap = static_cast<float>(config.positive_or_off("final_logit_softcapping", 30));
  }
};

// With a norm on each head's queries and keys, and a rope for each kind of layer.
struct Gemma3 : Gemma {
  static constexpr std::string_view kClassName = "Gemma3ForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_gemma(config, {.context = 131072, .rope = std::nullopt}, QkNorm::kEachHead,
               config.size("sliding_window_pattern", 6), spec);
    read_ropes_by_kind(config, config.positive("rope_theta", 1e6), config.positive("rope_local_base_freq", 1e4), spec);
    // transformers has the key, and does not apply it.
    config.require_off("attn_logit_softcapping", nullptr);
    spec.logit_cap = static_cast<float>(config.positive_or_off("final_logit_softcapping", 0));
  }
};

Json gemma3_text_config(const HfConfig& whole) {
  if (!whole.has("text_config")) whole.refuse("text_config is missing");
  const HfConfig text = whole.nested("text_config");
  text.require_off("model_type", "gemma3_text");
  text.require_off("final_logit_softcapping", nullptr);  // which transformers applies only without vision
  // The published files leave out what equals these.
  Json config = {{"model_type", "gemma3_text"}, {"vocab_size", 262208},    {"hidden_size", 2304},
                 {"intermediate_size", 9216},   {"num_hidden_layers", 26}, {"num_attention_heads", 8}};
  config.update(whole.at("text_config"));
  config["architectures"] = Json::array({Gemma3::kClassName});
  config["tie_word_embeddings"] = whole.flag("tie_word_embeddings", Gemma3::kIsTiedByDefault);
  for (const char* key : {"bos_token_id", "eos_token_id", "quantization_config"}) {
    if (whole.has(key)) config[key] = whole.at(key);
  }
  return config;
}

template Family family<Gemma2>();
template Family family<Gemma3>();

}  // namespace trainer
