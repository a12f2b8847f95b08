// One pass over a token's two rows of logits finds their divergence, and leaves the student's gradient.
#include "kernels/cpu/objectives/distillation.h"

#include <algorithm>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/objectives/distillation.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/reduction.h"
#include "kernels/cpu/simd.h"
#include "kernels/distillation_row.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats log_softmax(Floats scaled_logits, const DistillationRow::Softmax& softmax) {
  return scaled_logits - splat(softmax.largest) - splat(softmax.log_sum);
}

HWY_INLINE Floats exponential(Floats x) { return power_of_two(x * splat(kLog2E)); }

// Returns the terms of the divergence for `count` columns. `taught` is null for those that the teacher lacks.
float distil(const DistillationLoss& op, const DistillationRow& row, float* logits, const float* taught,
             int64_t count) {
  const bool with_gradient = op.student.part.gradient_scale > 0;
  const float scale = op.student.logit_scale;
  return sum_of(count, [&](auto at) HWY_ATTR {
    const Floats logit = at.get(logits);
    const Floats log_q = log_softmax(logit * splat(scale), row.student);
    const Floats log_p = taught != nullptr ? log_softmax(at.get(taught) * splat(scale), row.teacher) : log_q;
    const Floats p = taught != nullptr ? exponential(log_p) : splat(0);
    const Floats term = p * (log_p - log_q);
    if (!with_gradient) return term;
    // A term that is not finite makes the gradient so too.
    Floats gradient = MulAdd(exponential(log_q) - p, splat(row.per_difference), term * splat(0));
    if (op.ce_weight > 0) gradient = MulAdd(exponential(log_softmax(logit, row.plain)), splat(row.per_miss), gradient);
    at.set(logits, gradient);
    return term;
  });
}

void distillation_loss(const Team& team, const DistillationLoss& op) {
  const CrossEntropy& student = op.student.part;
  team.for_rows(student.logits.rows, student.logits.cols, [&](int64_t token) HWY_ATTR {
    float* logits = row_of(student.logits, token);
    const int32_t target = student.targets.data<int32_t>()[token];
    const int64_t count = target == kNoTarget ? 0 : op.student.own_vocab();
    if (student.gradient_scale > 0) std::fill(logits + count, logits + student.logits.cols, 0.0F);
    if (target == kNoTarget) return;

    const DistillationRow row = distillation_row(op, token);
    const int64_t shared = op.teacher.own_vocab();
    const float divergence = distil(op, row, logits, row_of(op.teacher.part.logits, token), shared);
    distil(op, row, logits + shared, nullptr, count - shared);
    const int64_t column = target - op.student.first_id();
    if (student.gradient_scale > 0 && column >= 0 && column < count) logits[column] -= row.per_miss;

    const float cross_entropy = op.student.index == 0 ? row.cross_entropy : 0;
    add_exactly(op.loss, op.divergence_weight() * divergence + op.ce_weight * cross_entropy);
    add_exactly(op.divergence, divergence);
    add_exactly(op.cross_entropy, cross_entropy);
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

TRAINER_DISPATCH(distillation_loss, DistillationLoss)

}  // namespace trainer::cpu
#endif
