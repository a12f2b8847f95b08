// Cuts a step into mini- and micro-batches, deals them to the replicas, and sends this one's share to the device.
#pragma once

#include "data/batch.h"
#include "metrics/statistics.h"
#include "model/transformer.h"
#include "optim/mesh.h"

namespace trainer {

// Micro-batches are cut before they are dealt, in turn, so each is the same wherever it runs.
struct Cut {
  int64_t global = 0;
  int64_t mini = 0;
  int64_t micro = 0;

  // The samples that `replica` gets of a mini-batch of `samples`.
  int64_t share(int64_t samples, int replica, int replicas) const;
};

struct MiniBatch {
  int64_t targets = 0;        // over all replicas
  int64_t micro_batches = 0;  // likewise
  std::vector<MicroBatch> mine;
  Counts my_counts;  // zero on all ranks of a replica but one
};

class Feed {
 public:
  Feed(const Cut& cut, int64_t seq_len, const Mesh& mesh, Backend& backend, Memory& memory);

  // Queues one copy for the whole share, behind whatever still uses the last one. The device must have been waited
  // for since the last call.
  std::vector<MiniBatch> send(const Batch& batch);
  const Cut& cut() const { return cut_; }

 private:
  struct Array {
    std::span<int32_t> host;
    Tensor device;
  };

  Array take(int64_t size);
  void pack(const Batch& batch, int64_t first, int64_t count, MiniBatch& mini);
  TokenGroups group_by_id(std::span<const int32_t> ids);

  Cut cut_;
  int64_t seq_len_;
  Mesh mesh_;
  Backend& backend_;
  Tensor host_;
  Tensor device_;
  int64_t used_ = 0;
  std::vector<int32_t> sorting_;
};

}  // namespace trainer
