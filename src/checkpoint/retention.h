// Which checkpoints stay, and the disk that they take.
#pragma once

#include "base/metric.h"
#include "config/recipe.h"

namespace trainer {

// The steps of the checkpoints that may go, now that a newer one is there.
std::vector<int64_t> prunable_checkpoints(const fs::path& output, int64_t keep, const Notebook& notebook);

struct DiskPlan {
  int64_t checkpoint_bytes = 0;
  // At one time, beyond those that are there. Saves by the clock or of a best evaluation may or may not come.
  int64_t certain_checkpoints = 0;
  int64_t most_checkpoints = 0;
  std::optional<int64_t> free_bytes;

  // Throws InputError if the run cannot save, and says so if it may not be able to.
  void require_room(const fs::path& output) const;
};

DiskPlan plan_disk(const Recipe& recipe, int64_t checkpoint_bytes);

}  // namespace trainer
