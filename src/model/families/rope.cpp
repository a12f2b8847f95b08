#include "model/families/rope.h"

#include <cmath>
#include <numbers>

namespace trainer {
namespace {

constexpr const char* kScaling = "rope_scaling";        // version 4's section
constexpr const char* kParameters = "rope_parameters";  // version 5's
constexpr const char* kTheta = "rope_theta";
constexpr const char* kSlidingTheta = "rope_local_base_freq";
constexpr const char* kPartial = "partial_rotary_factor";
constexpr const char* kOriginal = "original_max_position_embeddings";

bool has_kinds(const Json& section) { return section.contains(kFullAttention) || section.contains(kSlidingAttention); }

RopeSpec plain_rope(double theta, int64_t width) {
  RopeSpec rope{.frequencies = std::vector<double>(width / 2)};
  for (int64_t pair = 0; pair < width / 2; ++pair)
    rope.frequencies[pair] = std::pow(theta, -static_cast<double>(2 * pair) / static_cast<double>(width));
  return rope;
}

// Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
void scale_as_llama3(const HfConfig& section, RopeSpec& rope) {
  rope.factor = section.positive("factor");
  const double low = section.positive("low_freq_factor"), high = section.positive("high_freq_factor");
  if (high <= low) section.refuse("high_freq_factor must be above low_freq_factor");
  for (double& frequency : rope.frequencies) {
    const double turns = rope.original_context * frequency / (2 * std::numbers::pi);
    frequency = std::lerp(frequency / rope.factor, frequency, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
}

// The same, but blended evenly over the pairs.
void scale_as_yarn(const HfConfig& section, double theta, RopeSpec& rope) {
  if (!section.mentions("factor")) section.refuse("factor is missing");
  if (theta <= 1) section.refuse("yarn needs a rope_theta above 1");
  const auto number = [&](const char* key, double fallback) {
    return section.has(key) && section.at(key) == 0 ? fallback : section.positive(key, fallback);
  };
  const auto width = static_cast<double>(rope.width());
  const auto pair_with = [&](double turns) {
    return width * std::log(rope.original_context / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  const bool truncates = section.flag("truncate", !section.mentions("truncate"));
  const double fast = pair_with(number("beta_fast", 32)), slow = pair_with(number("beta_slow", 1));
  const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncates ? std::ceil(slow) : slow, width - 1);
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const double stretched =
        std::clamp((static_cast<double>(pair) - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    rope.frequencies[pair] *= std::lerp(1.0, 1 / rope.factor, stretched);
  }
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0)); };
  const double above = number("mscale", 0), below = number("mscale_all_dim", 0);
  rope.amplitude = section.positive("attention_factor", above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

void scale_as_longrope(const HfConfig& section, RopeSpec& rope) {
  const auto divided_by = [&](const char* key) {
    std::vector<double> frequencies = rope.frequencies;
    const std::vector<double> factors =
        section.list<double>(key, std::ssize(frequencies), "a number above 0",
                             [](const Json& each) { return each.is_number() && each > 0; });
    if (factors.size() > frequencies.size())
      section.refuse(fmt::format("{} must have {} numbers, not {}", key, frequencies.size(), factors.size()));
    std::ranges::transform(frequencies, factors, frequencies.begin(), std::divides());
    return frequencies;
  };
  rope.long_frequencies = divided_by("long_factor");
  rope.frequencies = divided_by("short_factor");
  if (rope.original_context <= 1) section.refuse(fmt::format("{} must be above 1", kOriginal));
  rope.amplitude = section.positive(
      "attention_factor", std::sqrt(1 + std::log(std::max(rope.factor, 1.0)) / std::log(rope.original_context)));
}

// `original` is what the top of the config says of the original context, which wins; else 0.
RopeSpec read_section(const HfConfig& section, double theta, int64_t width, int64_t context, double original,
                      bool is_phi = false) {
  theta = section.positive(kTheta, theta);
  RopeSpec rope = plain_rope(theta, width);
  const char* type_key = section.has("type") && !section.has("rope_type") ? "type" : "rope_type";
  using Names = std::vector<std::string>;
  const std::string type = section.one_of(
      type_key, "default",
      is_phi ? Names{"default", "longrope", "su", "yarn"} : Names{"default", "linear", "llama3", "yarn", "longrope"});
  if (type == "default") return rope;
  if (type == "linear") {
    const double factor = section.positive("factor");
    for (double& frequency : rope.frequencies) frequency /= factor;
    return rope;
  }
  if (is_phi && type == "yarn" && !section.has("long_factor"))
    section.refuse("this family has no YaRN, and takes yarn as an old name for longrope");
  const double in_section = section.positive(kOriginal, context);
  rope.section = section.pointer();
  rope.original_context = original > 0 ? original : in_section;
  rope.factor = section.positive("factor", static_cast<double>(context) / rope.original_context);
  if (type == "llama3") {
    scale_as_llama3(section, rope);
  } else if (type == "yarn" && !is_phi) {
    scale_as_yarn(section, theta, rope);
  } else {
    scale_as_longrope(section, rope);
  }
  return rope;
}

void keep_left_out(const Json& old, Json& section) {
  if (!old.is_object() || !section.is_object()) return;
  for (const char* key : {kTheta, kPartial}) {
    if (old.contains(key) && !section.contains(key)) section[key] = old[key];
  }
  for (const char* kind : {kFullAttention, kSlidingAttention}) {
    if (!old.contains(kind) || !has_kinds(section)) continue;
    section.contains(kind) ? keep_left_out(old[kind], section[kind]) : void(section[kind] = old[kind]);
  }
}

}  // namespace

RopeSpec read_rope(const HfConfig& config, const RopeRules& rules, const TransformerSpec& spec) {
  const double theta = config.positive(kTheta, rules.theta);
  // Version 5 writes everything into rope_parameters, but lets version 4's rope_scaling win unless it is empty.
  const char* key = config.has(kScaling) && !config.at(kScaling).empty() ? kScaling : kParameters;
  const Json empty = Json::object();
  const HfConfig section = config.has(key) ? config.nested(key) : HfConfig(empty, key);
  if (config.has(key) && has_kinds(config.at(key)))
    section.refuse("this family has one setting for all layers, not one for each kind");
  if (!rules.is_phi) {
    config.require_off(kPartial, 1);
    section.require_off(kPartial, 1);
  }
  const double part = section.positive(kPartial, config.positive(kPartial, 1));
  const auto width = static_cast<int64_t>(static_cast<double>(spec.heads.size) * std::min(part, 1.0));
  if (part > 1 || width == 0 || width % 2 != 0) {
    config.refuse(
        fmt::format("{} = {} must leave an even number of a head's {} elements", kPartial, part, spec.heads.size));
  }
  return read_section(section, theta, width, spec.context, config.positive(kOriginal, rules.is_phi ? 4096 : 0),
                      rules.is_phi);
}

RopeSpec read_rope_of_kind(const HfConfig& config, const char* kind, double theta, const TransformerSpec& spec) {
  config.require_off(kPartial, 1);
  std::optional<HfConfig> section;
  if (config.has(kParameters)) {
    const HfConfig kinds = config.nested(kParameters);
    if (!config.at(kParameters).empty() && !has_kinds(config.at(kParameters)))
      kinds.refuse(fmt::format("this family has a section for {} and one for {}", kFullAttention, kSlidingAttention));
    if (kinds.has(kind)) section.emplace(kinds.nested(kind));
  }
  if (config.has(kScaling) && !config.at(kScaling).empty() && std::string_view(kind) == kFullAttention) {
    if (section) config.refuse(fmt::format("{} and {} both describe {}; keep one", kScaling, kParameters, kind));
    section.emplace(config.nested(kScaling));
    // Versions 4 and 5 would compute different things.
    if (section->has("type") && !section->has("rope_type")) section->refuse("type must here be written rope_type");
  }
  if (!section) return plain_rope(theta, spec.heads.size);
  section->require_off(kPartial, 1);
  section->require_off("truncate", true);  // which transformers does not look for in such a section
  return read_section(*section, theta, spec.heads.size, spec.context, /*original=*/0);
}

void override_rope(Json& config, Json& overrides) {
  const auto in_force = [&] { return config.value(kScaling, Json()).empty() ? kParameters : kScaling; };
  // A section would win over these.
  for (const char* key : {kTheta, kPartial}) {
    if (!overrides.contains(key) || !config.contains(in_force())) continue;
    Json& section = config[in_force()];
    Json& own = section.contains(kFullAttention) ? section[kFullAttention] : section;
    if (own.contains(key)) own[key] = overrides[key];
  }
  const Json::json_pointer sliding_theta = Json::json_pointer() / kParameters / kSlidingAttention / kTheta;
  if (overrides.contains(kSlidingTheta) && config.contains(sliding_theta))
    config[sliding_theta] = overrides[kSlidingTheta];
  for (const char* key : {kScaling, kParameters}) {
    if (!overrides.contains(key)) continue;
    const bool is_of_version_4 = !config.contains(kParameters);
    Json old = config.value(in_force(), Json());
    Json section = overrides[key].is_null() ? Json::object() : overrides[key];
    overrides.erase(key);
    if (section.contains(kOriginal) && config.contains(kOriginal)) config[kOriginal] = section[kOriginal];
    if (has_kinds(old) && !has_kinds(section)) section = {{kFullAttention, section}};
    if (has_kinds(section) && !has_kinds(old) && !old.empty()) old = {{kFullAttention, old}};
    keep_left_out(old, section);
    config.erase(kScaling);
    config.erase(kParameters);
    if (has_kinds(section) || !is_of_version_4) {
      config[kParameters] = section;
      continue;
    }
    // Version 4 would ignore the other keys in silence, and version 5 reads these too.
    for (const char* own : {kTheta, kPartial}) {
      if (section.contains(own)) config[own] = section[own];
    }
    config[kScaling] = section.empty() ? Json() : section;
  }
}

}  // namespace trainer
