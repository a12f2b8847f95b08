// Evaluates multiple-choice questions by the log-probability of each choice, whatever the run's objective is.
#pragma once

#include "comm/watchdog.h"
#include "model/layers/shared_prefixes.h"
#include "objectives/softmax.h"

namespace trainer {

class PrefixTree;
struct Question;

class MultipleChoice {
 public:
  explicit MultipleChoice(const ObjectiveParts& parts);

  // The totals of the set, or of as much of it as came before a vote to leave. `average` may be null. Collective.
  Totals evaluate(const Questions& questions, const WeightView* average, Watchdog& watchdog);
  static Metrics metrics(const Totals& totals, bool with_polyak);

 private:
  struct Share;

  // Takes the next one off the front of `rest`.
  Share take_share(std::span<const Question>& rest) const;
  // `rounds` is the most passes that any replica has. `suffix` is that of the statistics.
  void grade(const Share& share, int64_t rounds, const WeightView& weights, const std::string& suffix);
  // Appends the log-probability of each of its choices.
  void score(const PrefixTree& tree, const WeightView& weights, std::vector<double>& scores);

  Mesh mesh_;
  ModelInstance& model_;
  Backend& backend_;
  int64_t capacity_;  // of a pass, in tokens
  Statistics statistics_;
  Softmax softmax_;
  SharedPrefixes shared_;
  Tensor input_, input_on_host_;
  Tensor log_probabilities_, log_probabilities_on_host_;
};

}  // namespace trainer
