#include "report/series.h"

namespace trainer {

void Series::Bin::absorb(const Bin& later) {
  last_step = later.last_step;
  values += later.values;
  nulls += later.nulls;
  sum += later.sum;
  if (later.low.value < low.value) low = later.low;
  if (later.high.value > high.value) high = later.high;
}

void Series::add(int64_t step, std::optional<double> value) {
  last_value_ = value;
  Bin single{.first_step = step, .last_step = step};
  if (value) {
    single.values = 1;
    single.sum = *value;
    single.low = single.high = {step, *value};
  } else {
    single.nulls = 1;
  }

  if (!bins_.empty() && bins_.back().size() < bin_size_) {
    bins_.back().absorb(single);
  } else {
    if (bins_.size() == kMostBins) merge_pairs();
    bins_.push_back(single);
  }
}

void Series::merge_pairs() {
  static_assert(kMostBins % 2 == 0);
  for (size_t pair = 0; pair < kMostBins / 2; ++pair) {
    bins_[pair] = bins_[2 * pair];
    bins_[pair].absorb(bins_[2 * pair + 1]);
  }
  bins_.resize(kMostBins / 2);
  bin_size_ *= 2;
}

}  // namespace trainer
