#include "train/recipe.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/examples.h"
#include "data/prompts.h"
#include "data/tokenizer_files.h"
#include "model/layout.h"
#include "train/feed.h"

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
  const Content content = config.preview ? std::max(files.content(), Content::kText) : files.content();
  if (config.preview && files.content() == Content::kIds && !prepared && options.source == "auto" &&
      !config.model.from) {
    throw InputError("eval.prompt: the data is token ids, so data.tokenizer must name their tokenizer");
  }
  if (!prepared) return {options, config.model.from, content};
  TokenizerOptions as_prepared = options;
  as_prepared.source = *prepared;
  if (options.source == "auto" && !config.model.from) return {as_prepared, std::nullopt, content};

  Tokenizer chosen(options, config.model.from, content);
  const auto definition = chosen.files().find(kDefinitionFile);
  if (definition != chosen.files().end() && definition->second != read_file(*prepared / kDefinitionFile)) {
    notes.push_back(
        fmt::format("{} was prepared with another tokenizer than this run's, {}", prepared->string(), chosen.name()));
  }
  return chosen;
}

void choose_transformer(Recipe& recipe) {
  const DataOptions& data = recipe.config.data;
  const Tokenizer& tokenizer = recipe.tokenizer;
  const Architecture& model = recipe.transformer.emplace(
      choose_architecture(recipe.config.model, {data.seq_len, tokenizer.vocab(), tokenizer.end_token()}));
  if (data.tokenizer.source == "auto" && tokenizer.name() == "bytes" && model.vocab != tokenizer.vocab()) {
    recipe.notes.push_back(fmt::format(
        "text is read as bytes, although the model's vocabulary is {}; data.tokenizer can name its tokenizer",
        with_commas(model.vocab)));
  }
  if (data.seq_len > model.context) {
    recipe.notes.push_back(fmt::format("data.seq_len, {}, is beyond the {} positions that the model was made for",
                                       data.seq_len, model.context));
  }
}

Corpus open_tokens(Recipe& recipe) {
  const Config& config = recipe.config;
  const CorpusFiles files(config.data, recipe.task == Task::kTrain, recipe.notes);
  recipe.tokenizer = choose_tokenizer(config, files, recipe.notes);
  choose_transformer(recipe);
  return files.open(recipe.tokenizer, {config.data.seq_len, recipe.transformer->vocab, recipe.notes},
                    config.eval_samples);
}

Corpus open_prompts(Recipe& recipe) {
  const Config& config = recipe.config;
  const GrpoOptions& grpo = *config.objective.grpo;
  recipe.tokenizer = {config.data.tokenizer, config.model.from, Content::kText};
  recipe.tokenizer.detokenizer();  // or else refused now
  choose_transformer(recipe);
  if (const int32_t end = *recipe.tokenizer.end_token(); end >= recipe.transformer->vocab) {
    throw InputError("model: its vocabulary of {} lacks the end token, {}", recipe.transformer->vocab, end);
  }
  const auto check = [&](const Json& record) {
    // A chat template that cannot be reproduced matters only once a prompt needs it.
    if (record["prompt"].is_array() && !recipe.tokenizer.has_chat_template()) {
      recipe.tokenizer = {config.data.tokenizer, config.model.from, Content::kConversations};
    }
    const int64_t needed = std::ssize(recipe.encode_prompt(record)) + grpo.max_new_tokens - 1;
    if (needed > config.data.seq_len) {
      throw InputError("the prompt and objective.max_new_tokens need a data.seq_len of {}, not {}", needed,
                       config.data.seq_len);
    }
    grpo.reward.check(record);
  };
  return open_prompts(config.data, recipe.task == Task::kTrain, check, config.eval_samples);
}

Corpus open_examples(Recipe& recipe) {
  const Config& config = recipe.config;
  const std::vector<int64_t>& widths = config.model.mlp->widths;
  if (config.objective.likelihood == Likelihood::kSoftmax && widths.back() == 1) {
    throw InputError(
        "objective.type: cross_entropy needs an output for each class; for a single output, choose mse or "
        "sigmoid_cross_entropy");
  }
  const ExampleShape shape{widths.front(), widths.back(), config.objective.likelihood != Likelihood::kGaussian};
  return open_examples(config.data, recipe.task == Task::kTrain, shape, config.eval_samples, recipe.notes);
}

void check_preview(const Recipe& recipe) {
  recipe.tokenizer.detokenizer();
  const int64_t length = std::ssize(recipe.encode_prompt({{"prompt", recipe.config.preview->prompt}}));
  if (length > recipe.config.data.seq_len) throw InputError("its {} tokens are more than data.seq_len", length);
}

}  // namespace

Recipe::Recipe(Config given, Task task) : config(std::move(given)), task(task) {
  const DataOptions& data = config.data;
  if (task == Task::kEvaluate && !config.model.from) {
    throw InputError(
        "model.from is missing. It names the model to evaluate; for this run's own, set the whole section: model={}",
        to_text({{"from", (config.output / "latest").string()}}));
  }
  if (task == Task::kEvaluate && data.eval.empty() && data.held_out == 0) {
    throw InputError("data.eval is missing. It names the data to evaluate on.");
  }
  if (task == Task::kTrain) refuse_output_in_data(config);
  corpus = config.model.mlp ? open_examples(*this) : config.objective.grpo ? open_prompts(*this) : open_tokens(*this);
  if (config.preview) at_place("eval.prompt", [&] { check_preview(*this); });
  if (task == Task::kEvaluate) return;

  timeline.emplace(Timeline::Sizes{corpus.train.size(), config.batch.global, config.batch.mini, data.seq_len,
                                   data.keep_tail, config.objective.iterations()},
                   config.duration);
  schedule = config.schedule({timeline->updates_in(timeline->total_steps()), [steps = *timeline](const Length& length) {
                                return steps.updates_in(steps.steps_in(length));
                              }});
}

ParameterTable Recipe::parameters() const {
  return transformer ? TransformerLayout(*transformer).table : config.model.mlp->parameters();
}

double Recipe::flops_per_token() const {
  return transformer ? transformer->flops_per_token(config.data.seq_len)
                     : 6 * static_cast<double>(parameters().count_parameters());
}

SampleShape Recipe::sample_shape() const {
  if (transformer) return {.seq_len = config.data.seq_len};
  const std::vector<int64_t>& widths = config.model.mlp->widths;
  return {.features = round_up(widths.front(), MlpShape::kWidthMultiple), .answers = widths.back()};
}

std::vector<int32_t> Recipe::encode_prompt(const Json& record) const {
  const Json& prompt = record["prompt"];
  std::vector<Message> messages;
  if (prompt.is_array()) add_messages(prompt, messages);
  std::vector<int32_t> ids =
      prompt.is_array() ? tokenizer.encode_prompt(messages) : tokenizer.encode_prompt(prompt.get<std::string>());
  if (ids.empty()) throw InputError("the prompt has no tokens");
  if (const int32_t highest = std::ranges::max(ids); highest >= transformer->vocab) {
    throw InputError("the prompt has the token {}, and the model's vocabulary is {}", highest, transformer->vocab);
  }
  return ids;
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
