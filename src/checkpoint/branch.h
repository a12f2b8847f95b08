// Starting a run from the checkpoint of another. That one's folder is only read, so its job may still be running.
#pragma once

#include "config/run_identity.h"

namespace trainer {

// The manifest of the config's `branch`, with the progress that the new run takes over. Throws InputError if the
// checkpoint is damaged, or if a key that is not `allowed` to change would give its weights another meaning.
// Collective.
Manifest open_branch_point(const Config& config, RunIdentity& identity, const std::vector<std::string>& allowed,
                           Job& job);

// Gives the new run the other's records up to that step, if they lie beside the checkpoint.
void inherit_history(const Config& config, int64_t step);

}  // namespace trainer
