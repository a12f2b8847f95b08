#pragma once

#include <exception>

#include "comm/watchdog.h"
#include "generate/generator.h"
#include "metrics/log.h"
#include "objectives/objective.h"
#include "train/multiple_choice.h"
#include "train/stopping.h"

namespace trainer {

struct Evaluations {
  std::vector<Evaluation> sets = {};
  std::optional<std::string> preview = {};  // on the first rank
  bool preview_is_reply = false;
  std::optional<Ending> cut_short;

  bool is_finite() const;
  void report(int64_t step, const Config& config, Log& log) const;
};

class Evaluator {
 public:
  Evaluator(Objective& objective, const ObjectiveParts& parts);

  // Once, in a run that is more than a plan.
  void prepare();
  bool has_work() const { return !recipe_.corpus.eval.empty() || previewer_; }
  // Evaluates the weights, and their average if there is one, on each set. If this rank cannot read, `unreadable` says
  // why. Collective.
  Evaluations evaluate(const State* average, Watchdog& watchdog, std::exception_ptr& unreadable);

 private:
  Totals evaluate_set(const Mixture& samples, const WeightView* average, Watchdog& watchdog,
                      std::exception_ptr& unreadable);
  std::string preview();

  const Recipe& recipe_;
  int rank_;
  ModelInstance& model_;
  Objective& objective_;
  Statistics& statistics_;
  std::optional<MultipleChoice> multiple_choice_;
  std::optional<Generator> previewer_;
};

}  // namespace trainer
