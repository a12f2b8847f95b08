// From what the user wrote to the files that it means.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

// A file; a folder, with all below it; or a pattern with `*`, `?`, `[...]` and `**`. The result is in byte order and
// never empty. Hidden files and folders are left out unless they are named.
std::vector<fs::path> list_files(const std::string& pattern);

// By their spelling alone.
bool lies_in(const fs::path& path, const fs::path& folder);

// The MDS data sets among these files. An index that was merged from those below it covers them.
std::vector<fs::path> outermost_mds_folders(const std::vector<fs::path>& files);

// In lower case, and without one that only says that the file is compressed: ".jsonl" for "A.JSONL.gz".
std::string extension_of(const fs::path& path);

}  // namespace trainer
