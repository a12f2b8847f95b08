#pragma once

#include <future>

#include "data/sampling/mixture.h"
#include "data/sampling/order.h"

namespace trainer {

// The order of a source's `number`-th pass. Without `shuffle` it is the source's own.
PassOrder order_of_pass(const Mixture& mixture, size_t source, int64_t number, const std::optional<Shuffle>& shuffle);

// Reads whole steps, one ahead, on another thread. It knows nothing of ranks: each reads the same samples.
class Loader {
 public:
  // Without `shuffle`, every pass over a source is in its own order.
  Loader(const Mixture& mixture, const std::optional<Shuffle>& shuffle)
      : mixture_(mixture), shuffle_(shuffle), passes_(mixture.sources().size()) {}
  ~Loader();

  // The batch is the caller's to change, until the next call. `following` is what that call will ask for.
  // Throws InputError if a file has changed under the run, and Interrupted if a signal asks the process to stop while
  // it waits for a download.
  Batch& load(const SampleRange& range, const std::optional<SampleRange>& following);

 private:
  // Only remembered because it takes a moment to make: it follows from the seed, the source and its number.
  struct Pass {
    int64_t number;
    PassOrder order;
    bool has_shards;
    int64_t window = -1;
    std::vector<int64_t> prefetched = {};  // the shards of that window and the next
  };

  void start_reading(const SampleRange& range);
  void finish_reading();
  void read(const SampleRange& range, Batch& batch);
  int64_t index_of(const Mixture::Draw& draw);
  Pass pass_of(size_t source, int64_t number) const;

  const Mixture& mixture_;
  std::optional<Shuffle> shuffle_;
  std::vector<std::optional<Pass>> passes_;  // by source
  Batch current_;
  Batch ahead_;
  std::optional<SampleRange> range_ahead_;
  std::future<void> reading_;  // last, so that it ends before what it writes to
};

}  // namespace trainer
