#include "storage/mds/reader.h"

#include <algorithm>

#include "base/error.h"
#include "storage/file_part.h"
#include "storage/mds/shard.h"

namespace trainer {
namespace {

constexpr size_t kMostMappedInPlace = 1024;
// Each shard that is mapped from the cache takes a file descriptor, and room that no other process can reclaim.
constexpr size_t kLongestPrefetchList = 128;
constexpr size_t kMostMappedUnlisted = 2;
// Of those descriptors, in all: there may be more data sets than a process can have files open.
constexpr int64_t kMostLeases = 256;

}  // namespace

std::optional<MdsValue> MdsSample::column(std::string_view name) const {
  const MdsColumns& columns = shard_->columns();
  const size_t column = std::ranges::find(columns.names, name) - columns.names.begin();
  if (column == columns.names.size()) return std::nullopt;
  return MdsValue{columns.encodings[column], shard_->value(index_, column), columns.names[column], *this};
}

std::string MdsSample::place() const { return fmt::format("{}: sample {}", shard_->name(), index_); }

MdsReader::MdsReader(const std::string& location, const CacheOptions& options) : MdsFiles(location, options.patience) {
  if (std::ranges::all_of(shards(), [this](const MdsShardEntry& shard) { return in_place(shard).has_value(); })) return;
  int64_t largest = 0;
  for (const MdsShardEntry& shard : shards()) largest = std::max(largest, shard.raw.bytes);
  cache_.emplace(options, largest);
}

MdsSample MdsReader::read(int64_t index) const {
  if (index < 0 || index >= size()) throw Error("there is no sample {} in a data set of {}", index, size());
  const int64_t shard = shard_with(index);
  return {mapped(shard), index - shard_starts()[shard]};
}

// Threads that ask for the same shard wait for the first of them, and share its failure too.
std::shared_ptr<const MdsShard> MdsReader::mapped(int64_t shard) const {
  std::unique_lock lock(mutex_);
  if (const auto found = mappings_.find(shard); found != mappings_.end()) {
    found->second.last_use = ++uses_;
    const auto result = found->second.shard;
    lock.unlock();
    return result.get();
  }
  std::shared_ptr<const void> permit = cache_ ? permit_among<kMostLeases>() : mapping_permit();
  if (!permit && std::ranges::count(prefetch_list_, shard) == 0) {
    lock.unlock();
    return map(shards()[shard]);
  }
  std::promise<std::shared_ptr<const MdsShard>> promise;
  mappings_[shard] = {promise.get_future(), ++uses_, std::move(permit)};
  unmap_unlisted(cache_ ? kMostMappedUnlisted : kMostMappedInPlace);
  lock.unlock();
  try {
    std::shared_ptr<const MdsShard> result = map(shards()[shard]);
    promise.set_value(result);
    return result;
  } catch (...) {
    promise.set_exception(std::current_exception());
    lock.lock();
    mappings_.erase(shard);
    throw;
  }
}

void MdsReader::prefetch(std::vector<int64_t> listed) const {
  if (!cache_) return;
  std::erase_if(listed, [this](int64_t shard) { return shards().at(shard).samples == 0; });
  listed.resize(std::min(listed.size(), kLongestPrefetchList));
  const std::scoped_lock lock(mutex_);
  if (listed == prefetch_list_ && !listed.empty()) return;
  std::vector<uint64_t> keys(listed.size());
  std::ranges::transform(listed, keys.begin(), [this](int64_t i) { return cache_key(shards()[i]); });
  // Destructors pass an empty list, so that must not touch the cache's folder, which may be gone.
  if (keys.empty()) {
    wanted_.reset();
  } else {
    wanted_.emplace(cache_->want(keys));
  }
  prefetch_list_ = std::move(listed);
  unmap_unlisted(0);
  prefetcher_.replace_list(prefetch_list_);
}

Cache::Item MdsReader::item_for(const MdsShardEntry& entry, const std::stop_token& stop) const {
  return {cache_key(entry), entry.raw.bytes, [this, &entry, stop](File& to) { copy(entry, to, stop); }};
}

std::shared_ptr<const MdsShard> MdsReader::map(const MdsShardEntry& entry) const {
  if (const std::optional<fs::path> path = in_place(entry)) {
    auto shard = std::make_shared<MdsShard>(entry, *path, path->string(), std::nullopt);
    verify_once(entry, *path);
    return shard;
  }
  if (!cache_) throw InputError("{} has changed since the run began", name_of(entry.raw));
  const auto give_up_room = [this] {
    const std::scoped_lock lock(mutex_);
    unmap_unlisted(0);
  };
  const std::stop_token stop = cancelled_.get_token();
  Cache::Lease lease = cache_->get(item_for(entry, stop), give_up_room, stop);
  return std::make_shared<MdsShard>(entry, lease.path, name_of(entry.stored()), std::move(lease.lock));
}

// A shard without a permit is mapped for each sample, and hashing it as often would take far too long.
void MdsReader::verify_once(const MdsShardEntry& entry, const fs::path& path) const {
  Hasher hasher;
  WatchedFile(path).stamp(hasher);
  std::unique_lock lock(mutex_);
  if (verified_[&entry] == hasher.digest()) return;
  lock.unlock();
  verify(entry, path);
  lock.lock();
  verified_[&entry] = hasher.digest();
}

bool MdsReader::fetch_ahead(int64_t shard, const std::stop_token& stop) const {
  const MdsShardEntry& entry = shards()[shard];
  try {
    return !cache_ || in_place(entry) || cache_->try_fetch_ahead(item_for(entry, stop), stop);
  } catch (const std::exception&) {
    return true;  // the trouble may be over by the time that the shard is read, and is reported then if not
  }
}

// Keeps the `kept` that were used last. The mutex must be held.
void MdsReader::unmap_unlisted(size_t kept) const {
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

}  // namespace trainer
