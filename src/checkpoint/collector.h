// Brings the values of a checkpoint's files to the hosts of the ranks that write them, from whichever ranks hold them.
//
// It goes in rounds. In each, every writer gets its next chunk, so the writers work side by side and no rank needs
// room for more than a chunk. All ranks must go through all rounds.
#pragma once

#include "checkpoint/training_state.h"

namespace trainer {

class Collector {
 public:
  Collector(std::vector<SavedState> states, const Mesh& mesh, Backend& backend, Memory& memory);

  const std::vector<SavedState>& states() const { return states_; }
  // In all the files that this rank writes.
  int64_t own_elements() const;

  // Runs a round, and waits for it. Returns this rank's chunk, which lasts until the next call: some rows of a
  // parameter, in the order of the states, their files and their parameters.
  std::span<const float> next();
  // Runs the remaining rounds, and is then ready to start again. This rank's chunks go end to end into `to`, if given.
  void finish(float* to = nullptr);

 private:
  struct Chunk {
    const State* state;
    const Parameter* parameter;
    int64_t first_row;
    int64_t rows;

    int64_t size() const { return rows * parameter->cols; }
  };

  // Returns how many elements this rank got.
  int64_t run_round(float* to);
  // `to` is null on all ranks but the writer.
  void collect_rows(const Chunk& chunk, float* to);
  void collect_parts(const Chunk& chunk, bool is_my_replica, float* to);

  std::vector<SavedState> states_;
  Mesh mesh_;
  Backend& backend_;
  std::vector<std::vector<Chunk>> chunks_;  // by writer
  size_t round_ = 0;
  Tensor from_replicas_;       // on the device: a chunk of a sharded state
  Tensor parts_, host_parts_;  // a few rows from each rank of the replica
  Tensor on_host_;
};

}  // namespace trainer
