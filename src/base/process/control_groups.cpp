#include "base/process/control_groups.h"

#include <algorithm>
#include <fstream>

#include "base/text.h"

namespace trainer {

std::vector<ControlGroup> control_groups(const std::string& controller, const std::filesystem::path& root) {
  std::vector<ControlGroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  // A line is "number:controllers:path", and version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && std::ranges::count(split(controllers, ','), controller) == 0) continue;
    std::filesystem::path folder = root / "sys/fs/cgroup" / (is_version_2 ? "" : controller);
    groups.push_back({folder, is_version_2});
    for (const auto& name : std::filesystem::path(path).relative_path())
      groups.push_back({folder /= name, is_version_2});
  }
  return groups;
}

}  // namespace trainer
