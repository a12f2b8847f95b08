#pragma once

#include "kernels/tensor.h"

namespace trainer {

// A way to sort the ranks of a job into groups of `size`, whose members' numbers lie `stride` apart.
struct Grouping {
  int size = 1;
  int stride = 1;

  int index_of(int rank) const { return rank / stride % size; }
  int first_with(int rank) const { return rank - index_of(rank) * stride; }
};

// Collectives over a group of ranks, in place on a back end's tensors: NCCL for GPUs, a ring for CPUs.
//
// A collective starts once the work queued on the back end so far has finished, and runs beside whatever is queued
// next. Collectives run one after another, and every rank must ask for the same ones in the same order.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  // Sums fp32 or int64, and on GPUs bf16. All ranks get the same bits.
  virtual void all_reduce(const Tensor& tensor) = 0;
  // The tensor is as many equal parts as there are ranks. Part r gets its sum on rank r; the others become undefined.
  virtual void reduce_scatter(const Tensor& tensor) = 0;
  // Part r is sent from rank r to all others. Any element type.
  virtual void all_gather(const Tensor& tensor) = 0;

  // Work queued on the back end after this call sees the results of all earlier collectives.
  // With a GPU the host does not wait.
  virtual void join() = 0;
};

// A rank's place in a group. There is no communicator while memory is only being counted.
struct Group {
  int index = 0;
  int count = 1;
  Communicator* communicator = nullptr;
};

}  // namespace trainer
