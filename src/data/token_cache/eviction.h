// Keeps the token cache within a size, without taking a file from a job. Claims are locks, so a process that dies
// leaves none behind. Where there are no locks, nothing is removed.
#pragma once

#include <memory>

#include "base/files.h"

namespace trainer {

// Marks a file of the cache as just used, and keeps it there while the result lives. It need not exist yet.
std::shared_ptr<const void> claim_token_file(const fs::path& path);

// Removes files that nobody claims, the least recently used first, until the rest fit. Call it once the run has opened
// all that it needs.
void trim_token_cache(const fs::path& folder, int64_t limit_bytes);

}  // namespace trainer
