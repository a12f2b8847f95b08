#include "data/loader.h"

#include "base/random.h"

namespace trainer {

Batch& Loader::load(const Stretch& stretch, const std::optional<Stretch>& following) {
  if (reading_.valid()) reading_.get();
  if (stretch_ahead_ == stretch) {
    std::swap(current_, ahead_);
  } else {
    read(stretch, current_);
  }
  stretch_ahead_ = following;
  if (following) reading_ = std::async(std::launch::async, [this, next = *following] { read(next, ahead_); });
  return current_;
}

void Loader::read(const Stretch& stretch, Batch& batch) const {
  const Permutation shuffled(samples_.size(),
                             random_bits(random_key(seed_.value_or(0), Purpose::kSampleOrder), stretch.epoch));
  batch.clear();
  for (int64_t position = stretch.first; position < stretch.first + stretch.count; ++position) {
    samples_.append(seed_ ? shuffled(position) : position, batch);
  }
}

}  // namespace trainer
