#pragma once

#include <exception>

#include "metrics/log.h"
#include "train/engine.h"
#include "train/stopping.h"

namespace trainer {

struct Evaluations {
  std::vector<Evaluation> sets;
  std::optional<std::string> preview;  // on the first rank
  std::optional<Votes> cut_short;      // the votes to leave that came before the end, if any did

  bool is_finite() const;
  void report(int64_t step, const Config& config, Log& log) const;
};

// Evaluates the weights, and their average, on each set. If this rank cannot read, `unreadable` says why. Collective.
Evaluations evaluate(Engine& engine, const StopConditions& stop, std::exception_ptr& unreadable);

}  // namespace trainer
