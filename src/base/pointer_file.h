// A name for a folder beside it, such as a run's `latest`: a symbolic link, or on a disk without those a file that
// holds the folder's name.
#pragma once

#include "base/files.h"

namespace trainer {

// Atomic. `target` is a name within the pointer's own folder.
void point_at(const fs::path& pointer, const fs::path& target);
// The folder that such a file names. Any other path is returned as it is.
fs::path follow_pointer(const fs::path& path);

}  // namespace trainer
