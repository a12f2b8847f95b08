#include "train/recipe.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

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

}  // namespace

Recipe::Recipe(Config given, Task task) : config(std::move(given)), task(task) {
  const DataOptions& data = config.data;
  if (task == Task::kEvaluate && !config.model.from) {
    throw InputError("model.from is missing. It names the model to evaluate.");
  }
  if (task == Task::kEvaluate && data.eval.empty() && data.held_out == 0) {
    throw InputError("data.eval is missing. It names the data to evaluate on.");
  }
  const CorpusFiles files(data, task == Task::kTrain, notes);
  tokenizer = Tokenizer(data.tokenizer, config.model.from, files.content());
  model = choose_architecture(config.model, {data.seq_len, tokenizer.vocab(), tokenizer.end_token()});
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
  if (config.data.tokenizer.is_path()) settings["data"]["tokenizer"] = tokenizer.fingerprint();
  for (const char* key : {"cache", "cache_gib"}) settings["data"].erase(key);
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
