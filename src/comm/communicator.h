#pragma once

#include "kernels/tensor.h"

namespace trainer {

// Collectives over the ranks of a job, in place on a back end's tensors: NCCL for GPUs, a ring for CPUs.
//
// A collective starts once the work queued on the back end so far has finished, and runs beside whatever is queued
// next. Collectives run one after another, and every rank must ask for the same ones in the same order.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  // Sums fp32 or int64. All ranks get the same bits.
  virtual void all_reduce(const Tensor& tensor) = 0;
  // The tensor is as many equal parts as there are ranks. Part r gets its sum on rank r; the others become undefined.
  virtual void reduce_scatter(const Tensor& tensor) = 0;
  // Part r is sent from rank r to all others. Any element type.
  virtual void all_gather(const Tensor& tensor) = 0;

  // Work queued on the back end after this call sees the results of all earlier collectives.
  // With a GPU the host does not wait.
  virtual void join() = 0;
};

}  // namespace trainer
