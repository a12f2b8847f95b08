#include "metrics/statistics.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace trainer {
namespace {

using exact_sum::kSlots;

struct Tally {
  Counts counts;
  Votes votes;
};

// Everything is an int64, so the sum over the ranks is the same in any order.
constexpr int64_t kTallySize = sizeof(Tally) / sizeof(int64_t);
constexpr int64_t kLoss = kTallySize;
constexpr int64_t kPolyakLoss = kLoss + kSlots;
constexpr int64_t kWeightsHash = kPolyakLoss + kSlots;
constexpr int64_t kNorms = kWeightsHash + 1;  // all before this is reduced at the end of the step

constexpr int64_t norm_place(int64_t update) { return kNorms + update * kSlots; }

}  // namespace

std::optional<double> Totals::mean(const ExactSum& sum) const {
  if (counts_.targets == 0) return std::nullopt;
  return exact_sum::value_of(sum.data()) / static_cast<double>(counts_.targets);
}

Totals& Totals::operator+=(const Totals& later) {
  counts_ += later.counts_;
  votes_ = later.votes_;
  for (int slot = 0; slot < kSlots; ++slot) {
    loss_[slot] += later.loss_[slot];
    polyak_loss_[slot] += later.polyak_loss_[slot];
  }
  return *this;
}

Statistics::Statistics(int64_t most_updates, Communicator* world, Backend& backend, Memory& memory)
    : world_(world),
      backend_(backend),
      device_(memory.take(Use::kScratch, DType::kI64, norm_place(most_updates))),
      outgoing_(memory.take_host(Use::kScratch, DType::kI64, kTallySize)),
      incoming_(memory.take_host(Use::kScratch, DType::kI64, norm_place(most_updates))) {}

Tensor Statistics::loss() const { return device_.elements(kLoss, kSlots); }
Tensor Statistics::polyak_loss() const { return device_.elements(kPolyakLoss, kSlots); }
Tensor Statistics::weights_hash() const { return device_.elements(kWeightsHash, 1); }
Tensor Statistics::squared_norm(int64_t update) const { return device_.elements(norm_place(update), kSlots); }

Totals Statistics::reduce(const Counts& counts, const Votes& votes, int64_t updates) {
  Tally tally{counts, votes};
  std::memcpy(outgoing_.address, &tally, sizeof tally);
  backend_.copy(device_.head(kTallySize), outgoing_);
  world_->all_reduce(device_.head(kNorms));
  world_->join();
  backend_.copy(incoming_, device_);
  backend_.synchronize();

  const int64_t* sums = incoming_.data<int64_t>();
  std::memcpy(static_cast<void*>(&tally), sums, sizeof tally);
  Totals totals;
  totals.counts_ = tally.counts;
  totals.votes_ = tally.votes;
  std::copy_n(sums + kLoss, kSlots, totals.loss_.begin());
  std::copy_n(sums + kPolyakLoss, kSlots, totals.polyak_loss_.begin());
  totals.weights_hash_ = static_cast<uint64_t>(sums[kWeightsHash]);
  for (int64_t update = 0; update < updates; ++update) {
    totals.gradient_norms_.push_back(std::sqrt(exact_sum::value_of(sums + norm_place(update))));
  }
  return totals;
}

double Statistics::wait_for_norm(int64_t update) {
  backend_.copy(incoming_.head(kSlots), squared_norm(update));
  backend_.synchronize();
  return std::sqrt(exact_sum::value_of(incoming_.data<int64_t>()));
}

}  // namespace trainer
