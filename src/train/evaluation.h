#pragma once

#include "metrics/log.h"
#include "train/engine.h"

namespace trainer {

// Logs the loss of the weights, and of their average if there is one, on each evaluation set. Each sample counts
// once. If a signal cuts it short, nothing is logged and that signal is returned; otherwise 0. Collective.
int evaluate(Engine& engine, int64_t step, Log& log);

}  // namespace trainer
