#include "optim/shards.h"

namespace trainer {
namespace {

// Part `index` of `count` of each bucket. Neighbours are merged, so that one operation covers them.
std::vector<Slice> cut_buckets(const ParameterTable& table, int index, int count) {
  std::vector<Slice> slices;
  int64_t packed = 0;
  for (const Bucket& bucket : table.buckets()) {
    const int64_t size = bucket.size / count;
    const int64_t first = bucket.first + index * size;
    if (!slices.empty() && slices.back().first + slices.back().size == first && slices.back().decays == bucket.decays) {
      slices.back().size += size;
    } else {
      slices.push_back({first, size, packed, bucket.decays});
    }
    packed += size;
  }
  return slices;
}

}  // namespace

Shards::Shards(const ParameterTable& table, const Replicas& replicas, bool split)
    : table_(table),
      replicas_(replicas),
      split_(split && replicas.count > 1),
      parts_(cut_buckets(table, replicas.index, replicas.count)),
      owned_(split_ ? parts_ : cut_buckets(table, 0, 1)) {}

void Shards::gather(const Tensor& flat) const {
  if (!split_) return;
  for (const Bucket& bucket : table_.buckets())
    replicas_.communicator->all_gather(flat.elements(bucket.first, bucket.size));
  replicas_.communicator->join();
}

}  // namespace trainer
