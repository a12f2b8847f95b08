#include "config/migrations.h"

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"
#include "data/sampling/token_counter.h"
#include "reward/command.h"

namespace trainer {
namespace {

bool has_full_samples(const Recipe& recipe) {
  try {
    return TokenCounter(recipe.corpus.train, recipe.shuffle()).per_sample() == recipe.config.data.seq_len;
  } catch (const InputError&) {
    return false;
  }
}

// Format 1 took a length in tokens for so many samples of `seq_len`. A string may be a length, or the rules of a
// schedule.
void count_tokens_as_samples(Json& value, int64_t seq_len) {
  if (value.is_structured()) {
    for (Json& part : value) count_tokens_as_samples(part, seq_len);
  }
  if (!value.is_string()) return;
  std::vector<std::string> rules = split(value.get<std::string>(), ',');
  for (std::string& rule : rules) {
    const size_t start = rule.find(':') + 1;
    const std::optional<Length> length = Length::parse(rule.substr(start));
    if (!length || length->unit != Length::Unit::kTokens) continue;
    rule = fmt::format("{}{}sp", rule.substr(0, start), ceil_div(static_cast<int64_t>(length->amount), seq_len));
  }
  value = joined(rules, ",");
}

}  // namespace

void upgrade_fields(Json& fields) {
  if (fields["format_version"] != 1) return;
  // The place in the data followed from the last batch size alone.
  const Json config = fields["config"];
  const Json& batch = config["batch"];
  fields["batching"] = Json::array({{{"first_step", 0},
                                     {"global", batch["global"]},
                                     {"mini", batch["mini"].is_null() ? batch["global"] : batch["mini"]},
                                     {"keep_tail", config["data"]["tail"] == "keep"},
                                     {"iterations", config["objective"].value("iterations", 1)}}});
  fields["build"] = "";
  fields["inputs"] = Json::object();
}

Json upgraded_identity(const Manifest& manifest, const Recipe& recipe) {
  Json config = *manifest.identity;
  if (manifest.format_version != 1) return config;
  config["data"]["eval_split"] = "end";
  config["data"]["long_rows"] = "cut";
  if (const Json::json_pointer command("/objective/reward/command"); config.contains(command))
    config[command] = concealed(config[command].get<std::vector<std::string>>());
  for (const char* key : {"duration", "schedule", "algorithms"}) {
    Json in_samples = config[key];
    count_tokens_as_samples(in_samples, config["data"].value("seq_len", int64_t{1}));
    if (in_samples == config[key]) continue;
    // With full samples, both spellings are the same run.
    if (in_samples == recipe.config.resolved->at(key) || !has_full_samples(recipe)) config[key] = in_samples;
  }
  return config;
}

}  // namespace trainer
