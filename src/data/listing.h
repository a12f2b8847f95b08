// From what the user wrote to the files that it means.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

// A file; a folder, with all below it; or a pattern with `*`, `?`, `[...]` and `**`. The result is in byte order and
// never empty. Hidden files and folders are left out unless they are named.
std::vector<fs::path> list_files(const std::string& pattern);

}  // namespace trainer
