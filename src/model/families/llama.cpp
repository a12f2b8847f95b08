#include "model/families/llama.h"

#include <cmath>

#include "base/arithmetic.h"

namespace trainer {

void Llama::read(const HfConfig& config, TransformerSpec& spec) {
  read_shared(config, {.context = 2048}, block_with_biases(config, /*has_mlp_bias=*/true), spec);
}

BlockSpec Llama::block_with_biases(const HfConfig& config, bool has_mlp_bias) {
  const bool bias = config.flag("attention_bias", false);
  return {.qkv_bias = bias, .attention_out_bias = bias, .ffn_bias = has_mlp_bias && config.flag("mlp_bias", false)};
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
  if (defaults.rope) {
    block.rope = 0;
    spec.ropes = {read_rope(config, *defaults.rope, spec)};
  }
  spec.blocks.assign(layers, block);
  spec.tied = config.flag("tie_word_embeddings", defaults.tied);
  spec.norm = NormKind::kRms;
  spec.norm_eps = static_cast<float>(config.positive("rms_norm_eps", defaults.norm_eps));
  spec.activation = Activation::kSwiGlu;
  if (defaults.has_hidden_act) config.one_of("hidden_act", "silu", {"silu", "swish"});
  if (config.has("pad_token_id") || (defaults.padding_id && !config.mentions("pad_token_id"))) {
    const Json id = config.has("pad_token_id") ? config.at("pad_token_id") : Json(*defaults.padding_id);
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

void Llama::read_windows(const HfConfig& config, int64_t window, const std::function<bool(int64_t)>& slides,
                         TransformerSpec& spec) {
  std::vector<std::string> kinds;
  if (config.has("layer_types")) {
    kinds = config.list<std::string>(
        "layer_types", spec.layers(), fmt::format("{} or {}", kFullAttention, kSlidingAttention),
        [](const Json& kind) { return kind == kFullAttention || kind == kSlidingAttention; });
  }
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    if (kinds.empty() ? !slides(layer) : kinds[layer] != kSlidingAttention) continue;
    if (window == 0) {
      config.refuse(
          fmt::format("layer_types makes layer {} {}, yet sliding_window is null or use_sliding_window is off", layer,
                      kSlidingAttention));
    }
    spec.blocks[layer].window = window;
  }
}

void Llama::read_qwen_windows(const HfConfig& config, TransformerSpec& spec) {
  const int64_t window = config.flag("use_sliding_window", false) ? config.size_or_off("sliding_window", 4096) : 0;
  const Json first = config.has("max_window_layers") ? config.at("max_window_layers") : Json(28);
  if (window > 0 && !first.is_number_integer())
    config.refuse(fmt::format("max_window_layers must be a whole number, not {}", quote(first)));
  read_windows(
      config, window, [&](int64_t layer) { return window > 0 && first <= layer; }, spec);
}

void Llama::read_ropes_by_kind(const HfConfig& config, double full_theta, double sliding_theta, TransformerSpec& spec) {
  spec.ropes = {read_rope_of_kind(config, kFullAttention, full_theta, spec),
                read_rope_of_kind(config, kSlidingAttention, sliding_theta, spec)};
  for (BlockSpec& block : spec.blocks) block.rope = block.window > 0 ? 1 : 0;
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
