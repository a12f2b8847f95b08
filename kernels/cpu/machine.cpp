#include "kernels/cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string_view>

namespace trainer::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// The rest of the first line that starts with `key`; empty if there is none.
std::string text_after(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

std::optional<int64_t> number_in(const fs::path& file, std::string_view key = "") {
  int64_t number = 0;
  if (std::istringstream(text_after(file, key)) >> number) return number;
  return std::nullopt;
}

// The two versions of control groups keep the same facts under different names.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr GroupFiles kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                               "total_active_file ", "total_inactive_file "};
constexpr GroupFiles kVersion2{"sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "};

int64_t room_in_group(const fs::path& folder, const GroupFiles& files) {
  const auto limit = number_in(folder / files.limit);
  if (!limit) return kNoLimit;
  // The usage includes cached files, which the kernel drops before it enforces the limit.
  const int64_t cache = number_in(folder / "memory.stat", files.active_cache).value_or(0) +
                        number_in(folder / "memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::clamp<int64_t>(number_in(folder / files.usage).value_or(0) - cache, 0, *limit);
}

// Every ancestor's limit applies too. A container often sees only its own group, at the mount point.
int64_t room_under_ancestors(const fs::path& root, const fs::path& group, const GroupFiles& files) {
  fs::path folder = root / files.mount;
  int64_t room = room_in_group(folder, files);
  for (const fs::path& name : group.relative_path()) {
    folder /= name;
    room = std::min(room, room_in_group(folder, files));
  }
  return room;
}

int64_t room_in_control_groups(const fs::path& root) {
  int64_t room = kNoLimit;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(memberships, id, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, group)) {
    if (controllers.empty()) {
      room = std::min(room, room_under_ancestors(root, group, kVersion2));
    } else if (controllers.find("memory") != std::string::npos) {
      room = std::min(room, room_under_ancestors(root, group, kVersion1));
    }
  }
  return room;
}

}  // namespace

std::string processor_name(const std::string& root) {
  const std::string entry = text_after(fs::path(root) / "proc/cpuinfo", "model name");
  const size_t start = entry.find_first_not_of("\t :");
  return start == std::string::npos ? "CPU" : entry.substr(start);
}

int64_t available_memory(const std::string& root) {
  const auto kibibytes = number_in(fs::path(root) / "proc/meminfo", "MemAvailable:");
  const int64_t in_machine = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(in_machine, room_in_control_groups(root));
}

}  // namespace trainer::cpu
