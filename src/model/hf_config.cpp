#include "model/hf_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/options.h"
#include "base/text.h"

namespace trainer {
namespace {

// Unlike our own config, this one holds many keys that do not concern us, and null means "not set".
// The fallbacks below are those of transformers' config classes.
class Settings {
 public:
  Settings(const Json& json, std::string origin) : json_(json), origin_(std::move(origin)) {
    if (!json_.is_object()) throw InputError("{}: expected a JSON object", origin_);
  }

  bool mentions(const char* key) const { return json_.contains(key); }
  bool has(const char* key) const { return mentions(key) && !json_[key].is_null(); }
  const Json& at(const char* key) const { return json_[key]; }
  Settings nested(const char* key) const { return {at(key), fmt::format("{}: {}", origin_, key)}; }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}) const {
    return read(key, fallback, "a whole number, " + kSize.describe(),
                [](const Json& value) { return value.is_number_integer() && kSize.contains(value.get<double>()); });
  }
  double positive(const char* key, std::optional<double> fallback = {}) const {
    return read(key, fallback, "a number above 0", [](const Json& value) { return value.is_number() && value > 0; });
  }
  bool flag(const char* key, bool fallback) const {
    return read<bool>(key, fallback, "true or false", [](const Json& value) { return value.is_boolean(); });
  }
  std::string one_of(const char* key, const std::optional<std::string>& fallback,
                     const std::vector<std::string>& supported) const {
    return read(key, fallback, "one of " + joined(supported), [&](const Json& value) {
      return value.is_string() && std::ranges::count(supported, value.get<std::string>()) > 0;
    });
  }

  // For a feature that we lack: it must be unset, or have the value that turns it off.
  void require_off(const char* key, const Json& off = nullptr) const {
    if (has(key) && at(key) != off) refuse(fmt::format("{} = {} is not supported", key, quote(at(key))));
  }

  [[noreturn]] void refuse(std::string_view why) const { throw InputError("{}: {}", origin_, why); }

 private:
  template <class T, class Accepts>
  T read(const char* key, const std::optional<T>& fallback, const std::string& expected, const Accepts& accepts) const {
    if (!has(key)) {
      if (!fallback) refuse(fmt::format("{} is missing", key));
      return *fallback;
    }
    if (!accepts(at(key))) refuse(fmt::format("{} must be {}, not {}", key, expected, quote(at(key))));
    return at(key).get<T>();
  }

  const Json& json_;
  std::string origin_;
};

void read_gpt2(const Settings& config, Architecture& model) {
  model.layers = config.size("n_layer");
  model.width = config.size("n_embd");
  model.ffn_width = config.size("n_inner", 4 * model.width);
  model.context = config.size("n_positions");
  const int64_t heads = config.size("n_head");
  if (model.width % heads != 0) config.refuse(fmt::format("{} heads do not divide the width {}", heads, model.width));
  model.heads = {heads, heads, model.width / heads};
  model.tied = config.flag("tie_word_embeddings", true);
  model.norm_eps = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.qkv_bias = model.attention_out_bias = model.ffn_bias = true;
  model.scale_by_head_size = config.flag("scale_attn_weights", true);
  model.scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);
  config.one_of("activation_function", "gelu_new", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  config.require_off("add_cross_attention", false);
}

Rope read_rope(const Settings& config, int64_t context) {
  Rope rope{.theta = config.positive("rope_theta", 10000)};
  config.require_off("partial_rotary_factor", 1);
  // Version 5 writes everything into rope_parameters, but lets version 4's rope_scaling win unless it is empty.
  const char* key =
      config.has("rope_scaling") && !config.at("rope_scaling").empty() ? "rope_scaling" : "rope_parameters";
  if (!config.has(key)) return rope;
  const Settings scaling = config.nested(key);
  scaling.require_off("partial_rotary_factor", 1);
  rope.theta = scaling.positive("rope_theta", rope.theta);
  const std::string type =
      scaling.one_of(scaling.has("rope_type") ? "rope_type" : "type", "default", {"default", "linear", "llama3"});
  if (type == "default") return rope;
  rope.scaling = type == "linear" ? Rope::Scaling::kLinear : Rope::Scaling::kLlama3;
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

void refuse_sliding_windows(const Settings& config, int64_t layers) {
  if (config.has("layer_types")) {
    config.require_off("layer_types", std::vector<std::string>(layers, "full_attention"));
    return;
  }
  const bool no_window = config.mentions("sliding_window") && !config.has("sliding_window");
  const Json first_sliding_layer = config.has("max_window_layers") ? config.at("max_window_layers") : Json(28);
  if (!no_window && first_sliding_layer < layers) config.require_off("use_sliding_window", false);
}

// Llama, and Qwen2 and Qwen3, which add biases and norms to it.
void read_llama(const Settings& config, Architecture& model) {
  const bool qwen = model.family != "llama";
  model.layers = config.size("num_hidden_layers");
  model.width = config.size("hidden_size");
  model.ffn_width = config.size("intermediate_size");
  model.context = config.size("max_position_embeddings", qwen ? 32768 : 2048);
  model.heads.query = config.size("num_attention_heads");
  model.heads.key_value =
      config.size("num_key_value_heads", qwen && !config.mentions("num_key_value_heads") ? 32 : model.heads.query);
  model.heads.size = config.size("head_dim", model.family == "qwen3" ? 128 : model.width / model.heads.query);
  if (model.heads.query % model.heads.key_value != 0) {
    config.refuse(
        fmt::format("{} heads cannot share {} key-value heads evenly", model.heads.query, model.heads.key_value));
  }
  if (model.heads.size % 2 != 0 || model.heads.size == 0) {
    config.refuse(fmt::format("rotary positions need an even head size, not {}", model.heads.size));
  }
  model.tied = config.flag("tie_word_embeddings", false);
  model.norm = NormKind::kRms;
  model.norm_eps = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  model.activation = Activation::kSwiGlu;
  config.one_of("hidden_act", "silu", {"silu", "swish"});
  model.rope = read_rope(config, model.context);
  model.qk_norm = model.family == "qwen3";
  model.attention_out_bias = model.family != "qwen2" && config.flag("attention_bias", false);
  model.qkv_bias = model.family == "qwen2" || model.attention_out_bias;
  model.ffn_bias = !qwen && config.flag("mlp_bias", false);
  if (config.has("pad_token_id")) {
    const Json& id = config.at("pad_token_id");
    if (!id.is_number_integer() || id >= model.vocab || id < -model.vocab) {
      config.refuse(fmt::format("pad_token_id {} is outside the vocabulary", quote(id)));
    }
    model.padding_id = (id.get<int64_t>() + model.vocab) % model.vocab;  // below 0 it counts from the end
  }
}

// Far beyond any real model, and low enough that no count of bytes can overflow.
bool is_impossibly_large(const Architecture& model) {
  const double parameters = static_cast<double>(model.layers) * static_cast<double>(model.width) *
                            static_cast<double>(model.heads.qkv_width() + model.ffn_width);
  return parameters > 1e14 || model.layers > 4096;
}

}  // namespace

Architecture parse_hf_config(const Json& config, const std::string& origin) {
  const Settings settings(config, origin);
  Architecture model;
  model.family = settings.one_of("model_type", std::nullopt, {"gpt2", "llama", "qwen2", "qwen3"});
  model.vocab = settings.size("vocab_size");
  settings.require_off("quantization_config");
  settings.require_off("pruned_heads", Json::object());
  settings.require_off("is_causal", true);
  model.family == "gpt2" ? read_gpt2(settings, model) : read_llama(settings, model);
  if (is_impossibly_large(model)) settings.refuse("its sizes are impossibly large");
  if (model.family.starts_with("qwen")) refuse_sliding_windows(settings, model.layers);

  Json saved = config;
  saved["dtype"] = saved["torch_dtype"] = "float32";
  model.config_json = to_text(saved, 2) + "\n";
  return model;
}

}  // namespace trainer
