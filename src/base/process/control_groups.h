// The control groups that limit this process.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace trainer {

struct ControlGroup {
  std::filesystem::path folder;  // in a container, often only the outermost exists
  bool is_version_2 = false;
};

// Its own groups for a controller such as "cpu", and their ancestors, whose limits apply too. `root` is where /proc
// and /sys are found.
std::vector<ControlGroup> control_groups(const std::string& controller, const std::filesystem::path& root);

}  // namespace trainer
