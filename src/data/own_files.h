// What this program writes is no data, wherever it lies: a run that read it would have other data at each restart.
#pragma once

#include "base/files.h"

namespace trainer {

// Whether it is the `output` of some run, or a copy of one.
bool is_run_folder(const fs::path& folder);
// Whether it belongs to some `data.cache`. That goes by names, since the folder may hold the user's files too.
bool is_cache_file(const fs::path& path);

}  // namespace trainer
