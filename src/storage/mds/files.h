// The files of an MDS data set, in a folder or on a server, and how a shard gets from there into the cache.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "base/watched_file.h"
#include "storage/mds/index.h"
#include "storage/remote/remote.h"

namespace trainer {

class MdsFiles {
 public:
  // True of any URL, and of a folder with an MDS index.json or that file itself.
  static bool is_at(const std::string& location);

  int64_t size() const { return starts_.back(); }
  // The first sample of each shard, then `size()`. A shard may be empty.
  std::span<const int64_t> shard_starts() const { return starts_; }
  int64_t shard_with(int64_t sample) const { return std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1; }
  // The size of a shard once it is expanded.
  int64_t shard_bytes(int64_t shard) const { return shards_.at(shard).raw.bytes; }
  bool is_compressed() const { return std::ranges::any_of(shards_, &MdsShardEntry::is_compressed); }
  // The columns that the first shard has.
  const std::vector<std::string>& column_names() const;
  // Adds a hash of the index alone, so that all copies of a data set are alike.
  void identify(Hasher& hasher) const { hasher.add(index_digest_); }
  // Also adds each shard's key in the cache, which changes with the content even where the index does not.
  void stamp(Hasher& hasher) const;
  // Whether the index has a hash for each shard. If not, only the next three members can tell two data sets of one
  // shape apart.
  bool has_hashes() const;
  // One for each shard, or none if they are on a server.
  const std::vector<WatchedFile>& local_files() const { return local_files_; }
  // The address without its secrets, and the ETag and date of the index there. Both are empty for a folder.
  std::string server() const { return local_files_.empty() ? name_of({}) : ""; }
  const std::string& server_version() const { return index_version_; }
  // A small file that lies beside the index, if there is one.
  std::optional<std::string> file_beside(const std::string& name) const;

 protected:
  // Reads the index.
  MdsFiles(const std::string& location, std::chrono::milliseconds patience);

  const std::vector<MdsShardEntry>& shards() const { return shards_; }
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
  fs::file_time_type opened_ = fs::file_time_type::clock::now();
  std::optional<RemoteFolder> remote_;
  fs::path folder_;  // if there is no remote one
  std::vector<MdsShardEntry> shards_;
  std::vector<int64_t> starts_{0};
  std::vector<WatchedFile> local_files_;
  std::string index_digest_;
  std::string index_version_;  // as the server tells it
};

}  // namespace trainer
