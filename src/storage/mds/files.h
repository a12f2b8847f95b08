// The files of an MDS data set, in a folder or on a server, and how a shard gets from there into the cache.
#pragma once

#include <chrono>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/watched_file.h"
#include "storage/mds/index.h"
#include "storage/remote/remote.h"
#include "storage/remote/retry_budget.h"

namespace trainer {

class MdsFiles {
 public:
  static bool is_local_index_at(const fs::path& location);

  // Reads the index.
  MdsFiles(const std::string& location, std::chrono::milliseconds patience);

  const std::vector<MdsShardEntry>& shards() const { return shards_; }
  const std::string& index_digest() const { return index_digest_; }
  const std::string& index_version() const { return index_version_; }
  // These two are as MdsReader has them.
  const std::vector<WatchedFile>& local_files() const { return local_files_; }
  std::optional<std::string> file_beside(const std::string& name) const;

  // For messages.
  std::string name_of(const MdsFile& file) const;
  // The uncompressed shard, if it can be read where it is.
  std::optional<fs::path> in_place(const MdsShardEntry& shard) const;
  uint64_t cache_key(const MdsShardEntry& shard) const;
  // Writes the uncompressed shard from the start of `target`, and checks it against the index.
  void copy(const MdsShardEntry& shard, File& target, const std::stop_token& stop) const;
  // Holds a shard that is read in place to its hash, if the index has one.
  static void verify(const MdsShardEntry& shard, const fs::path& path);

 private:
  // Returns the file's version.
  std::string download_whole(const Request& request, std::string& text) const;
  void read_index(std::string_view text, const std::string& origin);

  std::chrono::milliseconds patience_;
  RetryBudget::Time opened_ = RetryBudget::Time::clock::now();
  std::optional<RemoteFolder> remote_;
  fs::path folder_;  // if there is no remote one
  std::vector<MdsShardEntry> shards_;
  std::vector<WatchedFile> local_files_;
  std::string index_digest_;
  std::string index_version_;  // as the server tells it
};

}  // namespace trainer
