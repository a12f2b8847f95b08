// The data sets that a config describes.
#pragma once

#include "data/formats.h"
#include "data/mixture.h"
#include "data/options.h"

namespace trainer {

struct EvalSet {
  std::string name;  // empty for the set of all entries without one
  Mixture samples;
};

struct Corpus {
  Mixture train;
  std::vector<EvalSet> eval;
};

// Opening takes two steps: what the files hold decides the tokenizer, and that the vocabulary of a new model.
class CorpusFiles {
 public:
  // Without `for_training`, the training data is touched only if part of it is held out.
  CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes);

  // The most demanding that any source has.
  Content content() const;
  std::optional<fs::path> prepared_with() const;
  // `eval_limit` is the most samples of each evaluation set.
  Corpus open(const Tokenizer& tokenizer, const Reading& reading, std::optional<int64_t> eval_limit) const;

 private:
  Samples training_samples(const SourceFiles& files, Dataset rows, std::vector<std::string>& notes) const;

  DataOptions options_;
  bool for_training_;
  std::vector<SourceFiles> train_;
  std::vector<SourceFiles> eval_;
};

}  // namespace trainer
