// Reads a data set in the MDS format of mosaicml-streaming, from a folder or a server.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/watched_file.h"
#include "storage/cache.h"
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
class MdsReader {
 public:
  // True of any URL, and of a folder with an MDS index.json or that file itself.
  static bool is_at(const std::string& location);

  // Reads only the index.
  MdsReader(const std::string& location, const CacheOptions& cache);
  MdsReader(MdsReader&&) noexcept;
  MdsReader& operator=(MdsReader&&) noexcept;
  ~MdsReader();

  int64_t size() const { return shard_starts().back(); }
  // The first sample of each shard, then `size()`. A shard may be empty.
  std::span<const int64_t> shard_starts() const;
  // The size of a shard once it is expanded.
  int64_t shard_bytes(int64_t shard) const;
  // Whether any shard has to be downloaded or expanded.
  bool uses_cache() const;
  bool is_compressed() const;
  // The columns that the first shard has.
  const std::vector<std::string>& column_names() const;
  // Adds a hash of the index alone, so that all copies of a data set are alike.
  void identify(Hasher& hasher) const;
  // Also adds each shard's key in the cache, which changes with the content even where the index does not.
  void stamp(Hasher& hasher) const;
  // Whether the index has a hash for each shard. If not, only the next three members can tell two data sets of one
  // shape apart.
  bool has_hashes() const;
  // One for each shard, or none if they are on a server.
  const std::vector<WatchedFile>& local_files() const;
  // The address without its secrets, and the ETag and date of the index there. Both are empty for a folder.
  std::string server() const;
  const std::string& server_version() const;
  // A small file that lies beside the index, if there is one.
  std::optional<std::string> file_beside(const std::string& name) const;

  // Waits for the sample's shard if need be.
  MdsSample read(int64_t index) const;
  // Starts fetching these shards, the most urgent first, and returns at once. The list replaces that of the last call.
  // A shard stays in the cache until a later list leaves it out, so pass an empty one when done for a while; that call
  // cannot fail. A shard that cannot be fetched ahead is left to `read`, which tries again and reports the error.
  void prefetch(std::vector<int64_t> shards) const;
  // From now on, a `read` that has to wait throws instead. Lets the threads that read be joined promptly.
  void cancel() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace trainer
