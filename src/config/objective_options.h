// The `objective` section of the config, as the rest of a run sees it: by its traits, and never by its type.
#pragma once

#include <functional>
#include <memory>

#include "data/options.h"
#include "kernels/objectives.h"
#include "metrics/statistics.h"
#include "optim/methods.h"

namespace trainer {

class Objective;
struct ObjectiveParts;

struct TeacherOptions {
  fs::path from;
  bool quantizes = false;
};

struct ObjectiveOptions {
  // The metrics, each followed by that of the average.
  std::vector<std::string> evaluation_fields(bool with_polyak) const {
    std::vector<std::string> fields;
    for (const std::string& name : metrics) {
      fields.push_back(name);
      if (with_polyak) fields.push_back(name + "_polyak");
    }
    return fields;
  }

  std::string type;
  SampleKind sample_kind = SampleKind::kTokens;
  Likelihood likelihood = Likelihood::kSoftmax;
  bool generates = false;        // it trains on text that the model writes
  bool needs_reference = false;  // the weights that the run started from
  int64_t iterations = 1;        // how often each mini-batch is trained on
  int64_t rows_per_sample = 1;
  bool surveys_reference = false;  // without an adapter, it needs the reference only before its first step
  bool is_likelihood = true;       // whether its loss is the likelihood of given targets, which K-FAC assumes
  bool has_dropout = true;
  TuningRates tuning_rates;
  std::optional<TeacherOptions> teacher;

  StatisticNames statistics;         // "loss" is always among them
  std::vector<std::string> metrics;  // of its `eval` records. The first says which evaluation is the best.

  // Where samples are prompts: throws InputError if this one, of so many tokens, cannot be trained on.
  std::function<void(const Json& record, int64_t tokens, int64_t seq_len)> check_prompt;
  std::function<std::unique_ptr<Objective>(const ObjectiveParts&)> make;
};

}  // namespace trainer
