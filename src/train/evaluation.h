#pragma once

#include <exception>

#include "metrics/log.h"
#include "train/engine.h"
#include "train/stopping.h"
#include "train/watchdog.h"

namespace trainer {

struct Evaluations {
  std::vector<Evaluation> sets;
  std::optional<std::string> preview;  // on the first rank
  std::optional<Ending> cut_short;

  bool is_finite() const;
  void report(int64_t step, const Config& config, Log& log) const;
};

// Evaluates the weights, and their average, on each set. If this rank cannot read, `unreadable` says why. Collective.
Evaluations evaluate(Engine& engine, Watchdog& watchdog, std::exception_ptr& unreadable);

}  // namespace trainer
