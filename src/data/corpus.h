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

// The entries of `data.train` that a command reads: without `for_training`, none unless part of them is held out.
std::span<const DataOptions::Entry> training_entries(const DataOptions& options, bool for_training);

// Holds out, mixes and names the rows that those entries and the ones of `data.eval` have, whatever kind they are.
// `eval_limit` is the most samples of each evaluation set. `to_samples` gets an entry's number and its training rows.
Corpus assemble_corpus(const DataOptions& options, bool for_training, const std::vector<Dataset>& train,
                       const std::vector<Dataset>& eval, std::optional<int64_t> eval_limit,
                       const std::function<Samples(size_t, Dataset)>& to_samples = {});

// The files of a corpus of tokens. Opening takes two steps: what the files hold decides the tokenizer, and that the
// vocabulary of a new model.
class CorpusFiles {
 public:
  CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes);

  // The most demanding that any source has.
  Content content() const;
  std::optional<fs::path> prepared_with() const;
  Corpus open(const Tokenizer& tokenizer, const Reading& reading, std::optional<int64_t> eval_limit) const;

 private:
  Samples training_samples(const SourceFiles& files, Dataset rows, std::vector<std::string>& notes) const;

  DataOptions options_;
  bool for_training_;
  std::vector<SourceFiles> train_;
  std::vector<SourceFiles> eval_;
};

}  // namespace trainer
