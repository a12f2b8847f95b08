#pragma once

#include <exception>

#include "metrics/log.h"
#include "train/engine.h"
#include "train/stopping.h"

namespace trainer {

// Logs the loss of the weights, and of their average if there is one, on each evaluation set. Each sample counts
// once. If a vote to stop or unreadable data cuts it short, nothing is logged and the votes that say so are returned; a
// rank that could not read also sets `unreadable`. Collective.
std::optional<Votes> evaluate(Engine& engine, int64_t step, const StopConditions& stop, Log& log,
                              std::exception_ptr& unreadable);

}  // namespace trainer
