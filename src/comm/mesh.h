#pragma once

#include "comm/communicator.h"

namespace trainer {

// A rank's place in the job. Consecutive ranks form a replica, so that its traffic stays within a machine.
struct Mesh {
  static Mesh of(int rank, int ranks, int ranks_in_replica) {
    return {{rank, ranks},
            {rank % ranks_in_replica, ranks_in_replica},
            {rank / ranks_in_replica, ranks / ranks_in_replica}};
  }

  // What all ranks of a replica have alike must count once, and this one counts it.
  bool leads_replica() const { return tensor_parallel.index == 0; }

  Group world = {};
  Group tensor_parallel = {};  // the ranks of this replica, which split the model and work on the same samples
  Group data_parallel = {};    // one rank of each replica: those that hold the same part of the model
};

}  // namespace trainer
