#pragma once

#include "checkpoint/training_state.h"

namespace trainer {

// Brings one whole tensor at a time to the host of one rank, from the parts that the ranks of its replica hold.
class Collector {
 public:
  Collector(const std::vector<SavedState>& states, const Group& replica, Backend& backend, Memory& memory);

  // Collective over the replica. Only a rank that gives `to` gets the values, by the next `synchronize`.
  void collect(const Parameter& parameter, const Tensor& flat, std::span<float> to = {});
  // The same, into memory of its own that lasts until the next call; or as a view, where the values lie whole already.
  std::span<const float> view(const Parameter& parameter, const Tensor& flat);

 private:
  void collect_parts(const Parameter& parameter, int64_t section, const Tensor& flat, std::span<float> to);

  Group replica_;
  Backend& backend_;
  Tensor on_device_;  // a few rows from each rank
  Tensor on_host_;    // the same
  Tensor whole_;
};

}  // namespace trainer
