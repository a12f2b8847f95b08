// Softmax cross-entropy. A row of logits becomes its exponentials and then its gradient, in place.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/loss.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/reduction.h"
#include "kernels/cpu/simd.h"
#include "kernels/softmax_stats.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

// How far below `peak` the logits lie on average, weighted by the smoothed label.
float label_depth(const CrossEntropy& op, const float* logits, int32_t target, float peak) {
  const float target_depth = peak - logits[target];
  if (op.smoothing == 0) return target_depth;  // other logits may then be minus infinity
  const float all_depths = sum_of(op.vocab, [&](auto at) HWY_ATTR { return splat(peak) - at.get(logits); });
  return (1 - op.smoothing) * target_depth + op.smoothing * all_depths / static_cast<float>(op.vocab);
}

float classify(const CrossEntropy& op, float* logits, int32_t target) {
  const bool with_gradient = op.gradient_scale > 0;
  const float peak = max_of(logits, op.vocab);
  const float depth = label_depth(op, logits, target, peak);
  const float total = sum_of(op.vocab, [&](auto at) HWY_ATTR {
    const Floats weight = power_of_two((at.get(logits) - splat(peak)) * splat(kLog2E));
    if (with_gradient) at.set(logits, weight);
    return weight;
  });
  const SoftmaxStats all{peak, total, 0, 0};
  const float z_term = op.z_loss > 0 ? op.z_loss * log_partition(all) * log_partition(all) : 0;
  const float loss = std::log(total) + depth + z_term;
  if (!with_gradient) return loss;

  // A target at minus infinity has an infinite loss and yet a finite gradient, which must not pass for a safe one.
  const float scale = std::isfinite(loss) ? op.gradient_scale : std::numeric_limits<float>::quiet_NaN();
  const Floats per_weight = splat(slope_per_exponential(all, op, scale));
  const Floats uniform_label = splat(scale * op.smoothing / static_cast<float>(op.vocab));
  for_vectors(op.vocab, [&](auto at) HWY_ATTR { at.set(logits, MulSub(at.get(logits), per_weight, uniform_label)); });
  logits[target] -= scale * (1 - op.smoothing);
  return loss;
}

void cross_entropy(const Team& team, const CrossEntropy& op) {
  team.for_rows(op.logits.rows, op.logits.cols, [&](int64_t token) HWY_ATTR {
    float* logits = row_of(op.logits, token);
    const int32_t target = op.targets.data<int32_t>()[token];
    if (target != kNoTarget) add_exactly(op.loss, classify(op, logits, target));
    if (op.gradient_scale > 0) std::fill(logits + (target == kNoTarget ? 0 : op.vocab), logits + op.logits.cols, 0.0F);
  });
}

SoftmaxStats& stats_of(const SplitCrossEntropy& op, int64_t part, int64_t token) {
  return reinterpret_cast<SoftmaxStats*>(row_of(op.stats, part))[token];
}

void softmax_stats(const Team& team, const SplitCrossEntropy& op) {
  const int64_t count = op.own_vocab();
  team.for_rows(op.part.logits.rows, op.part.logits.cols, [&](int64_t token) HWY_ATTR {
    const float* logits = row_of(op.part.logits, token);
    const int64_t column = op.part.targets.data<int32_t>()[token] - op.first_id();
    const float peak = std::max(max_of(logits, count) * op.logit_scale, std::numeric_limits<float>::lowest());
    const auto logit = [&](auto at) HWY_ATTR { return at.get(logits) * splat(op.logit_scale); };
    const auto weight = [&](auto at) HWY_ATTR { return power_of_two((logit(at) - splat(peak)) * splat(kLog2E)); };
    stats_of(op, op.index, token) = {peak, sum_of(count, weight), op.part.smoothing > 0 ? sum_of(count, logit) : 0,
                                     column >= 0 && column < count ? logits[column] * op.logit_scale : 0};
  });
}

void split_cross_entropy(const Team& team, const SplitCrossEntropy& split) {
  const CrossEntropy& op = split.part;
  team.for_rows(op.logits.rows, op.logits.cols, [&](int64_t token) HWY_ATTR {
    float* logits = row_of(op.logits, token);
    const int32_t target = op.targets.data<int32_t>()[token];
    const int64_t count = target == kNoTarget ? 0 : split.own_vocab();
    if (op.gradient_scale > 0) std::fill(logits + count, logits + op.logits.cols, 0.0F);
    if (target == kNoTarget) return;

    SoftmaxStats all = stats_of(split, 0, token);
    for (int64_t part = 1; part < split.stats.rows; ++part) all = merged(all, stats_of(split, part, token));
    const float loss = loss_of(all, op);
    if (op.loss) add_exactly(op.loss, loss);
    if (!(op.gradient_scale > 0)) return;

    const float weight = split.logit_scale * (split.token_weights ? split.token_weights.data<float>()[token] : 1);
    const float scale = std::isfinite(loss) ? op.gradient_scale * weight : std::numeric_limits<float>::quiet_NaN();
    const Floats per_weight = splat(slope_per_exponential(all, op, scale));
    const Floats uniform_label = splat(scale * op.smoothing / static_cast<float>(op.vocab));
    for_vectors(count, [&](auto at) HWY_ATTR {
      const Floats below_largest = at.get(logits) * splat(split.logit_scale) - splat(all.largest);
      at.set(logits, MulSub(power_of_two(below_largest * splat(kLog2E)), per_weight, uniform_label));
    });
    const int64_t column = target - split.first_id();
    if (column >= 0 && column < count) logits[column] -= scale * (1 - op.smoothing);
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

TRAINER_DISPATCH(cross_entropy, CrossEntropy)
TRAINER_DISPATCH(softmax_stats, SplitCrossEntropy)
TRAINER_DISPATCH(split_cross_entropy, SplitCrossEntropy)

}  // namespace trainer::cpu
#endif
