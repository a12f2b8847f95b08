// The corpus of a model that learns from rewards: JSONL records with a "prompt", and any other fields.
#pragma once

#include "data/corpus.h"

namespace trainer {

// `check` sees each record, whose "prompt" is by then known to be text or a list that `add_messages` takes. An
// InputError of its gets the file and line. `eval_limit` is the most samples of each evaluation set.
Corpus open_prompts(const DataOptions& options, bool for_training, const std::function<void(const Json& record)>& check,
                    std::optional<int64_t> eval_limit);

}  // namespace trainer
