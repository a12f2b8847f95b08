#include "train/timeline.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

constexpr double kMostSteps = 0x1p38;  // so that no count of samples or updates can overflow

// A decimal fraction is not exact in binary: 0.29 x 100 must be 29 steps, not 28.
double snapped(double steps) {
  const double nearest = std::round(steps);
  return std::abs(steps - nearest) <= 1e-14 * nearest ? nearest : steps;
}

}  // namespace

Timeline::Timeline(const Sizes& sizes, const Length& duration)
    : sizes_(sizes),
      epoch_samples_(sizes.keep_tail ? sizes.samples : sizes.samples - sizes.samples % sizes.global),
      steps_per_epoch_(ceil_div(epoch_samples_, sizes.global)) {
  if (steps_per_epoch_ == 0) {
    throw InputError("data.tail: \"drop\" leaves no step, since the data has {} and batch.global is {}",
                     counted(sizes.samples, "sample"), sizes.global);
  }
  if (duration.unit == Length::Unit::kDuration) throw InputError("duration: it cannot be a fraction of itself");
  total_steps_ = steps_in(duration);
}

double Timeline::steps_for_samples(int64_t samples) const {
  const int64_t epochs = samples / epoch_samples_;
  return static_cast<double>(epochs * steps_per_epoch_ + ceil_div(samples % epoch_samples_, sizes_.global));
}

int64_t Timeline::steps_in(const Length& length) const {
  const auto whole = static_cast<int64_t>(length.amount);
  const auto steps = [&] {
    switch (length.unit) {
      case Length::Unit::kEpochs:
        return std::ceil(snapped(length.amount * static_cast<double>(steps_per_epoch_)));
      case Length::Unit::kSamples:
        return steps_for_samples(whole);
      case Length::Unit::kTokens:
        return steps_for_samples(ceil_div(whole, sizes_.seq_len));
      case Length::Unit::kDuration:
        return std::floor(snapped(length.amount * static_cast<double>(total_steps_)));
      default:
        return length.amount;
    }
  };
  return static_cast<int64_t>(std::min(steps(), kMostSteps));
}

int64_t Timeline::updates_in(int64_t steps) const {
  const int64_t per_step = ceil_div(sizes_.global, sizes_.mini);
  const int64_t per_epoch =
      (steps_per_epoch_ - 1) * per_step + ceil_div(stretch(steps_per_epoch_ - 1).count, sizes_.mini);
  return (steps / steps_per_epoch_ * per_epoch + steps % steps_per_epoch_ * per_step) * sizes_.iterations;
}

double Timeline::epochs_in(int64_t steps) const {
  const Stretch next = stretch(steps);
  return static_cast<double>(next.epoch) + static_cast<double>(next.first) / static_cast<double>(epoch_samples_);
}

Stretch Timeline::stretch(int64_t steps_done) const {
  const int64_t first = steps_done % steps_per_epoch_ * sizes_.global;
  return {steps_done / steps_per_epoch_, first, std::min(sizes_.global, epoch_samples_ - first)};
}

}  // namespace trainer
