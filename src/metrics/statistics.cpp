#include "metrics/statistics.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

namespace trainer {
namespace {

using exact_sum::kSlots;

struct Tally {
  Counts counts;
  Votes votes;
};

// Everything is an int64, so the sum over the ranks is the same in any order.
constexpr int64_t kTallySize = sizeof(Tally) / sizeof(int64_t);
constexpr int64_t place_of(Statistic statistic) { return kTallySize + static_cast<int64_t>(statistic) * kSlots; }
constexpr int64_t kFromHost = place_of(Statistic::kLoss);
constexpr int64_t kWeightsHash = kTallySize + kStatistics * kSlots;
constexpr int64_t kNorms = kWeightsHash + 1;  // all before this is reduced at the end of the step

constexpr int64_t norm_place(int64_t update) { return kNorms + update * kSlots; }

}  // namespace

std::optional<double> Totals::mean(Statistic statistic, int64_t count) const {
  if (count == 0) return std::nullopt;
  return exact_sum::value_of(&sums_[place_of(statistic) - kTallySize]) / static_cast<double>(count);
}

Totals& Totals::operator+=(const Totals& later) {
  counts_ += later.counts_;
  votes_ = later.votes_;
  std::ranges::transform(sums_, later.sums_, sums_.begin(), std::plus());
  return *this;
}

Statistics::Statistics(int64_t most_updates, Communicator* world, Backend& backend, Memory& memory)
    : world_(world),
      backend_(backend),
      device_(memory.take(Use::kScratch, DType::kI64, norm_place(most_updates))),
      outgoing_(memory.take_host(Use::kScratch, DType::kI64, kFromHost)),
      incoming_(memory.take_host(Use::kScratch, DType::kI64, norm_place(most_updates))) {}

void Statistics::clear() {
  backend_.zero(device_);
  std::fill_n(outgoing_.data<int64_t>(), kFromHost, 0);
}

Tensor Statistics::operator[](Statistic statistic) const { return device_.elements(place_of(statistic), kSlots); }
Tensor Statistics::weights_hash() const { return device_.elements(kWeightsHash, 1); }
Tensor Statistics::squared_norm(int64_t update) const { return device_.elements(norm_place(update), kSlots); }

void Statistics::add(Statistic statistic, float value) {
  const exact_sum::Term term = exact_sum::term_of(value);
  outgoing_.elements(place_of(statistic), kSlots).data<int64_t>()[term.slot] += term.amount;
}

void Statistics::start_reduction(const Counts& counts, const Votes& votes) {
  const Tally tally{counts, votes};
  std::memcpy(outgoing_.address, &tally, sizeof tally);
  backend_.copy(device_.head(kFromHost), outgoing_);
  world_->all_reduce(device_.head(kNorms));
  world_->join();
  backend_.copy(incoming_, device_);
}

Totals Statistics::wait(int64_t updates) {
  backend_.synchronize();
  const int64_t* sums = incoming_.data<int64_t>();
  Tally tally;
  std::memcpy(static_cast<void*>(&tally), sums, sizeof tally);
  Totals totals;
  totals.counts_ = tally.counts;
  totals.votes_ = tally.votes;
  std::copy_n(sums + kTallySize, totals.sums_.size(), totals.sums_.begin());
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
