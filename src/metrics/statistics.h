// A statistic is a sum and a count. All of a step's travel in one collective, and only the result can be read.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "kernels/exact_sum.h"
#include "kernels/memory.h"

namespace trainer {

// What a replica really worked on. Only one of its ranks may report that.
struct Counts {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;

  Counts& operator+=(const Counts& other) {
    samples += other.samples;
    tokens += other.tokens;
    targets += other.targets;
    return *this;
  }
};

// No rank decides alone: each says 0 or 1, and all act on the sums.
struct Votes {
  int64_t sigterm = 0;
  int64_t sigint = 0;
  int64_t sigusr1 = 0;
  int64_t stop = 0;        // the time is up, or there is a STOP file
  int64_t unreadable = 0;  // the next samples could not be read
  int64_t writing = 0;     // a checkpoint file is still being written
};

// Sums over the whole job, the same on every rank.
class Totals {
 public:
  const Counts& counts() const { return counts_; }
  const Votes& votes() const { return votes_; }
  // Means over the targets; absent without any.
  std::optional<double> loss() const { return mean(loss_); }
  std::optional<double> polyak_loss() const { return mean(polyak_loss_); }
  // One for each of the step's mini-batches.
  const std::vector<double>& gradient_norms() const { return gradient_norms_; }
  uint64_t weights_hash() const { return weights_hash_; }

  // Adds the losses and counts of further samples, and takes over their votes.
  Totals& operator+=(const Totals& later);

 private:
  friend class Statistics;
  using ExactSum = std::array<int64_t, exact_sum::kSlots>;

  Totals() = default;
  std::optional<double> mean(const ExactSum& sum) const;

  Counts counts_;
  Votes votes_;
  ExactSum loss_{};
  ExactSum polyak_loss_{};
  std::vector<double> gradient_norms_;
  uint64_t weights_hash_ = 0;
};

// The places on the device that operations add to.
class Statistics {
 public:
  Statistics(int64_t most_updates, Communicator* world, Backend& backend, Memory& memory);

  void clear() { backend_.zero(device_); }
  Tensor loss() const;
  Tensor polyak_loss() const;
  Tensor weights_hash() const;
  // Whoever adds to this also reduces it, since the update needs it.
  Tensor squared_norm(int64_t update) const;

  // Waits for the device; in a step nothing else does. Collective.
  Totals reduce(const Counts& counts, const Votes& votes, int64_t updates);
  // Waits for the device, for one update's norm.
  double wait_for_norm(int64_t update);

 private:
  Communicator* world_;
  Backend& backend_;
  Tensor device_;
  Tensor outgoing_;
  Tensor incoming_;
};

}  // namespace trainer
