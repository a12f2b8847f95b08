// Multiple-choice questions: records of `query`, `choices` and `gold`, tokenized as lm-evaluation-harness does it.
#pragma once

#include <array>

#include "data/corpus.h"

namespace trainer {

struct Choice {
  std::vector<int32_t> ids;  // of the query and then the choice: at most `seq_len` + 1
  int64_t targets = 0;       // the last so many are the choice's
  int64_t characters = 0;

  // What the model reads.
  std::span<const int32_t> inputs() const { return std::span(ids).first(ids.size() - 1); }
};

struct Question {
  std::vector<Choice> choices;
  int64_t gold = 0;
};

// They are held in memory. As a Source they only give their set a size and a fingerprint.
class Questions final : public Source {
 public:
  static constexpr std::array<std::string_view, 3> kMetrics = {"accuracy", "accuracy_norm", "gold_loss"};

  explicit Questions(std::vector<Question> all) : all_(std::move(all)) {}

  std::span<const Question> all() const { return all_; }

  int64_t size() const override { return std::ssize(all_); }
  void append(int64_t index, Batch& batch) const override;
  void identify(Hasher& hasher) const override;

 private:
  std::vector<Question> all_;
};

// Moves each entry of `options.eval` whose first record is a question to `options.questions`, so that the objective's
// reader never sees it.
void set_questions_apart(DataOptions& options);
// The most tokens that the model would read for any choice; 0 without questions.
int64_t longest_question(const DataOptions& options, const Tokenizer& tokenizer);
// They come after the corpus's other evaluation sets. `limit` is the most questions of each.
void add_question_sets(const DataOptions& options, const Tokenizer& tokenizer, const ReadContext& context,
                       std::optional<int64_t> limit, Corpus& corpus);

}  // namespace trainer
