// Claims on files of the token cache, and the removal of the others.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/error.h"
#include "data/listing.h"
#include "data/token_cache/token_file.h"
#include "storage/lock_file.h"

namespace trainer {
namespace {

constexpr const char* kClaimsFile = "claims.lock";

// Files share a number of locks, since the kernel searches them one by one. At worst that spares a file too many.
int64_t lock_of(const fs::path& path) {
  constexpr uint64_t kLocks = 1 << 14;
  const std::string name = path.filename();
  uint64_t key = 0;
  std::from_chars(name.data(), name.data() + name.size(), key, 16);
  return static_cast<int64_t>(key % kLocks);
}

// One descriptor serves all of a process's claims in a folder.
std::shared_ptr<LockFile> claims_in(const fs::path& folder) {
  static std::mutex mutex;
  static std::map<fs::path, std::weak_ptr<LockFile>> open;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<LockFile> claims = open[folder].lock();
  if (!claims) open[folder] = claims = std::make_shared<LockFile>(folder / kClaimsFile);
  return claims;
}

struct Entry {
  fs::path path;
  int64_t bytes;
  std::pair<int64_t, int64_t> last_use;
};

// The least recently used first, with those that a killed process left half written.
std::vector<Entry> list_entries(const fs::path& folder) {
  std::vector<Entry> entries;
  std::error_code absent;
  for (const fs::path& path : fs::directory_iterator(folder, absent)) {
    struct stat status {};
    if (!is_cache_file(path) || path.extension() == ".lock" || ::lstat(path.c_str(), &status) != 0) continue;
    entries.push_back({path, status.st_size, {status.st_atim.tv_sec, status.st_atim.tv_nsec}});
  }
  std::ranges::sort(entries, {}, &Entry::last_use);
  return entries;
}

bool remove_unless_claimed(const fs::path& path) {
  try {
    LockFile claims(path.parent_path() / kClaimsFile);
    if (!claims.try_lock(lock_of(path))) return false;
    std::error_code error;
    fs::remove(path.string() + ".lock", error);  // whoever waits for that one has a claim
    fs::remove(path, error);
    return !error;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::shared_ptr<const void> claim_token_file(const fs::path& path) {
  // Reading does not set the time of access on every mount. Failing to set it only spoils the order of eviction.
  const timespec times[] = {{.tv_sec = 0, .tv_nsec = UTIME_NOW}, {.tv_sec = 0, .tv_nsec = UTIME_OMIT}};
  ::utimensat(AT_FDCWD, path.c_str(), times, 0);
  try {
    std::shared_ptr<LockFile> claims = claims_in(path.parent_path());
    while (!claims->try_share(lock_of(path))) {  // only while a file is being removed
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return claims;
  } catch (const Error&) {
    return nullptr;  // a cache that is read-only, or has no locks, still serves
  }
}

void trim_token_cache(const fs::path& folder, int64_t limit_bytes) {
  const std::vector<Entry> entries = list_entries(folder);
  int64_t excess = -limit_bytes;
  for (const Entry& entry : entries) excess += entry.bytes;
  for (const Entry& entry : entries) {
    if (excess > 0 && remove_unless_claimed(entry.path)) excess -= entry.bytes;
  }
}

}  // namespace trainer
