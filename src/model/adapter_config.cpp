#include "model/adapter_config.h"

#include <cmath>
#include <regex>

#include "model/families/hf_config.h"
#include "model/transformer_spec.h"

namespace trainer {
namespace {

// The library's compiler recurses over a pattern.
constexpr size_t kLongestPattern = 2000;

bool has_name(std::string_view module, const std::string& name) {
  return module == name || module.ends_with("." + name);
}

// Whether it is the module of that name, or a part of it.
bool lies_within(std::string_view module, const std::string& name) {
  for (; !has_name(module, name); module = module.substr(0, module.rfind('.'))) {
    if (module.find('.') == std::string_view::npos) return false;
  }
  return true;
}

std::regex compiled(const std::string& pattern) {
  if (pattern.size() > kLongestPattern) throw InputError("a pattern has at most {} characters", kLongestPattern);
  try {
    return std::regex(pattern);
  } catch (const std::regex_error& error) {
    throw InputError("{} is no regular expression that can be used: {}", quote(pattern), error.what());
  }
}

std::vector<std::string> of_each(const ExpertsSpec& experts, const std::vector<std::string>& modules) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    for (const std::string& module : modules) names.push_back(fmt::format("{}.{}.{}", experts.prefix, expert, module));
  }
  return names;
}

// The modules that have weights of their own.
struct Modules {
  explicit Modules(const TransformerSpec& model) {
    const ModuleNames& names = model.names;
    others = {names.embedding, names.final_norm, names.head};
    if (model.learns_positions()) others.push_back(names.positions);
    for (int64_t layer = 0; layer < model.layers(); ++layer) {
      const auto in_block = [&](std::vector<std::string> modules) {
        for (std::string& module : modules) module = fmt::format("{}.{}.{}", names.blocks, layer, module);
        return modules;
      };
      std::vector<std::vector<std::string>> of_block = {
          names.qkv, {names.attention_out}, names.ffn_in, {names.ffn_out}};
      if (model.blocks[layer].has_experts) {
        const ExpertsSpec& experts = *model.experts;
        of_block = {names.qkv,
                    {names.attention_out},
                    {experts.router},
                    of_each(experts, {experts.gate, experts.up}),
                    of_each(experts, {experts.down})};
        for (size_t i = 2; i < of_block.size(); ++i) of_experts.push_back(in_block(of_block[i]));
      }
      for (const auto& product : of_block) {
        products.push_back(in_block(product));
        linear.insert(linear.end(), products.back().begin(), products.back().end());
      }
      std::vector<std::string> norms = {names.attention_norm, names.ffn_norm, names.attention_result_norm,
                                        names.ffn_result_norm};
      std::erase(norms, "");
      const QkNorm qk_norm = model.blocks[layer].qk_norm;
      if (qk_norm != QkNorm::kNone) norms.insert(norms.end(), {names.q_norm, names.k_norm});
      if (qk_norm == QkNorm::kAllHeads) products.push_back(in_block({names.q_norm, names.k_norm}));
      std::ranges::move(in_block(norms), std::back_inserter(others));
    }
  }

  std::vector<std::vector<std::string>> products;  // the modules that one operation stacks
  std::vector<std::string> linear;                 // all of those that are matrices
  std::vector<std::string> others;
  std::vector<std::vector<std::string>> of_experts;  // those of the products that are routers or experts
};

std::set<std::string> selected(const ModuleSelection& selection, const std::vector<std::string>& modules) {
  const std::optional<std::regex> pattern =
      selection.pattern ? std::optional(compiled(*selection.pattern)) : std::nullopt;
  std::set<std::string> found;
  for (const std::string& module : modules) {
    const auto is_its = [&](const std::string& name) { return has_name(module, name); };
    if (pattern ? std::regex_match(module, *pattern) : std::ranges::any_of(selection.names, is_its))
      found.insert(module);
  }
  return found;
}

std::vector<std::string> short_names(const std::vector<std::string>& modules) {
  std::vector<std::string> names;
  for (const std::string& module : modules) {
    const std::string name = module.substr(module.rfind('.') + 1);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

std::set<std::string> find_whole(const std::vector<std::string>& also_train, const Modules& modules) {
  std::set<std::string> whole;
  for (const std::string& name : also_train) {
    bool is_found = false;
    for (const auto* list : {&modules.linear, &modules.others}) {
      for (const std::string& module : *list) {
        if (!lies_within(module, name)) continue;
        whole.insert(module);
        is_found = true;
      }
    }
    if (is_found) continue;
    throw InputError("{} names no module of this model, which has {}, {}", quote(name),
                     joined(short_names(modules.others)), joined(short_names(modules.linear)));
  }
  for (const std::vector<std::string>& product : modules.products) {
    const auto count = std::ranges::count_if(product, [&](const std::string& each) { return whole.contains(each); });
    if (count > 0 && count < std::ssize(product))
      throw InputError("{} are one matrix here, so name all of them or none", joined(short_names(product)));
  }
  return whole;
}

std::set<std::string> find_adapted(const LoraOptions& options, const Modules& modules,
                                   const std::set<std::string>& whole) {
  const auto left_of = [&](std::set<std::string> found, const std::vector<std::string>& among) {
    const std::set<std::string> excluded = selected(options.excluded, among);
    std::erase_if(found, [&](const std::string& each) { return whole.contains(each) || excluded.contains(each); });
    return found;
  };
  const std::string choices = joined(short_names(modules.linear));
  std::set<std::string> adapted(modules.linear.begin(), modules.linear.end());
  if (options.targets.pattern != ModuleSelection::kAllLinear) {
    if (const auto others = left_of(selected(options.targets, modules.others), modules.others); !others.empty()) {
      throw InputError("{} cannot have an adapter, only {}; model.lora.also_train trains a module whole",
                       *others.begin(), choices);
    }
    adapted = selected(options.targets, modules.linear);
  }
  adapted = left_of(adapted, modules.linear);
  if (adapted.empty())
    throw InputError("{} leaves no module to adapt; this model has {}", quote(options.targets.to_json()), choices);
  return adapted;
}

// To transformers 5, a router and a block's experts are no linear modules, and PEFT adapts their tensors instead. It
// converts an adapter that has the files' names, as ours do, but only within these limits.
void check_experts(const AdapterSpec& adapter, const Modules& modules, const ExpertsSpec& experts) {
  constexpr const char* kRemedy = "leave it off, or make the targets attention's alone: q_proj, k_proj, v_proj, o_proj";
  for (const std::vector<std::string>& product : modules.of_experts) {
    const std::string& first = product.front();
    const std::string names = joined(short_names(product));
    // Nor does PEFT rename a module that is trained whole.
    if (adapter.whole.contains(first) && (experts.is_of_an_expert(first) || experts.router != ExpertsSpec{}.router)) {
      throw InputError("also_train (modules_to_save): {} cannot be trained whole, since PEFT could not load the result",
                       first);
    }
    const auto count =
        std::ranges::count_if(product, [&](const std::string& each) { return adapter.adapted.contains(each); });
    if (count == 0) continue;
    if (count < std::ssize(product)) {
      throw InputError(
          "targets (target_modules): {} of a block's experts are one tensor to PEFT, so name all of them or none",
          names);
    }
    if (adapter.options.dropout > 0)
      throw InputError("dropout: PEFT has none for experts and routers, such as {}; {}", first, kRemedy);
    if (adapter.options.rslora && short_names(product).size() > 1)
      throw InputError("rslora: PEFT would load the experts' {} with another scale; {}", names, kRemedy);
  }
}

// PEFT gains options with each release, and each is off when it is null, false or empty.
void refuse_unknown_features(const Json& json, const HfConfig& config) {
  static const std::set<std::string_view> kUnderstood = {
      "peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora",
      "target_modules", "exclude_modules", "modules_to_save", "ensure_weight_tying", "bias", "init_lora_weights",
      // These change nothing that a loaded adapter computes, or only beside a key that is refused.
      "fan_in_fan_out", "inference_mode", "peft_version", "auto_mapping", "runtime_config", "layers_pattern",
      "megatron_core", "qalora_group_size", "eva_config"};
  for (const auto& [key, value] : json.items()) {
    const bool is_off = value.is_null() || value == false || (value.is_structured() && value.empty());
    if (!is_off && !kUnderstood.contains(key))
      config.refuse(fmt::format("{} = {} is not supported", printable(key), quote(value)));
  }
  config.require_off("bias", "none");
  // The others take a part of the base's weights out, or keep B fixed.
  if (config.has("init_lora_weights") && !config.at("init_lora_weights").is_boolean())
    config.one_of("init_lora_weights", {}, {"gaussian", "eva", "orthogonal", "nora"});
}

std::string text_at(const HfConfig& config, const char* key) {
  if (!config.has(key)) return {};
  if (!config.at(key).is_string()) config.refuse(fmt::format("{} must be text, not {}", key, quote(config.at(key))));
  return config.at(key).get<std::string>();
}

}  // namespace

ModuleSelection ModuleSelection::parse(const Json& value) {
  if (value.is_null()) return {};
  if (value.is_string()) {
    compiled(value.get<std::string>());
    return {.pattern = value.get<std::string>()};
  }
  const auto is_name = [](const Json& name) { return name.is_string() && !name.get<std::string>().empty(); };
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_name))
    throw InputError("must be a list of modules' names, not {}", quote(value));
  return {.names = value.get<std::vector<std::string>>()};
}

Json ModuleSelection::to_json() const { return pattern ? Json(*pattern) : Json(names); }

double LoraOptions::scale() const {
  return alpha / (rslora ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

bool is_adapter_folder(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(folder / kAdapterConfigFile, absent);
}

AdapterConfig read_adapter_config(const fs::path& folder) {
  const std::string path = folder / kAdapterConfigFile;
  const Json json = read_json(path);
  const HfConfig config(json, path);
  config.one_of("peft_type", {}, {"LORA"});
  config.require_off("task_type", "CAUSAL_LM");
  refuse_unknown_features(json, config);
  const auto selection = [&](const char* key) {
    return at_place(path + ": " + key, [&] { return ModuleSelection::parse(json.value(key, Json())); });
  };
  LoraOptions options{.rank = config.size("r", 8),
                      .alpha = config.positive("lora_alpha", 8),
                      .rslora = config.flag("use_rslora", false),
                      .targets = selection("target_modules"),
                      .excluded = selection("exclude_modules"),
                      .also_train = selection("modules_to_save").names,
                      .keeps_tying = config.flag("ensure_weight_tying", false)};
  if (options.rank > LoraOptions::kMostRank) config.refuse(fmt::format("r is at most {}", LoraOptions::kMostRank));
  if (!config.has("target_modules")) config.refuse("target_modules is missing");
  if (selection("modules_to_save").pattern) config.refuse("modules_to_save must be a list");
  if (config.has("lora_dropout")) {
    const Json& rate = config.at("lora_dropout");
    if (!rate.is_number() || !kZeroToBelowOne.contains(rate.get<double>()))
      config.refuse(fmt::format("lora_dropout must be {}, not {}", kZeroToBelowOne.describe(), quote(rate)));
    options.dropout = rate.get<double>();
  }
  const std::string base = text_at(config, "base_model_name_or_path");
  const std::string revision = text_at(config, "revision");
  std::error_code absent;
  const bool has_revision = !base.empty() && !revision.empty() && !fs::exists(base, absent);
  return {options, has_revision ? base + "@" + revision : base};
}

AdapterSpec place_adapter(const LoraOptions& options, const TransformerSpec& model) {
  const Modules modules(model);
  AdapterSpec adapter{.options = options, .adapted = {}, .whole = {}};
  adapter.whole = at_place("also_train (modules_to_save)", [&] { return find_whole(options.also_train, modules); });
  adapter.adapted = at_place("targets (target_modules)", [&] { return find_adapted(options, modules, adapter.whole); });
  adapter.unties =
      model.tied && (adapter.whole.contains(model.names.embedding) || adapter.whole.contains(model.names.head));
  if (adapter.whole.contains(model.names.positions) && !adapter.whole.contains(model.names.embedding)) {
    throw InputError("also_train (modules_to_save): {} can be trained only together with {}", model.names.positions,
                     model.names.embedding);
  }
  if (model.experts) check_experts(adapter, modules, *model.experts);
  if (adapter.unties && options.keeps_tying) throw InputError("ensure_weight_tying = true is not supported");
  return adapter;
}

void refuse_idle_targets(const LoraOptions& options, const TransformerSpec& model) {
  const Modules modules(model);
  for (const std::string& name : options.targets.names) {
    if (!selected({.names = {name}}, modules.linear).empty()) continue;
    throw InputError("{} names no module that can have an adapter; this model has {}", quote(name),
                     joined(short_names(modules.linear)));
  }
}

std::string adapter_config_json(const AdapterSpec& adapter, const TransformerSpec& model, const std::string& base) {
  const LoraOptions& options = adapter.options;
  std::error_code absent;
  const size_t at = base.starts_with('/') || fs::exists(base, absent) ? std::string::npos : base.find('@');
  const bool is_all = options.targets.pattern == ModuleSelection::kAllLinear;
  // Some readers of this file take lora_alpha for a whole number.
  const bool is_whole = options.alpha == std::floor(options.alpha) && options.alpha < 1e15;
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", base.substr(0, at)},
                 {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
                 {"r", options.rank},
                 {"lora_alpha", is_whole ? Json(static_cast<int64_t>(options.alpha)) : Json(options.alpha)},
                 {"lora_dropout", options.dropout},
                 {"use_rslora", options.rslora},
                 {"target_modules", is_all ? Json(short_names(Modules(model).linear)) : options.targets.to_json()},
                 {"modules_to_save", options.also_train.empty() ? Json() : Json(options.also_train)},
                 {"fan_in_fan_out", model.names.are_transposed},
                 {"bias", "none"}};
  if (options.excluded.pattern || !options.excluded.names.empty())
    config["exclude_modules"] = options.excluded.to_json();
  // Its modules have the same short names.
  if (model.is_beside_vision && !config.contains("exclude_modules")) config["exclude_modules"] = ".*vision_tower.*";
  return to_text(config, 2) + "\n";
}

}  // namespace trainer
