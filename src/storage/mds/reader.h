// Reads a data set in the MDS format of mosaicml-streaming, from a folder or a server.
#pragma once

#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/cache.h"
#include "storage/mds/files.h"
#include "storage/mds/prefetcher.h"
#include "storage/numbers.h"

namespace trainer {

class MdsShard;
struct MdsValue;

// Keeps its shard mapped and in the cache, so do not hold many for long.
class MdsSample {
 public:
  MdsSample(std::shared_ptr<const MdsShard> shard, int64_t index) : shard_(std::move(shard)), index_(index) {}

  std::optional<MdsValue> column(std::string_view name) const;
  // The shard and the sample's number in it. Errors about a sample or its values leave this to the caller.
  std::string place() const;

 private:
  std::shared_ptr<const MdsShard> shard_;
  int64_t index_;
};

// One column of one sample.
struct MdsValue {
  std::string_view encoding;
  std::string_view bytes;
  std::string_view name;
  MdsSample sample;  // keeps the views valid

  // An ndarray of integers, flattened, or `bytes` as int64, which is how llm-foundry used to write tokens.
  std::vector<int64_t> integers() const;
  // A scalar or an ndarray, flattened. It points into `bytes`.
  StoredNumbers numbers() const;
};

// Every const member may be used from many threads at once.
class MdsReader : public MdsFiles {
 public:
  // Reads only the index.
  MdsReader(const std::string& location, const CacheOptions& options);

  // Whether any shard has to be downloaded or expanded.
  bool uses_cache() const { return cache_.has_value(); }
  // Waits for the sample's shard if need be.
  MdsSample read(int64_t index) const;
  // Starts fetching these shards, the most urgent first, and returns at once. The list replaces that of the last call.
  // A shard stays in the cache until a later list leaves it out, so pass an empty one when done for a while; that call
  // cannot fail. A shard that cannot be fetched ahead is left to `read`, which tries again and reports the error.
  void prefetch(std::vector<int64_t> listed) const;
  // From now on, a `read` that has to wait throws instead. Lets the threads that read be joined promptly.
  void cancel() const { cancelled_.request_stop(); }

 private:
  struct Mapping {
    std::shared_future<std::shared_ptr<const MdsShard>> shard;
    int64_t last_use;
    std::shared_ptr<const void> permit;
  };

  std::shared_ptr<const MdsShard> mapped(int64_t shard) const;
  std::shared_ptr<const MdsShard> map(const MdsShardEntry& entry) const;
  Cache::Item item_for(const MdsShardEntry& entry, const std::stop_token& stop) const;
  void verify_once(const MdsShardEntry& entry, const fs::path& path) const;
  bool fetch_ahead(int64_t shard, const std::stop_token& stop) const;
  void unmap_unlisted(size_t kept) const;

  std::optional<Cache> cache_;
  mutable std::stop_source cancelled_;

  mutable std::mutex mutex_;
  mutable std::map<int64_t, Mapping> mappings_;
  mutable std::map<const MdsShardEntry*, std::string> verified_;  // the stamp that the file had then
  mutable int64_t uses_ = 0;
  mutable std::vector<int64_t> prefetch_list_;
  mutable std::optional<LockFile> wanted_;

  // Last, so that its threads end first.
  mutable Prefetcher prefetcher_{
      [this](int64_t shard, const std::stop_token& stop) { return fetch_ahead(shard, stop); }};
};

}  // namespace trainer
