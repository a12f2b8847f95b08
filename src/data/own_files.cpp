#include "data/own_files.h"

#include <algorithm>
#include <fstream>

namespace trainer {

bool is_run_folder(const fs::path& folder) {
  constexpr std::string_view kOpening = R"({"event":"start","world_size":)";
  constexpr const char* kTraces[] = {"metrics.jsonl", "latest", "earlier-1"};
  std::error_code absent;
  const auto has = [&](const char* name) { return fs::exists(fs::symlink_status(folder / name, absent)); };
  if (has(".lock") && std::ranges::any_of(kTraces, has)) return true;
  // A copy may lack hidden files.
  if (!fs::is_regular_file(folder / "metrics.jsonl", absent)) return false;
  std::string start(kOpening.size(), '\0');
  std::ifstream(folder / "metrics.jsonl").read(start.data(), std::ssize(start));
  return start == kOpening;
}

bool is_cache_file(const fs::path& path) {
  constexpr size_t kKeyLength = 16;
  const std::string folder = path.parent_path().filename(), name = path.filename();
  const bool has_key = std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == kKeyLength;
  const std::string ending = has_key ? name.substr(kKeyLength) : "";
  if (folder == "tokens") {
    return name == "claims.lock" || ending == ".tokens" || ending == ".tokens.lock" ||
           ending.starts_with(".tokens.partial-");
  }
  if (folder == "mds-shards") return name == "locks" || ending == ".shard" || ending == ".part";
  return folder == "digests" && has_key && ending.empty();
}

}  // namespace trainer
