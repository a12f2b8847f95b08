// A folder of downloaded or expanded shards that any number of readers and processes share, within a size limit.
//
// All that they know of each other is in locks, so a process that dies leaves no claim behind. A shard is
//   in use:  nothing evicts it, so the disk never holds a deleted shard that is still mapped;
//   wanted:  only a read that finds no other room evicts it; or
//   neither: it goes when room is needed, the least recently used first.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <stop_token>
#include <string_view>

#include "base/files.h"
#include "storage/lock_file.h"

namespace trainer {

struct CacheOptions {
  fs::path folder;
  int64_t limit_bytes = 0;
  // How long to bear a stalled download, a failing server, or a cache that is full of shards in use.
  std::chrono::milliseconds patience = std::chrono::seconds(30);
};

class Cache {
 public:
  struct Item {
    uint64_t key;  // different contents must have different keys
    int64_t bytes;
    std::function<void(File&)> write;  // overwrites the whole file, or throws
  };

  struct Lease {
    fs::path path;
    LockFile lock;  // marks the file as in use
  };

  // Refuses a limit that `largest_item` would not fit in.
  Cache(const CacheOptions& options, int64_t largest_item);

  // Waits for the item. While there is no room it calls `when_full`, which should give up the leases that it can.
  Lease get(const Item& item, const std::function<void()>& when_full, const std::stop_token& stop) const;
  // False if there is no room without evicting what is in use or wanted.
  bool try_fetch_ahead(const Item& item, const std::stop_token& stop) const {
    return fetch(item, Need::kLater, stop) == Room::kFound;
  }
  // The items are wanted for as long as the result lives.
  LockFile want(std::span<const uint64_t> keys) const;

 private:
  enum class Need : uint8_t { kNow, kLater };
  enum class Room : uint8_t { kFound, kHeldByDownloads, kHeldByReaders };

  fs::path path_of(uint64_t key, std::string_view extension) const;
  LockFile open_locks() const { return LockFile(folder_ / "locks"); }
  bool has(const Item& item) const;
  Room fetch(const Item& item, Need need, const std::stop_token& stop) const;
  Room make_room(int64_t bytes, Need need, LockFile& locks) const;

  CacheOptions options_;
  fs::path folder_;
};

}  // namespace trainer
