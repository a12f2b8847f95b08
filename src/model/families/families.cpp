#include "model/families/families.h"

#include <cmath>

#include "model/families/rope.h"
#include "model/quantization/bitsandbytes.h"

namespace trainer {

constexpr std::pair<std::string_view, Family (*)()> kFamilies[] = {
    {"gemma2", family<struct Gemma2>},
    {"gemma3_text", family<struct Gemma3>},
    {"gpt2", family<struct Gpt2>},
    {"granite", family<struct Granite>},
    {"granitemoehybrid", family<struct Granite4>},
    {"llama", family<struct Llama>},
    {"mistral", family<struct Mistral>},
    {"mixtral", family<struct Mixtral>},
    {"olmo2", family<struct Olmo2>},
    {"olmo3", family<struct Olmo3>},
    {"olmoe", family<struct Olmoe>},
    {"phi3", family<struct Phi3>},
    {"qwen2", family<struct Qwen2>},
    {"qwen3", family<struct Qwen3>},
    {"qwen3_moe", family<struct Qwen3Moe>},
    {"smollm3", family<struct SmolLm3>},
};

namespace {

// Looks into the sections that were read, too.
void refuse_idle_fields(const Json& fields, const Json::json_pointer& section, const Json& given,
                        const std::set<std::string>& asked, const std::string& family) {
  for (const auto& [key, value] : fields.items()) {
    const Json::json_pointer field = section / key;
    if (given.contains(field) && !value.is_object()) continue;
    if (!asked.contains(field.to_string()) && !given.contains(field)) {
      throw InputError("model.overrides: {} is not in the model's config, and has no effect on a {} model",
                       quote(replace_all(field.to_string().substr(1), "/", ".")), family);
    }
    if (value.is_object() && asked.contains(field.to_string())) refuse_idle_fields(value, field, given, asked, family);
  }
}

// Each pattern only says what its list is where the config has none.
void refuse_outranked_fields(const Json& config, const Json& overrides) {
  constexpr std::pair<const char*, const char*> kPatternsAndLists[] = {{"sliding_window_pattern", "layer_types"},
                                                                       {"max_window_layers", "layer_types"},
                                                                       {"no_rope_layer_interval", "no_rope_layers"}};
  for (const auto& [pattern, list] : kPatternsAndLists) {
    if (overrides.contains(pattern) && !overrides.contains(list) && !config.value(list, Json()).is_null())
      throw InputError("model.overrides: {} has no effect beside the model's {}; set that too, or to null", pattern,
                       list);
  }
}

// transformers gives its modules these names, and so PEFT's adapters have them.
void name_as_beside_vision(TransformerSpec& spec) {
  spec.is_beside_vision = true;
  for (std::string* name : {&spec.names.embedding, &spec.names.final_norm, &spec.names.blocks})
    name->replace(0, name->find('.') + 1, kBesideVision);
}

}  // namespace

std::vector<std::string> family_names() {
  std::vector<std::string> names;
  for (const auto& row : kFamilies) names.emplace_back(row.first);
  return names;
}

std::optional<Family> find_family(std::string_view name) {
  for (const auto& [known, describe] : kFamilies) {
    if (known == name) return describe();
  }
  return std::nullopt;
}

TransformerSpec parse_hf_config(const Json& config, const std::string& origin) {
  return parse_hf_config(config, origin, Json::array());
}

TransformerSpec parse_hf_config(const Json& whole, const std::string& origin, const Json& overrides) {
  const bool has_vision = whole.contains("model_type") && whole["model_type"] == "gemma3";
  const HfConfig of_whole(whole, origin);
  const Json given = has_vision ? gemma3_text_config(of_whole) : whole;
  Json config = given;
  for (Json replaced : overrides) {
    refuse_outranked_fields(config, replaced);
    override_rope(config, replaced);
    config.update(replaced);
  }

  std::set<std::string> asked;
  const HfConfig fields(config, config == given ? origin : origin + " with model.overrides", &asked);
  TransformerSpec spec;
  spec.family = fields.one_of("model_type", std::nullopt, family_names());
  spec.vocab = fields.size("vocab_size");
  if (fields.has("quantization_config")) spec.quantization = read_quantization(fields.nested("quantization_config"));
  fields.require_off("pruned_heads", Json::object());
  fields.require_off("is_causal", true);
  fields.require_off("per_layer_config", Json::object());
  find_family(spec.family)->read(fields, spec);
  refuse_idle_fields(config, Json::json_pointer(), given, asked, spec.family);
  if (has_vision) name_as_beside_vision(spec);
  // Far beyond any real model, and low enough that no count of bytes can overflow.
  const auto block_outputs = static_cast<double>(spec.heads.qkv_width() + spec.ffn_width);
  if (static_cast<double>(spec.layers() * spec.width) * block_outputs > 1e14)
    fields.refuse("its sizes are impossibly large");

  Json saved = config;
  saved.erase("quantization_config");
  saved.erase("auto_map");  // it names Python files that we do not copy
  saved["dtype"] = saved["torch_dtype"] = "float32";
  spec.config_json = to_text(saved, 2) + "\n";
  return spec;
}

void lengthen_context(TransformerSpec& model, int64_t context) {
  Json config = Json::parse(model.config_json);
  config["max_position_embeddings"] = model.context = context;
  for (const RopeSpec& rope : model.ropes) {
    if (rope.section.empty()) continue;
    config[Json::json_pointer(rope.section)].update(
        {{"original_max_position_embeddings", std::llround(rope.original_context)}, {"factor", rope.factor}});
  }
  model.config_json = to_text(config, 2) + "\n";
}

}  // namespace trainer
