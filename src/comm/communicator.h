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

class Communicator;

// Stands for one collective that has been started. A default-made ticket has nothing to wait for.
class [[nodiscard]] Ticket {
 public:
  Ticket() = default;
  Ticket(Communicator& issuer, uint64_t number) : issuer_(&issuer), number_(number) {}

  // Work that is queued on the back end after this call sees the results of that collective, and of those that its
  // communicator started before it. Later ones go on running. With a GPU the host does not wait.
  void wait() const;

 private:
  Communicator* issuer_ = nullptr;
  uint64_t number_ = 0;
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
  virtual Ticket all_reduce(const Tensor& tensor) = 0;
  // The tensor is as many equal parts as there are ranks. Part r gets its sum on rank r; the others become undefined.
  virtual Ticket reduce_scatter(const Tensor& tensor) = 0;
  // Part r is sent from rank r to all others. Any element type.
  virtual Ticket all_gather(const Tensor& tensor) = 0;

 private:
  friend class Ticket;

  // Collectives are numbered from 1, in the order in which they were started.
  virtual void wait_for(uint64_t number) = 0;
};

inline void Ticket::wait() const {
  if (issuer_ != nullptr) issuer_->wait_for(number_);
}

// A rank's place in a group. There is no communicator while memory is only being counted.
struct Group {
  int index = 0;
  int count = 1;
  Communicator* communicator = nullptr;
};

}  // namespace trainer
