// The libraries that carry collectives between several ranks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "comm/communicator.h"

namespace trainer {

class Backend;
class Channel;

// A communicator's connections outlive it. Closing them takes all ranks and could cut off one that is still
// receiving, so it waits for the orderly end of the job, and a job that fails never gets there.
struct Transport {
  std::unique_ptr<Communicator> communicator;
  std::function<void()> disconnect;
};

// For CPUs. Nothing unless each group's ranks can map the same memory, as those of one host can. Collective.
std::optional<Transport> connect_shared_memory(Channel& channel, const Grouping& grouping);

// Both are collective over the whole job, and throw InputError if the build lacks the library.
Transport connect_gloo(Channel& channel, const Grouping& grouping);
Transport connect_nccl(Channel& channel, const Grouping& grouping, Backend& backend);

inline void require_summable(const Tensor& tensor) {
  if (tensor.dtype != DType::kF32 && tensor.dtype != DType::kI64) {
    throw std::logic_error("collectives sum fp32 and int64 only");
  }
}

inline void require_equal_parts(const Tensor& tensor, int ranks) {
  if (tensor.size() % ranks != 0) throw std::logic_error("a tensor does not split evenly over the ranks");
}

}  // namespace trainer
