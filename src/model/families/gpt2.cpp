// GPT-2: learned positions, layer norm, GELU, and biases throughout.
#include <cmath>

#include "model/families/plug_in.h"

namespace trainer {

struct Gpt2 {
  static constexpr std::string_view kClassName = "GPT2LMHeadModel";
  static constexpr bool kIsRotary = false;
  static constexpr bool kIsTiedByDefault = true;

  static void read(const HfConfig& config, TransformerSpec& spec) {
    const int64_t layers = config.layers("n_layer");
    spec.width = config.size("n_embd");
    spec.ffn_width = config.size("n_inner", 4 * spec.width);
    spec.context = config.size("n_positions");
    const int64_t heads = config.size("n_head");
    if (spec.width % heads != 0) config.refuse(fmt::format("{} heads do not divide the width {}", heads, spec.width));
    spec.heads = {heads, heads, spec.width / heads};
    spec.tied = config.flag("tie_word_embeddings", kIsTiedByDefault);
    spec.norm_eps = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
    const double scale =
        config.flag("scale_attn_weights", true) ? 1 / std::sqrt(static_cast<double>(spec.heads.size)) : 1;
    const bool scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);
    for (int64_t depth = 1; depth <= layers; ++depth) {
      spec.blocks.push_back(
          {.attention_scale = static_cast<float>(scales_by_layer ? scale / static_cast<double>(depth) : scale),
           .qkv_bias = true,
           .attention_out_bias = true,
           .ffn_bias = true});
    }
    config.one_of("activation_function", "gelu_new", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
    config.require_off("add_cross_attention", false);
    spec.names = {.embedding = "transformer.wte",
                  .positions = "transformer.wpe",
                  .final_norm = "transformer.ln_f",
                  .blocks = "transformer.h",
                  .attention_norm = "ln_1",
                  .qkv = {"attn.c_attn"},
                  .attention_out = "attn.c_proj",
                  .ffn_norm = "ln_2",
                  .ffn_in = {"mlp.c_fc"},
                  .ffn_out = "mlp.c_proj",
                  .are_transposed = true};
  }

  static void write(const NewModel& model, Json& config) {
    if (model.kv_heads != model.heads)
      throw InputError("model.kv_heads: must for GPT-2 equal model.heads, {}", model.heads);
    config.update({{"n_layer", model.layers},
                   {"n_embd", model.width},
                   {"n_head", model.heads},
                   {"n_inner", model.ffn_width.value_or(4 * model.width)},
                   {"n_positions", model.context},
                   {"activation_function", "gelu_new"},
                   {"layer_norm_epsilon", 1e-5},
                   {"attn_pdrop", 0.0},
                   {"embd_pdrop", model.dropout},
                   {"resid_pdrop", model.dropout}});
  }
};

template Family family<Gpt2>();

}  // namespace trainer
