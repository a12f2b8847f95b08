// Collectives for the CPU: the ranks form a ring, and a worker thread passes a tensor's parts around it.
#pragma once

#include <algorithm>
#include <memory>

#include "comm/communicator.h"

namespace trainer {

class Channel;

// A part travels in pieces that are still in the cache when they are added.
inline constexpr int64_t kPieceBytes = 1 << 20;

struct ByteRange {
  int64_t first;
  int64_t size;

  ByteRange piece(int64_t index) const {
    return {first + index * kPieceBytes, std::clamp<int64_t>(size - index * kPieceBytes, 0, kPieceBytes)};
  }
};

// The way to the next rank, and from the one before.
class Neighbours {
 public:
  virtual ~Neighbours() = default;

  // Sends one range of the tensor, while what arrives replaces another or is added to it.
  virtual void pass_on(const Tensor& tensor, ByteRange out, ByteRange in, bool add) = 0;
  // From another thread: makes `pass_on` throw, now and from now on.
  virtual void interrupt() = 0;
  // After an interrupted collective: makes sure that nothing touches its tensor any more.
  virtual void sever() {}
};

void add_terms(DType dtype, void* sums, const void* terms, int64_t bytes);

std::unique_ptr<Communicator> ring_communicator(Channel& channel, const Grouping& grouping,
                                                std::unique_ptr<Neighbours> neighbours);

}  // namespace trainer
