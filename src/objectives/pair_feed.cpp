#include "objectives/pair_feed.h"

#include <algorithm>

#include "base/hash.h"
#include "data/pairs.h"

namespace trainer {

PairFeed::PairFeed(const BatchSizes& sizes, uint64_t salt, const Recipe& recipe, const Mesh& mesh, Backend& backend,
                   Memory& memory)
    : sizes_(sizes),
      salt_(salt),
      replicas_(mesh.data_parallel),
      leads_replica_(mesh.leads_replica()),
      backend_(backend),
      rows_({2 * sizes.global, 2 * sizes.mini, 2 * sizes.micro, sizes.group}, recipe, mesh, backend, memory) {
  const int64_t pairs = sizes.largest_share(replicas_.count);
  // A pair may be a micro-batch, which ends a list of starts.
  starts_ = memory.take(Use::kInput, DType::kI32, 3 * pairs);
  starts_on_host_ = memory.take_host(Use::kInput, DType::kI32, 3 * pairs);
  reference_ = memory.take(Use::kInput, DType::kF32, pairs, 2);
  reference_on_host_ = memory.take_host(Use::kInput, DType::kF32, 2 * pairs);
}

uint64_t PairFeed::key_of(const Batch::Sample& pair) const {
  Hasher hasher;
  hasher.add(static_cast<int64_t>(salt_));
  for (const std::span<const int32_t> values : {pair.ids, pair.targets, pair.positions.last(1)})
    hasher.add({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  return std::max<uint64_t>(hasher.value(), 1);
}

LocalBatch PairFeed::send(const Batch& batch, const ReferenceSums* known) {
  const Batch rows = as_rows(batch);
  LocalBatch share = rows_.send(rows);
  share.counts.samples /= 2;
  for (Counts& counts : share.counts_by_mini) counts = {counts.samples / 2, counts.tokens, 0};

  sent_.clear();
  pairs_sent_ = 0;
  int32_t* const starts = starts_on_host_.data<int32_t>();
  int64_t used = 0, targets = 0;
  for (const auto& [first, count] : sizes_.micro_batches_of(replicas_, batch.size())) {
    if (batch.joined(first, count).ids.empty()) continue;
    const int64_t mini = first / sizes_.mini, first_start = used, first_pair = pairs_sent_;
    starts[used++] = 0;
    for (int64_t pair = first; pair < first + count; ++pair) {
      if (batch[pair].ids.empty()) continue;
      for (int64_t row = 2 * pair; row < 2 * pair + 2; ++row, ++used)
        starts[used] = starts[used - 1] + static_cast<int32_t>(rows.count_targets(row, 1));
      if (leads_replica_) share.counts_by_mini[mini].targets += rows.count_targets(2 * pair, 1);
      if (known != nullptr)
        std::ranges::copy(known->at(key_of(batch[pair])), reference_on_host_.data<float>() + 2 * pairs_sent_);
      ++pairs_sent_;
    }
    sent_.push_back({starts_.slice(first_start, used - first_start),
                     reference_.slice(first_pair, pairs_sent_ - first_pair), mini, targets});
    targets += starts[used - 1];
  }
  backend_.copy(starts_.head(used), starts_on_host_.head(used));
  if (known != nullptr) backend_.copy(reference_.head(pairs_sent_), reference_on_host_.head(2 * pairs_sent_));
  return share;
}

const PairFeed::Pairs& PairFeed::pairs_of(const MicroBatch& batch) const {
  return *std::ranges::lower_bound(sent_, batch.first_target, {}, &Pairs::first_target);
}

std::span<const ReferenceSums::Sums> PairFeed::fetch_reference() {
  backend_.copy(reference_on_host_.head(2 * pairs_sent_), reference_.head(pairs_sent_));
  backend_.synchronize();
  return {static_cast<const ReferenceSums::Sums*>(reference_on_host_.address), static_cast<size_t>(pairs_sent_)};
}

}  // namespace trainer
