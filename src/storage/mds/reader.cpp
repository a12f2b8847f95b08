#include "storage/mds/reader.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/url.h"
#include "storage/file_part.h"
#include "storage/mds/files.h"
#include "storage/mds/prefetcher.h"
#include "storage/mds/shard.h"

namespace trainer {
namespace {

constexpr size_t kMostMappedInPlace = 1024;
// Each shard that is mapped from the cache takes a file descriptor, and room that no other process can reclaim.
constexpr size_t kLongestPrefetchList = 128;
constexpr size_t kMostMappedUnlisted = 2;

// As `mapping_permit`, for those descriptors: there may be more data sets than a process can have files open.
std::shared_ptr<const void> lease_permit() {
  constexpr int64_t kMostKept = 256;
  static const std::shared_ptr<const void> permit = std::make_shared<char>();
  return permit.use_count() <= kMostKept ? permit : nullptr;
}

}  // namespace

class MdsReader::State {
 public:
  State(const std::string& location, const CacheOptions& options) : files_(location, options.patience) {
    int64_t largest = 0;
    bool needs_cache = false;
    for (const MdsShardEntry& shard : files_.shards()) {
      starts_.push_back(starts_.back() + shard.samples);
      largest = std::max(largest, shard.raw.bytes);
      needs_cache = needs_cache || !files_.in_place(shard);
    }
    if (needs_cache) cache_.emplace(options, largest);
  }

  const MdsFiles& files() const { return files_; }
  std::span<const int64_t> starts() const { return starts_; }
  bool uses_cache() const { return cache_.has_value(); }
  void cancel() { cancelled_.request_stop(); }

  // Threads that ask for the same shard wait for the first of them, and share its failure too.
  std::shared_ptr<const MdsShard> mapped(int64_t shard) {
    std::unique_lock lock(mutex_);
    if (const auto found = mappings_.find(shard); found != mappings_.end()) {
      found->second.last_use = ++uses_;
      const auto result = found->second.shard;
      lock.unlock();
      return result.get();
    }
    std::shared_ptr<const void> permit = cache_ ? lease_permit() : mapping_permit();
    if (!permit && std::ranges::count(prefetch_list_, shard) == 0) {
      lock.unlock();
      return map(files_.shards()[shard]);
    }
    std::promise<std::shared_ptr<const MdsShard>> promise;
    mappings_[shard] = {promise.get_future(), ++uses_, std::move(permit)};
    unmap_unlisted(cache_ ? kMostMappedUnlisted : kMostMappedInPlace);
    lock.unlock();
    try {
      std::shared_ptr<const MdsShard> result = map(files_.shards()[shard]);
      promise.set_value(result);
      return result;
    } catch (...) {
      promise.set_exception(std::current_exception());
      lock.lock();
      mappings_.erase(shard);
      throw;
    }
  }

  void prefetch(std::vector<int64_t> shards) {
    if (!cache_) return;
    std::erase_if(shards, [this](int64_t shard) { return files_.shards().at(shard).samples == 0; });
    shards.resize(std::min(shards.size(), kLongestPrefetchList));
    const std::scoped_lock lock(mutex_);
    if (shards == prefetch_list_ && !shards.empty()) return;
    std::vector<uint64_t> keys(shards.size());
    std::ranges::transform(shards, keys.begin(), [this](int64_t i) { return files_.cache_key(files_.shards()[i]); });
    // Destructors pass an empty list, so that must not touch the cache's folder, which may be gone.
    if (keys.empty()) {
      wanted_.reset();
    } else {
      wanted_.emplace(cache_->want(keys));
    }
    prefetch_list_ = std::move(shards);
    unmap_unlisted(0);
    prefetcher_.replace_list(prefetch_list_);
  }

 private:
  struct Mapping {
    std::shared_future<std::shared_ptr<const MdsShard>> shard;
    int64_t last_use;
    std::shared_ptr<const void> permit;
  };

  Cache::Item item_for(const MdsShardEntry& entry, const std::stop_token& stop) const {
    return {files_.cache_key(entry), entry.raw.bytes, [this, &entry, stop](File& to) { files_.copy(entry, to, stop); }};
  }

  std::shared_ptr<const MdsShard> map(const MdsShardEntry& entry) {
    if (const std::optional<fs::path> path = files_.in_place(entry)) {
      auto shard = std::make_shared<MdsShard>(entry, *path, path->string(), std::nullopt);
      verify_once(entry, *path);
      return shard;
    }
    if (!cache_) throw InputError("{} has changed since the run began", files_.name_of(entry.raw));
    const auto give_up_room = [this] {
      const std::scoped_lock lock(mutex_);
      unmap_unlisted(0);
    };
    const std::stop_token stop = cancelled_.get_token();
    Cache::Lease lease = cache_->get(item_for(entry, stop), give_up_room, stop);
    return std::make_shared<MdsShard>(entry, lease.path, files_.name_of(entry.stored()), std::move(lease.lock));
  }

  // A shard without a permit is mapped for each sample, and hashing it as often would take far too long.
  void verify_once(const MdsShardEntry& entry, const fs::path& path) {
    Hasher hasher;
    WatchedFile(path).stamp(hasher);
    std::unique_lock lock(mutex_);
    if (verified_[&entry] == hasher.digest()) return;
    lock.unlock();
    MdsFiles::verify(entry, path);
    lock.lock();
    verified_[&entry] = hasher.digest();
  }

  bool fetch_ahead(int64_t shard, const std::stop_token& stop) const {
    const MdsShardEntry& entry = files_.shards()[shard];
    try {
      return !cache_ || files_.in_place(entry) || cache_->try_fetch_ahead(item_for(entry, stop), stop);
    } catch (const std::exception&) {
      return true;  // the trouble may be over by the time that the shard is read, and is reported then if not
    }
  }

  // Keeps the `kept` that were used last. The mutex must be held.
  void unmap_unlisted(size_t kept) {
    if (mappings_.size() <= kept) return;
    std::vector<std::pair<int64_t, int64_t>> by_last_use;
    for (const auto& [shard, mapping] : mappings_) {
      if (std::ranges::find(prefetch_list_, shard) == prefetch_list_.end())
        by_last_use.emplace_back(mapping.last_use, shard);
    }
    if (by_last_use.size() <= kept) return;
    const auto first_kept = by_last_use.end() - static_cast<ptrdiff_t>(kept);
    std::ranges::nth_element(by_last_use, first_kept);
    std::for_each(by_last_use.begin(), first_kept, [this](const auto& old) { mappings_.erase(old.second); });
  }

  MdsFiles files_;
  std::vector<int64_t> starts_{0};
  std::optional<Cache> cache_;
  std::stop_source cancelled_;

  std::mutex mutex_;
  std::map<int64_t, Mapping> mappings_;
  std::map<const MdsShardEntry*, std::string> verified_;  // the stamp that the file had then
  int64_t uses_ = 0;
  std::vector<int64_t> prefetch_list_;
  std::optional<LockFile> wanted_;

  // Last, so that its threads end first.
  Prefetcher prefetcher_{[this](int64_t shard, const std::stop_token& stop) { return fetch_ahead(shard, stop); }};
};

std::optional<MdsValue> MdsSample::column(std::string_view name) const {
  const MdsColumns& columns = shard_->columns();
  const size_t column = std::ranges::find(columns.names, name) - columns.names.begin();
  if (column == columns.names.size()) return std::nullopt;
  return MdsValue{columns.encodings[column], shard_->value(index_, column), columns.names[column], *this};
}

std::string MdsSample::place() const { return fmt::format("{}: sample {}", shard_->name(), index_); }

bool MdsReader::is_at(const std::string& location) { return is_url(location) || MdsFiles::is_local_index_at(location); }

MdsReader::MdsReader(const std::string& location, const CacheOptions& cache)
    : state_(std::make_unique<State>(location, cache)) {}
MdsReader::MdsReader(MdsReader&&) noexcept = default;
MdsReader& MdsReader::operator=(MdsReader&&) noexcept = default;
MdsReader::~MdsReader() = default;

std::span<const int64_t> MdsReader::shard_starts() const { return state_->starts(); }
int64_t MdsReader::shard_bytes(int64_t shard) const { return state_->files().shards().at(shard).raw.bytes; }
bool MdsReader::uses_cache() const { return state_->uses_cache(); }
void MdsReader::identify(Hasher& hasher) const { hasher.add(state_->files().index_digest()); }
void MdsReader::prefetch(std::vector<int64_t> shards) const { state_->prefetch(std::move(shards)); }
void MdsReader::cancel() const { state_->cancel(); }

void MdsReader::stamp(Hasher& hasher) const {
  identify(hasher);
  for (const MdsShardEntry& shard : state_->files().shards())
    hasher.add(static_cast<int64_t>(state_->files().cache_key(shard)));
}

bool MdsReader::is_compressed() const {
  return std::ranges::any_of(state_->files().shards(), &MdsShardEntry::is_compressed);
}

bool MdsReader::has_hashes() const {
  return std::ranges::none_of(state_->files().shards(),
                              [](const MdsShardEntry& shard) { return shard.raw.digest.empty(); });
}

const std::vector<WatchedFile>& MdsReader::local_files() const { return state_->files().local_files(); }
std::string MdsReader::server() const { return local_files().empty() ? state_->files().name_of({}) : ""; }
const std::string& MdsReader::server_version() const { return state_->files().index_version(); }
std::optional<std::string> MdsReader::file_beside(const std::string& name) const {
  return state_->files().file_beside(name);
}

const std::vector<std::string>& MdsReader::column_names() const {
  static const std::vector<std::string> none;
  const std::vector<MdsShardEntry>& shards = state_->files().shards();
  return shards.empty() ? none : shards.front().columns->names;
}

MdsSample MdsReader::read(int64_t index) const {
  if (index < 0 || index >= size()) throw Error("there is no sample {} in a data set of {}", index, size());
  const std::span<const int64_t> starts = shard_starts();
  const int64_t shard = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
  return {state_->mapped(shard), index - starts[shard]};
}

}  // namespace trainer
