// The operation of learning from another model's logits. Objectives runs it.
#pragma once

#include "kernels/operations.h"

namespace trainer {

// With p and q the softmaxes of the teacher's and the student's logits over T, a target's loss is
//   (1 - ce_weight) T^2 KL(p || q) + ce_weight cross-entropy.
// p is 0 beyond the teacher's vocabulary. The logits may be one part of the columns, as in SplitCrossEntropy. Each part
// then adds its own terms of the divergence, and the first adds the cross-entropy.
// With `student.part.gradient_scale` above 0, the student's logits are overwritten as in CrossEntropy.
struct DistillationLoss {
  // These two have a `logit_scale` of 1 / T, logits of one shape and type, and all parts of their stats. The teacher's
  // vocabulary is no larger.
  SplitCrossEntropy student;
  SplitCrossEntropy teacher;
  Tensor plain_stats;  // the student's, at a scale of 1
  float ce_weight = 0;
  Tensor loss;  // three exact sums; the last two are not weighted
  Tensor divergence;
  Tensor cross_entropy;

  constexpr float divergence_weight() const { return (1 - ce_weight) / (student.logit_scale * student.logit_scale); }
};

}  // namespace trainer
