#pragma once

#include "config/recipe.h"
#include "metrics/log.h"

namespace trainer {

// 1 if a metric of that name should rise, and -1 if it should fall.
double better_direction(std::string_view metric);

// Finds the evaluation whose checkpoint is OUTPUT/best: by the metric that `early_stopping` watches, or else by the
// first set's loss or reward.
class BestEvaluation {
 public:
  explicit BestEvaluation(const Recipe& recipe);

  bool is_kept() const { return !key_.empty(); }
  // Whether this one is the best so far, which the notebook then remembers.
  bool is_beaten_by(int64_t step, std::span<const Evaluation> sets, Notebook& notebook) const;
  // By any metric and samples that the run has had.
  static bool is_a_best(int64_t step, const Notebook& notebook);

 private:
  std::string set_;
  std::string metric_;
  std::string key_;
};

}  // namespace trainer
