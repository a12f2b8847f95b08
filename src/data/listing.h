// From what the user wrote to the files that it means.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

// A file; a folder, with all below it; or a pattern with `*`, `?`, `[...]` and `**`. The result is in byte order and
// never empty. Hidden files and folders are left out unless they are named.
std::vector<fs::path> list_files(const std::string& pattern);

struct Listing {
  std::vector<std::string> mds_sets = {};  // folders or URLs
  std::vector<fs::path> files = {};        // outside those folders
  std::vector<fs::path> labels = {};       // for arrays of examples: one for each of those files, or none
};

// The same, but a URL is allowed too, and the files of an MDS data set stand as one.
Listing list_data(const std::string& pattern);

// Whether a file only describes a data set or marks it as whole, as README.md and _SUCCESS do.
bool is_description(const fs::path& path);
// Leaves such files out, unless that would leave no file at all.
std::vector<fs::path> without_descriptions(std::vector<fs::path> files);

// What this program writes is no data, wherever it lies: a run that read it would have other data at each restart.

// Whether it is the `output` of some run, or a copy of one.
bool is_run_folder(const fs::path& folder);
// Whether it belongs to some `data.cache`. That goes by names, since the folder may hold the user's files too.
bool is_cache_file(const fs::path& path);

// In lower case, and without one that only says that the file is compressed: ".jsonl" for "A.JSONL.gz".
std::string extension_of(const fs::path& path);

}  // namespace trainer
