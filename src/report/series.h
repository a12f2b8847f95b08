#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace trainer {

// One figure over a run of any length, in bounded memory. Neighbouring values share a bin, which remembers their
// extremes and the steps of those, so a spike of one step in a million is still seen.
class Series {
 public:
  static constexpr size_t kMostBins = 1024;

  struct Point {
    int64_t step = 0;
    double value = 0;
  };

  struct Bin {
    int64_t first_step = 0;
    int64_t last_step = 0;
    int64_t values = 0;
    int64_t nulls = 0;
    double sum = 0;
    Point low{.value = std::numeric_limits<double>::infinity()};
    Point high{.value = -std::numeric_limits<double>::infinity()};

    int64_t size() const { return values + nulls; }

    void absorb(const Bin& later) {
      last_step = later.last_step;
      values += later.values;
      nulls += later.nulls;
      sum += later.sum;
      if (later.low.value < low.value) low = later.low;
      if (later.high.value > high.value) high = later.high;
    }
  };

  // Steps must not go back. No value stands for a null.
  void add(int64_t step, std::optional<double> value) {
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

  const std::vector<Bin>& bins() const { return bins_; }
  std::optional<double> last_value() const { return last_value_; }

 private:
  void merge_pairs() {
    static_assert(kMostBins % 2 == 0);
    for (size_t pair = 0; pair < kMostBins / 2; ++pair) {
      bins_[pair] = bins_[2 * pair];
      bins_[pair].absorb(bins_[2 * pair + 1]);
    }
    bins_.resize(kMostBins / 2);
    bin_size_ *= 2;
  }

  std::vector<Bin> bins_;
  int64_t bin_size_ = 1;
  std::optional<double> last_value_;
};

}  // namespace trainer
