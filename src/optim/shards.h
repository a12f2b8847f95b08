// How the flat vectors of a model are shared out over the replicas.
#pragma once

#include <vector>

#include "comm/communicator.h"
#include "kernels/operations.h"
#include "model/parameters.h"

namespace trainer {

// This replica among the others. There is no communicator while memory is only being counted.
struct Replicas {
  int index = 0;
  int count = 1;
  Communicator* communicator = nullptr;
};

// Consecutive elements of a flat vector, all with or all without weight decay.
struct Slice {
  int64_t first = 0;
  int64_t size = 0;
  int64_t packed_first = 0;  // where they are in a vector of this replica's slices alone
  bool decays = false;
};

// Each bucket is cut into one equal part for each replica. When `split`, a replica updates only its parts and keeps
// optimizer state only for them (ZeRO-1); otherwise it owns everything.
class Shards {
 public:
  Shards(const ParameterTable& table, const Replicas& replicas, bool split);

  // Parts are whole blocks of the norm, so that the norm is the same for any number of them.
  static int64_t granule(int replica_count) { return kNormBlock * replica_count; }

  const ParameterTable& table() const { return table_; }
  const Replicas& replicas() const { return replicas_; }
  bool split() const { return split_; }
  const std::vector<Slice>& parts() const { return parts_; }  // one for each bucket
  const std::vector<Slice>& owned() const { return owned_; }
  int64_t owned_size() const { return owned_.back().packed_first + owned_.back().size; }

  // Completes a flat vector of which each replica has filled what it owns.
  void gather(const Tensor& flat) const;

 private:
  const ParameterTable& table_;
  Replicas replicas_;
  bool split_;
  std::vector<Slice> parts_;
  std::vector<Slice> owned_;
};

}  // namespace trainer
