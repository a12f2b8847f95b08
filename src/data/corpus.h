// The `data` section of the config, and the data sets that it describes.
#pragma once

#include "base/options.h"
#include "data/dataset.h"
#include "data/formats.h"

namespace trainer {

struct DataOptions {
  struct Entry {
    std::string path;
    std::string name;
  };

  std::vector<Entry> train;
  std::vector<Entry> eval;
  double held_out = 0;  // the fraction of each training source that is evaluated on instead
  int64_t seq_len = 0;
  std::string tokenizer;
  bool shuffle = true;
  bool keep_tail = true;
};

DataOptions read_data_options(Section data);

struct EvalSet {
  std::string name;  // empty for the set of all entries without one
  Dataset samples;
};

struct Corpus {
  Dataset train;
  std::vector<EvalSet> eval;
};

// Opening takes two steps, because whether there is text decides the vocabulary that ids are checked against.
class CorpusFiles {
 public:
  // Without `for_training`, the training data is touched only if part of it is held out.
  CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes);

  bool has_text() const;
  // `eval_limit` is the most samples of each evaluation set.
  Corpus open(const Reading& reading, std::optional<int64_t> eval_limit) const;

 private:
  DataOptions options_;
  bool for_training_;
  std::vector<SourceFiles> train_;
  std::vector<SourceFiles> eval_;
};

}  // namespace trainer
