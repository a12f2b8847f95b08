// The corpus of a model that maps vectors to vectors.
#pragma once

#include "data/corpus.h"

namespace trainer {

// What the model takes and gives.
struct ExampleShape {
  int64_t inputs = 0;
  int64_t outputs = 0;
  // Whether a label of one value is a class. With one output, a number is still the answer itself, and two names
  // become 0 and 1.
  bool label_is_class = false;
};

// Reads IDX, .npy, CSV and MDS. `eval_limit` is the most samples of each evaluation set.
Corpus open_examples(const DataOptions& options, bool for_training, const ExampleShape& shape,
                     std::optional<int64_t> eval_limit, std::vector<std::string>& notes);

}  // namespace trainer
