#include "train/recipe.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizer_files.h"

namespace trainer {
namespace {

void collect_differences(const Json& one, const Json& other, const std::string& path, std::vector<std::string>& keys) {
  if (one.is_object() && other.is_object()) {
    for (const auto& [key, value] : one.items()) {
      if (other.contains(key))
        collect_differences(value, other[key], path.empty() ? key : fmt::format("{}.{}", path, key), keys);
    }
  } else if (one.is_array() && other.is_array() && one.size() == other.size()) {
    std::vector<std::string> inside;
    for (size_t i = 0; i < one.size(); ++i) collect_differences(one[i], other[i], path, inside);
    if (!inside.empty()) keys.push_back(path);
  } else if (one != other) {
    keys.push_back(path);
  }
}

// A run that read its own output would have other data at each restart.
void refuse_output_in_data(const Config& config) {
  for (const DataOptions::Entry& entry : config.data.train) {
    if (std::error_code absent; !fs::is_directory(entry.path, absent)) continue;
    const fs::path within =
        fs::weakly_canonical(fs::absolute(config.output)).lexically_relative(fs::canonical(entry.path));
    // ".." leads out of the folder, and any other name with a dot in front is hidden.
    if (within == "." ||
        std::ranges::none_of(within, [](const fs::path& name) { return name.native().starts_with('.'); })) {
      throw InputError("output: {} lies in data.train, {}; choose one outside it", config.output.string(), entry.path);
    }
  }
}

Tokenizer choose_tokenizer(const Config& config, const CorpusFiles& files, std::vector<std::string>& notes) {
  const TokenizerOptions& options = config.data.tokenizer;
  const auto prepared = files.prepared_with();
  if (!prepared) return {options, config.model.from, files.content()};
  TokenizerOptions as_prepared = options;
  as_prepared.source = *prepared;
  if (options.source == "auto" && !config.model.from) return {as_prepared, std::nullopt, files.content()};

  Tokenizer chosen(options, config.model.from, files.content());
  const auto definition = chosen.files().find(kDefinitionFile);
  if (definition != chosen.files().end() && definition->second != read_file(*prepared / kDefinitionFile)) {
    notes.push_back(
        fmt::format("{} was prepared with another tokenizer than this run's, {}", prepared->string(), chosen.name()));
  }
  return chosen;
}

}  // namespace

Recipe::Recipe(Config given, Task task) : config(std::move(given)), task(task) {
  const DataOptions& data = config.data;
  if (task == Task::kEvaluate && !config.model.from) {
    throw InputError("model.from is missing. It names the model to evaluate.");
  }
  if (task == Task::kEvaluate && data.eval.empty() && data.held_out == 0) {
    throw InputError("data.eval is missing. It names the data to evaluate on.");
  }
  if (task == Task::kTrain) refuse_output_in_data(config);
  const CorpusFiles files(data, task == Task::kTrain, notes);
  tokenizer = choose_tokenizer(config, files, notes);
  model = choose_architecture(config.model, {data.seq_len, tokenizer.vocab(), tokenizer.end_token()});
  if (data.tokenizer.source == "auto" && tokenizer.name() == "bytes" && model.vocab != tokenizer.vocab()) {
    notes.push_back(fmt::format(
        "text is read as bytes, although the model's vocabulary is {}; data.tokenizer can name its tokenizer",
        with_commas(model.vocab)));
  }
  if (data.seq_len > model.context) {
    notes.push_back(fmt::format("data.seq_len, {}, is beyond the {} positions that the model was made for",
                                data.seq_len, model.context));
  }
  corpus = files.open(tokenizer, {data.seq_len, model.vocab, notes}, config.eval_samples);
  if (task == Task::kEvaluate) return;

  timeline.emplace(
      Timeline::Sizes{corpus.train.size(), config.batch.global, config.batch.mini, data.seq_len, data.keep_tail},
      config.duration);
  schedule = config.schedule({timeline->updates_in(timeline->total_steps()), [steps = *timeline](const Length& length) {
                                return steps.updates_in(steps.steps_in(length));
                              }});
}

Json Recipe::identity() const {
  Json settings = *config.resolved;
  settings["data"]["train"] = corpus.train.fingerprint();
  if (config.data.tokenizer.is_path()) settings["data"]["tokenizer"] = tokenizer.definition_hash();
  for (const char* key : {"cache", "cache_gib"}) settings["data"].erase(key);
  if (config.model.from) settings["model"]["from"] = (*config.model.from / "").lexically_normal().parent_path();
  Json& eval = settings["data"]["eval"] = Json::array();
  for (const EvalSet& set : corpus.eval) eval.push_back(Json::array({set.name, set.samples.fingerprint()}));
  return settings;
}

std::vector<std::string> differing_keys(const Json& one, const Json& other) {
  std::vector<std::string> keys;
  collect_differences(one, other, "", keys);
  return keys;
}

}  // namespace trainer
