#pragma once

#include <future>

#include "data/dataset.h"
#include "data/order.h"

namespace trainer {

// Reads whole steps, one ahead, on another thread. It knows nothing of ranks: each reads the same samples.
class Loader {
 public:
  // Without a seed, every epoch is in the data's own order.
  Loader(const Dataset& samples, std::optional<uint64_t> shuffle_seed) : samples_(samples), seed_(shuffle_seed) {}

  // The batch is the caller's to change, until the next call. `following` is what that call will ask for.
  Batch& load(const Stretch& stretch, const std::optional<Stretch>& following);

 private:
  void read(const Stretch& stretch, Batch& batch) const;

  const Dataset& samples_;
  std::optional<uint64_t> seed_;
  Batch current_;
  Batch ahead_;
  std::optional<Stretch> stretch_ahead_;
  std::future<void> reading_;  // last, so that it ends before what it writes to
};

}  // namespace trainer
