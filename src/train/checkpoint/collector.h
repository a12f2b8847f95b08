#pragma once

#include "comm/communicator.h"
#include "kernels/memory.h"
#include "train/checkpoint/checkpoint_files.h"

namespace trainer {

// Brings one whole tensor at a time to the host of one rank, from the parts that the ranks of its replica hold.
class Collector {
 public:
  Collector(const std::vector<SavedState>& states, const Group& replica, Backend& backend, Memory& memory);

  // Collective over the replica. Only a rank that gives `to` gets the values, by the next `synchronize`.
  void collect(const Piece& piece, const Tensor& flat, std::span<float> to = {});
  // The same, into memory of its own that lasts until the next call; or as a view, where the values lie whole already.
  std::span<const float> view(const Piece& piece, const Tensor& flat);

 private:
  void collect_parts(const Piece& piece, int64_t band, const Tensor& flat, std::span<float> to);

  Group replica_;
  Backend& backend_;
  Tensor on_device_;  // a few rows from each rank
  Tensor on_host_;    // the same
  Tensor whole_;
};

}  // namespace trainer
