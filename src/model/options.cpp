#include "model/options.h"

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/pointer_file.h"
#include "base/url.h"
#include "model/hf_config.h"

namespace trainer {
namespace {

void read_shape(Section& model, ModelOptions& options) {
  options.type = model.choice("type", "", {"gpt2", "llama", "qwen2", "qwen3", "mlp"}, "The family of a new model.");
  if (options.type == "mlp") {
    options.mlp = MlpShape::read(model);
    return;
  }
  options.layers = model.required<int64_t>("layers", "Blocks of a new model.", {.low = 1, .high = 4096});
  options.width = model.required<int64_t>("width", "The size of a token's vector.", kSize);
  options.heads = model.required<int64_t>("heads", "Attention heads. They divide the width.", kSize);
  options.kv_heads =
      model.nullable<int64_t>("kv_heads", "Key-value heads; by default `heads`, as GPT-2 must have.", kSize);
  options.ffn_width = model.nullable<int64_t>(
      "ffn_width", "By default 4 x width for GPT-2, else 8/3 x width rounded up to a multiple of 64.", kSize);
  options.vocab = model.nullable<int64_t>("vocab", "By default the tokenizer's.", kSize);
  options.context = model.nullable<int64_t>("context", "The most positions; by default `data.seq_len`.", kSize);
  options.tie_embeddings =
      model.nullable<bool>("tie_embeddings", "Whether the head is the embedding table; by default only for GPT-2.");
  if (options.type != "gpt2") {
    options.rope_theta =
        model.get("rope_theta", 10000.0, "The base of the rotary frequencies. Not for GPT-2.", kPositive);
  }
}

// A new model is described as transformers would describe it, so that new and loaded ones take the same path.
Json new_hf_config(const ModelOptions& options, const DataShape& data) {
  const bool gpt2 = options.type == "gpt2";
  const int64_t kv_heads = options.kv_heads.value_or(options.heads);
  if (!options.vocab && !data.vocab) {
    throw InputError("model.vocab is missing. The data is token ids, so no tokenizer gives it.");
  }
  if (options.width % options.heads != 0) {
    throw InputError("model.heads: {} heads do not divide model.width, {}", options.heads, options.width);
  }
  if (gpt2 ? kv_heads != options.heads : options.heads % kv_heads != 0) {
    throw InputError("model.kv_heads: must {} model.heads, {}", gpt2 ? "for GPT-2 equal" : "divide", options.heads);
  }
  const Json end_token = data.end_token ? Json(*data.end_token) : Json();
  const int64_t context = options.context.value_or(data.seq_len);
  Json config = {{"model_type", options.type},
                 {"vocab_size", options.vocab ? *options.vocab : *data.vocab},
                 {"tie_word_embeddings", options.tie_embeddings.value_or(gpt2)},
                 {"bos_token_id", end_token},
                 {"eos_token_id", end_token}};
  if (gpt2) {
    config.update({{"architectures", {"GPT2LMHeadModel"}},
                   {"n_layer", options.layers},
                   {"n_embd", options.width},
                   {"n_head", options.heads},
                   {"n_inner", options.ffn_width.value_or(4 * options.width)},
                   {"n_positions", context},
                   {"activation_function", "gelu_new"},
                   {"layer_norm_epsilon", 1e-5},
                   {"attn_pdrop", 0.0},
                   {"embd_pdrop", options.dropout},
                   {"resid_pdrop", options.dropout}});
    return config;
  }
  const std::string name = options.type == "llama" ? "Llama" : options.type == "qwen2" ? "Qwen2" : "Qwen3";
  config.update({{"architectures", {name + "ForCausalLM"}},
                 {"num_hidden_layers", options.layers},
                 {"hidden_size", options.width},
                 {"num_attention_heads", options.heads},
                 {"num_key_value_heads", kv_heads},
                 {"head_dim", options.width / options.heads},
                 {"intermediate_size", options.ffn_width.value_or(round_up(ceil_div(8 * options.width, 3), 64))},
                 {"max_position_embeddings", context},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", 1e-6},
                 {"rope_theta", options.rope_theta}});
  return config;
}

Architecture load_architecture(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (!fs::exists(path)) {
    const bool is_run = fs::exists(folder / "latest");
    throw InputError("model.from: {} is not a folder with a config.json; {}", folder.string(),
                     is_run ? fmt::format("did you mean {}?", (folder / "latest").string())
                            : "a model from a hub must be downloaded first");
  }
  return parse_hf_config(read_json(path), path.string());
}

}  // namespace

ModelOptions read_model_options(Section model, const std::optional<fs::path>& checkpoint) {
  ModelOptions options;
  options.from = model.nullable<std::string>(
      "from",
      "A Hugging Face folder or a checkpoint. Leave out the keys that describe a new model: `type`, and its sizes.");
  if (options.from) options.from = follow_pointer(local_path("model.from", *options.from));
  if (std::error_code absent; options.from && checkpoint && !fs::exists(*options.from / "config.json", absent))
    options.lost = std::exchange(options.from, checkpoint);
  if (!options.from) {
    read_shape(model, options);
  } else if (model.has("type")) {
    model.refuse("type", "a model is either loaded with model.from or described by its type and sizes, not both");
  } else {
    options.mlp = MlpShape::load(*options.from);
  }
  if (options.mlp) return options;
  options.dropout = model.get(
      "dropout", 0.0, "On embeddings and residual branches. A loaded model's rates are not used.", kZeroToBelowOne);
  const std::string recompute =
      model.choice("recompute", "none", {"none", "activations", "blocks"},
                   "What is made again rather than kept: the results of norms and activation functions, or all but "
                   "each block's input. It changes no number.");
  if (recompute != "none") options.recompute = recompute == "blocks" ? Recompute::kBlocks : Recompute::kActivations;
  return options;
}

Architecture choose_architecture(const ModelOptions& options, const DataShape& data) {
  Architecture model =
      options.from ? load_architecture(*options.from) : parse_hf_config(new_hf_config(options, data), "model");
  if (data.seq_len > model.context && (!model.rope || !options.from)) {
    throw InputError("data.seq_len: {} is more than the model's context of {} positions", data.seq_len, model.context);
  }
  return model;
}

}  // namespace trainer
