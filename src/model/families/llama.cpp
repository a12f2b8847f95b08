#include "model/families/llama.h"

#include <cmath>

#include "base/arithmetic.h"

namespace trainer {
namespace {

RopeSpec read_rope(const HfConfig& config, int64_t context) {
  RopeSpec rope{.theta = config.positive("rope_theta", 10000)};
  config.require_off("partial_rotary_factor", 1);
  // Version 5 writes everything into rope_parameters, but lets version 4's rope_scaling win unless it is empty.
  const char* key =
      config.has("rope_scaling") && !config.at("rope_scaling").empty() ? "rope_scaling" : "rope_parameters";
  if (!config.has(key)) return rope;
  const HfConfig scaling = config.nested(key);
  scaling.require_off("partial_rotary_factor", 1);
  rope.theta = scaling.positive("rope_theta", rope.theta);
  const std::string type =
      scaling.one_of(scaling.has("rope_type") ? "rope_type" : "type", "default", {"default", "linear", "llama3"});
  if (type == "default") return rope;
  rope.scaling = type == "linear" ? RopeSpec::Scaling::kLinear : RopeSpec::Scaling::kLlama3;
  rope.factor = scaling.positive("factor");
  if (type == "llama3") {
    constexpr const char* kOriginal = "original_max_position_embeddings";
    rope.low_frequency_factor = scaling.positive("low_freq_factor");
    rope.high_frequency_factor = scaling.positive("high_freq_factor");
    rope.original_context = config.positive(kOriginal, scaling.positive(kOriginal, context));
    if (rope.high_frequency_factor <= rope.low_frequency_factor) {
      scaling.refuse("high_freq_factor must be above low_freq_factor");
    }
  }
  return rope;
}

}  // namespace

void Llama::read(const HfConfig& config, TransformerSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_shared(config, {.context = 2048},
              {.qkv_bias = bias, .attention_out_bias = bias, .ffn_bias = config.flag("mlp_bias", false)}, spec);
}

void Llama::read_shared(const HfConfig& config, const Defaults& defaults, BlockSpec block, TransformerSpec& spec) {
  const int64_t layers = config.layers("num_hidden_layers");
  spec.width = config.size("hidden_size");
  spec.ffn_width = config.size("intermediate_size");
  spec.context = config.size("max_position_embeddings", defaults.context);
  Heads& heads = spec.heads;
  heads.query = config.size("num_attention_heads");
  // A null stands for the query heads in every family.
  const bool is_left_out = !config.mentions("num_key_value_heads");
  heads.key_value =
      config.size("num_key_value_heads", is_left_out ? defaults.kv_heads.value_or(heads.query) : heads.query);
  heads.size = config.size("head_dim", defaults.head_size.value_or(spec.width / heads.query));
  if (heads.query % heads.key_value != 0)
    config.refuse(fmt::format("{} heads cannot share {} key-value heads evenly", heads.query, heads.key_value));
  if (heads.size % 2 != 0 || heads.size == 0)
    config.refuse(fmt::format("rotary positions need an even head size, not {}", heads.size));
  block.attention_scale = static_cast<float>(1 / std::sqrt(static_cast<double>(heads.size)));
  spec.blocks.assign(layers, block);
  spec.tied = config.flag("tie_word_embeddings", kIsTiedByDefault);
  spec.norm = NormKind::kRms;
  spec.norm_eps = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  spec.activation = Activation::kSwiGlu;
  config.one_of("hidden_act", "silu", {"silu", "swish"});
  spec.rope = read_rope(config, spec.context);
  if (config.has("pad_token_id")) {
    const Json& id = config.at("pad_token_id");
    if (!id.is_number_integer() || id >= spec.vocab || id < -spec.vocab)
      config.refuse(fmt::format("pad_token_id {} is outside the vocabulary", quote(id)));
    spec.padding_id = (id.get<int64_t>() + spec.vocab) % spec.vocab;  // below 0 it counts from the end
  }
  spec.names = {.embedding = "model.embed_tokens",
                .final_norm = "model.norm",
                .blocks = "model.layers",
                .attention_norm = "input_layernorm",
                .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                .q_norm = "self_attn.q_norm",
                .k_norm = "self_attn.k_norm",
                .attention_out = "self_attn.o_proj",
                .ffn_norm = "post_attention_layernorm",
                .ffn_in = {"mlp.gate_proj", "mlp.up_proj"},
                .ffn_out = "mlp.down_proj"};
}

void Llama::refuse_sliding_layers(const HfConfig& config, int64_t layers) {
  if (config.has("layer_types")) {
    config.require_off("layer_types", std::vector<std::string>(layers, "full_attention"));
    return;
  }
  const bool no_window = config.mentions("sliding_window") && !config.has("sliding_window");
  const Json first_sliding_layer = config.has("max_window_layers") ? config.at("max_window_layers") : Json(28);
  if (!no_window && first_sliding_layer < layers) config.require_off("use_sliding_window", false);
}

void Llama::write(const NewModel& model, Json& config) {
  if (model.heads % model.kv_heads != 0) throw InputError("model.kv_heads: must divide model.heads, {}", model.heads);
  config.update({{"num_hidden_layers", model.layers},
                 {"hidden_size", model.width},
                 {"num_attention_heads", model.heads},
                 {"num_key_value_heads", model.kv_heads},
                 {"head_dim", model.width / model.heads},
                 {"intermediate_size", model.ffn_width.value_or(round_up(ceil_div(8 * model.width, 3), 64))},
                 {"max_position_embeddings", model.context},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", 1e-6},
                 {"rope_theta", model.rope_theta}});
}

template Family family<Llama>();

}  // namespace trainer
