// An algorithm is a small change to how a run trains, made at a named event of the loop.
#pragma once

#include <memory>

#include "base/options.h"
#include "data/batch.h"
#include "train/timeline.h"

namespace trainer {

class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // The step's whole batch, the same on every rank and not yet cut into mini- or micro-batches. It may be edited or
  // replaced, within `batch.global` samples of `data.seq_len` tokens.
  virtual void after_dataloader(const Timeline& timeline, int64_t steps_done, Batch& batch) const = 0;
};

using Algorithms = std::vector<std::shared_ptr<const Algorithm>>;

Algorithms read_algorithms(std::vector<Section> entries);

}  // namespace trainer
