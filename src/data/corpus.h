// The data sets that a config describes.
#pragma once

#include <functional>

#include "data/formats/source_files.h"
#include "data/listing.h"
#include "data/options.h"
#include "data/sampling/mixture.h"

namespace trainer {

// The files of `data.train` and `data.eval`, with none of the second among the first.
struct CorpusListing {
  using List = std::function<Listing(const DataOptions::Entry&)>;

  // Without `for_training`, `data.train` is listed only if part of it is held out.
  CorpusListing(const DataOptions& options, bool for_training, const List& list, std::vector<std::string>& notes);

  std::vector<Listing> train;  // by entry
  std::vector<Listing> eval;
};

class Questions;

struct EvalSet {
  std::string name;  // empty for the set of all entries without one
  Mixture samples = {};
  std::shared_ptr<const Questions> questions = {};  // the same samples, if they are multiple choice
};

struct Corpus {
  Mixture train;
  std::vector<EvalSet> eval;
  // What `data.eval_split` and `data.long_rows` came to, for the training data.
  bool is_split_at_random = false;
  bool has_dropped_rows = false;
  // Of tokens: of the training data, or without any, of the evaluation's.
  RecordSurvey survey = {};
  double target_share = 0;
};

// Holds out, mixes and names the rows of the entries of a CorpusListing, whatever kind they are. `eval_limit` is the
// most samples of each evaluation set. `to_samples` gets an entry's number and its training rows.
Corpus assemble_corpus(const DataOptions& options, bool for_training, const std::vector<EntryRows>& train,
                       const std::vector<EntryRows>& eval, std::optional<int64_t> eval_limit,
                       std::vector<std::string>& notes, const std::function<Samples(size_t, Dataset)>& to_samples = {});

// The files of a corpus of tokens. Opening takes two steps: what the files hold decides the tokenizer, and that the
// vocabulary of a new model.
class CorpusFiles {
 public:
  CorpusFiles(DataOptions options, bool for_training, std::vector<std::string>& notes);

  // The kind of content, among all sources, that demands the most of the tokenizer.
  Content content() const;
  std::vector<PreparedSet> prepared() const;
  // Among all sources. See SourceFiles::longest_row.
  int64_t longest_row(const Tokenizer& tokenizer, int64_t vocab, int64_t window = 0) const;
  Corpus open(const Tokenizer& tokenizer, const ReadContext& context, std::optional<int64_t> eval_limit) const;

 private:
  Samples training_samples(const SourceFiles& files, Dataset rows, const ReadContext& context) const;

  DataOptions options_;
  bool for_training_;
  std::vector<SourceFiles> train_;
  std::vector<SourceFiles> eval_;
};

}  // namespace trainer
