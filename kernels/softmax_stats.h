#pragma once

#include <cmath>

#include "kernels/operations.h"

namespace trainer {

// What the softmax needs to know of some of a token's logits.
struct SoftmaxStats {
  float largest;       // finite even if there is no logit
  float exponentials;  // the sum of exp(logit - largest)
  float sum;
  float target;  // its logit, or 0 if that is not among them
};

// As templates these may be constexpr, which lets GPU code call them.
template <class Stats>
constexpr Stats merged(const Stats& a, const Stats& b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.exponentials * expf(a.largest - largest) + b.exponentials * expf(b.largest - largest),
          a.sum + b.sum, a.target + b.target};
}

template <class Stats>
constexpr float log_partition(const Stats& all) {
  return logf(all.exponentials) + all.largest;
}

// Of the target.
template <class Stats>
constexpr float log_probability(const Stats& all) {
  return -(logf(all.exponentials) + (all.largest - all.target));
}

template <class Stats>
constexpr float loss_of(const Stats& all, const CrossEntropy& op) {
  float loss = -log_probability(all);
  if (op.smoothing > 0) loss += op.smoothing * (all.target - all.sum / static_cast<float>(op.vocab));
  if (op.z_loss > 0) loss += op.z_loss * log_partition(all) * log_partition(all);
  return loss;
}

// A logit's gradient is its exp(logit - largest) times this, less its label.
template <class Stats>
constexpr float slope_per_exponential(const Stats& all, const CrossEntropy& op, float scale) {
  return (op.z_loss > 0 ? scale * (1 + 2 * op.z_loss * log_partition(all)) : scale) / all.exponentials;
}

}  // namespace trainer
