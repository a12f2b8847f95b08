#pragma once

#include <algorithm>

#include "data/source.h"
#include "storage/mds.h"

namespace trainer {

// Gives a kind of source the size and the shards of an MDS data set.
template <class Base>
class MdsSource : public Base {
 public:
  template <class... Args>
  explicit MdsSource(std::shared_ptr<const MdsReader> reader, const Args&... args)
      : Base(args...), reader_(std::move(reader)) {}

  int64_t size() const final { return reader_->size(); }
  void abandon() const final { reader_->cancel(); }

  std::vector<int64_t> shard_starts() const final {
    return {reader_->shard_starts().begin(), reader_->shard_starts().end() - 1};
  }

  void expect(const std::vector<int64_t>& indices) const final {
    const std::span<const int64_t> starts = reader_->shard_starts();
    std::vector<int64_t> shards = indices;
    for (int64_t& index : shards) index = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
    reader_->prefetch(std::move(shards));
  }

 protected:
  const MdsReader& reader() const { return *reader_; }

 private:
  std::shared_ptr<const MdsReader> reader_;
};

}  // namespace trainer
