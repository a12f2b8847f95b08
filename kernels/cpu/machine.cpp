#include "kernels/cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string_view>

#include "base/process/control_groups.h"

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
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr GroupFiles kVersion1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
                               "total_inactive_file "};
constexpr GroupFiles kVersion2{"memory.max", "memory.current", "active_file ", "inactive_file "};

int64_t room_in_group(const fs::path& folder, const GroupFiles& files) {
  const auto limit = number_in(folder / files.limit);
  if (!limit) return kNoLimit;
  // The usage includes cached files, which the kernel drops before it enforces the limit.
  const int64_t cache = number_in(folder / "memory.stat", files.active_cache).value_or(0) +
                        number_in(folder / "memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::clamp<int64_t>(number_in(folder / files.usage).value_or(0) - cache, 0, *limit);
}

}  // namespace

std::string processor_name(const std::string& root) {
  const std::string entry = text_after(fs::path(root) / "proc/cpuinfo", "model name");
  const size_t start = entry.find_first_not_of("\t :");
  return start == std::string::npos ? "CPU" : entry.substr(start);
}

int64_t available_memory(const std::string& root) {
  const auto kibibytes = number_in(fs::path(root) / "proc/meminfo", "MemAvailable:");
  int64_t room = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& [folder, is_version_2] : control_groups("memory", root)) {
    room = std::min(room, room_in_group(folder, is_version_2 ? kVersion2 : kVersion1));
  }
  return room;
}

}  // namespace trainer::cpu
