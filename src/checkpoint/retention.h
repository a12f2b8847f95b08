// Which checkpoints stay, and the disk that they take.
#pragma once

#include "base/metric.h"
#include "config/recipe.h"

namespace trainer {

// The steps of the checkpoints that may go, now that a newer one is there.
std::vector<int64_t> prunable_checkpoints(const fs::path& output, int64_t keep, const Notebook& notebook);

// Whether the folder is a checkpoint or a milestone that nobody has edited or added to.
bool is_as_written(const fs::path& checkpoint);
// Frees its name. If it is as written, it is removed by way of `partial`; if not, it is renamed, with a note.
void vacate(const fs::path& checkpoint, const fs::path& partial);

struct DiskPlan {
  int64_t checkpoint_bytes = 0;
  // At one time, beyond those that are there. Saves by the clock or of a best evaluation may or may not come.
  int64_t certain_checkpoints = 0;
  int64_t most_checkpoints = 0;
  int64_t milestone_bytes = 0;  // of all that are still to come
  std::optional<int64_t> free_bytes;

  int64_t most_bytes() const { return most_checkpoints * checkpoint_bytes + milestone_bytes; }
  // Throws InputError if the run cannot save, and says so if it may not be able to.
  void require_room(const fs::path& output) const;
};

DiskPlan plan_disk(const Recipe& recipe, int64_t checkpoint_bytes);

}  // namespace trainer
