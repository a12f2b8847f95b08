// What both back ends know of one token of a DistillationLoss before they go over its logits.
#pragma once

#include "kernels/distillation.h"
#include "kernels/objective_rows.h"

namespace trainer {

struct DistillationRow {
  // A logit's log-probability is (logit * scale - largest) - log_sum. Taken in that order, large logits lose no digits.
  struct Softmax {
    float largest;
    float log_sum;
  };

  Softmax student, teacher, plain;
  float cross_entropy;
  // A logit's gradient is per_difference (q - p) + per_miss (its plain probability - its label).
  float per_difference;
  float per_miss;
};

// As a template it may be constexpr, which lets GPU code call it.
template <class Op>
constexpr DistillationRow distillation_row(const Op& op, int64_t token) {
  const SoftmaxStats student = objective_rows::of_all_parts(op.student.stats, token);
  const SoftmaxStats teacher = objective_rows::of_all_parts(op.teacher.stats, token);
  const SoftmaxStats plain = objective_rows::of_all_parts(op.plain_stats, token);
  const float cross_entropy = -log_probability(plain);
  const float scale =
      fabsf(cross_entropy) <= FLT_MAX ? op.student.part.gradient_scale : std::numeric_limits<float>::quiet_NaN();
  return {{student.largest, logf(student.exponentials)},
          {teacher.largest, logf(teacher.exponentials)},
          {plain.largest, logf(plain.exponentials)},
          cross_entropy,
          scale * op.divergence_weight() * op.student.logit_scale,
          scale * op.ce_weight};
}

}  // namespace trainer
