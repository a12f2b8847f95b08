#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

struct RunFile {
  fs::path history;
  std::string name = {};  // as much of the end of its path as tells it from the other runs
};

// Each path is a run's folder or its file of records. A run that is given twice counts once.
std::vector<RunFile> find_runs(const std::vector<std::string>& paths);

}  // namespace trainer
