#pragma once

#include "objectives/objective.h"
#include "train/algorithms.h"

namespace trainer {

inline constexpr PlugIns kPlugIns{read_objective, read_algorithms};

}  // namespace trainer
