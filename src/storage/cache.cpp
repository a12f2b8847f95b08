#include "storage/cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "storage/remove_at_exit.h"
#include "storage/waiting.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

constexpr auto kLockPoll = 5ms;
constexpr auto kRoomPoll = 50ms;
constexpr std::string_view kWhole = ".shard";
// Has its final size from the start, which is how a download reserves its room.
constexpr std::string_view kPartial = ".part";

// Whoever creates, renames or removes a file holds this lock, so that a listing adds up.
constexpr int64_t kFolderLock = 0;
enum class Claim : uint8_t { kWriting = 1, kInUse = 2, kWanted = 3 };

// Drops a few of the key's bits to fit a file offset.
int64_t lock_of(uint64_t key, Claim claim) { return static_cast<int64_t>(key >> 4 << 2) + static_cast<int>(claim); }

void wait_to_lock(LockFile& locks, int64_t number, const std::stop_token& stop) {
  while (!locks.try_lock(number)) wait_for(kLockPoll, stop);
}

std::string file_name(uint64_t key, std::string_view extension) { return fmt::format("{:016x}{}", key, extension); }

// The time of modification serves as that of the last use. Failing to set it only spoils the order of eviction.
void mark_as_used(const fs::path& path) {
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
}

struct Entry {
  fs::path path;
  uint64_t key;
  bool is_partial;
  int64_t bytes;
  std::pair<int64_t, int64_t> last_use;
};

// The least recently used first. A file that the cache would not have made is neither counted nor touched.
std::vector<Entry> list_entries(const fs::path& folder) {
  std::vector<Entry> entries;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    uint64_t key = 0;
    std::from_chars(name.data(), name.data() + name.size(), key, 16);
    const bool is_partial = name == file_name(key, kPartial);
    if (!is_partial && name != file_name(key, kWhole)) continue;
    struct stat status {};
    if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    entries.push_back({path, key, is_partial, status.st_size, {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}});
  }
  std::ranges::sort(entries, {}, &Entry::last_use);
  return entries;
}

// Listing the folder for each of very many small shards would take time by their square. So a long listing that finds
// room vouches for some more shards of this process, within a share of that room too small to matter to others.
class SpareRoom {
 public:
  void grant(const fs::path& folder, int64_t entries, int64_t free_bytes) {
    constexpr int64_t kLongListing = 256;
    const std::scoped_lock lock(mutex_);
    grants_[folder] = {entries < kLongListing ? 0 : entries / 8, free_bytes / 1024};
  }

  bool take(const fs::path& folder, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    Grant& grant = grants_[folder];
    grant.bytes -= bytes;
    return --grant.shards >= 0 && grant.bytes >= 0;
  }

 private:
  struct Grant {
    int64_t shards = 0;
    int64_t bytes = 0;
  };

  std::mutex mutex_;
  std::map<fs::path, Grant> grants_;
};

}  // namespace

Cache::Cache(const CacheOptions& options, int64_t largest_item)
    : options_(options), folder_(options.folder / "mds-shards") {
  if (largest_item > options.limit_bytes) {
    throw InputError("data.cache_gib is {}, less than a single shard of {}", format_bytes(options.limit_bytes),
                     format_bytes(largest_item));
  }
  // The data may have taken keys to fetch, so other users are kept out.
  if (!make_private_folder(folder_)) throw InputError("data.cache: cannot make {}", folder_.string());
}

Cache::Lease Cache::get(const Item& item, const std::function<void()>& when_full, const std::stop_token& stop) const {
  // Claimed before it is looked for, so that it cannot go in between.
  Lease lease{path_of(item.key, kWhole), open_locks()};
  while (!lease.lock.try_share(lock_of(item.key, Claim::kInUse))) wait_for(kLockPoll, stop);
  std::chrono::milliseconds waited{};
  for (Room room; (room = fetch(item, Need::kNow, stop)) != Room::kFound; wait_for(kRoomPoll, stop)) {
    if (waited > options_.patience) {
      throw InputError(
          "data.cache_gib of {} is too small: the shards that are being read fill {}, and another of {} is needed",
          format_bytes(options_.limit_bytes), folder_.string(), format_bytes(item.bytes));
    }
    when_full();
    if (room == Room::kHeldByReaders) waited += kRoomPoll;
  }
  mark_as_used(lease.path);
  return lease;
}

LockFile Cache::want(std::span<const uint64_t> keys) const {
  LockFile locks = open_locks();
  for (const uint64_t key : keys) locks.try_share(lock_of(key, Claim::kWanted));  // nobody takes these for itself
  return locks;
}

fs::path Cache::path_of(uint64_t key, std::string_view extension) const { return folder_ / file_name(key, extension); }

bool Cache::has(const Item& item) const {
  std::error_code missing;
  return fs::file_size(path_of(item.key, kWhole), missing) == static_cast<uintmax_t>(item.bytes);
}

Cache::Room Cache::fetch(const Item& item, Need need, const std::stop_token& stop) const {
  if (has(item)) return Room::kFound;
  LockFile writing = open_locks();
  wait_to_lock(writing, lock_of(item.key, Claim::kWriting), stop);
  if (has(item)) return Room::kFound;

  const fs::path partial = path_of(item.key, kPartial);
  const fs::path whole = path_of(item.key, kWhole);
  const RemoveAtExit unless_renamed(partial);
  std::optional<File> file;
  {
    LockFile locks = open_locks();
    wait_to_lock(locks, kFolderLock, stop);
    fs::remove(partial);  // left by a process that was killed
    fs::remove(whole);    // of the wrong size
    if (const Room room = make_room(item.bytes, need, locks); room != Room::kFound) return room;
    file.emplace(File::create_private(partial));
    file->truncate(item.bytes);
  }
  item.write(*file);
  file->sync();
  mark_as_used(partial);

  LockFile locks = open_locks();
  wait_to_lock(locks, kFolderLock, stop);
  fs::rename(partial, whole);
  return Room::kFound;
}

Cache::Room Cache::make_room(int64_t bytes, Need need, LockFile& locks) const {
  static SpareRoom spare;
  if (spare.take(folder_, bytes)) return Room::kFound;

  int64_t excess = bytes - options_.limit_bytes;
  bool has_downloads = false;
  std::vector<Entry> entries;
  for (Entry& entry : list_entries(folder_)) {
    if (entry.is_partial && !locks.is_held_by_others(lock_of(entry.key, Claim::kWriting))) {
      fs::remove(entry.path);
      continue;
    }
    excess += entry.bytes;
    has_downloads |= entry.is_partial;
    if (!entry.is_partial) entries.push_back(std::move(entry));
  }
  spare.grant(folder_, std::ssize(entries), -excess);

  std::vector<fs::path> evicted;
  const auto evict_unless_in_use = [&](const Entry& entry) {
    if (excess <= 0 || !locks.try_lock(lock_of(entry.key, Claim::kInUse))) return;
    evicted.push_back(entry.path);
    excess -= entry.bytes;
  };
  std::vector<Entry> wanted;
  for (size_t i = 0; i < entries.size() && excess > 0; ++i) {
    if (!locks.is_held_by_others(lock_of(entries[i].key, Claim::kWanted))) {
      evict_unless_in_use(entries[i]);
    } else if (need == Need::kNow) {
      wanted.push_back(entries[i]);
    }
  }
  // What was fetched last is needed last.
  std::for_each(wanted.rbegin(), wanted.rend(), evict_unless_in_use);

  // Nothing goes unless that is enough, or it would be fetched and evicted again for as long as the wait lasts.
  if (excess > 0) return has_downloads ? Room::kHeldByDownloads : Room::kHeldByReaders;
  for (const fs::path& path : evicted) fs::remove(path);
  return Room::kFound;
}

}  // namespace trainer
