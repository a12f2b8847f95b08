// What a run computes. It follows from the config and the files that the config names, and from nothing else.
#pragma once

#include "data/corpus.h"
#include "train/config.h"
#include "train/timeline.h"

namespace trainer {

enum class Task : uint8_t { kTrain, kEvaluate };

struct SampleShape;

struct Recipe {
  Recipe(Config given, Task task);

  // The settings that make this run the one it is, as a config whose data is fingerprints instead of paths.
  Json identity() const;

  // Of either kind of model. The table is that of a single rank.
  ParameterTable parameters() const;
  int64_t layers() const { return transformer ? transformer->layers : config.model.mlp->layers(); }
  double flops_per_token() const;
  std::string config_json() const { return transformer ? transformer->config_json : config.model.mlp->config_json(); }
  SampleShape sample_shape() const;

  // The ids of a record's "prompt". Throws InputError unless the model can read them.
  std::vector<int32_t> encode_prompt(const Json& record) const;

  Config config;
  Task task;
  std::vector<std::string> notes;  // for the user, about the data
  Tokenizer tokenizer;
  std::optional<Architecture> transformer;  // or else the config has an MLP
  Corpus corpus;
  std::optional<Timeline> timeline;  // this and the schedule are for training only
  Schedule schedule;
};

// The keys, such as "batch.global", whose values differ. A key that only one side has does not count: either a
// `type` beside it differs too, or a later release has added it.
std::vector<std::string> differing_keys(const Json& one, const Json& other);

}  // namespace trainer
