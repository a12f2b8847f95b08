// Rotary position embedding, with the optional norm of each head before it.
#include <algorithm>
#include <array>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rotary.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/normalize.h"
#include "kernels/cpu/reduction.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

// The gradient of a rotation is the rotation back: a `direction` of -1.
HWY_INLINE void turn(const Rope& op, int64_t token, float* head, float direction) {
  if (!op.angles) return;
  const float* angles = row_of(op.angles, op.rows.positions.data<int32_t>()[token]);
  const int64_t half = op.angles.cols / 2;
  for_vectors(half, [&](auto at) HWY_ATTR {
    const Floats cosine = at.get(angles);
    const Floats sine = at.get(angles + half) * splat(direction);
    const Floats x = at.get(head);
    const Floats y = at.get(head + half);
    at.set(head, NegMulAdd(y, sine, x * cosine));
    at.set(head + half, MulAdd(x, sine, y * cosine));
  });
}

Gain gain_of(const Rope& op, int64_t column) {
  return {(column < op.heads.out_width() ? op.q_weight : op.k_weight).data<float>(), op.weight_offset};
}

void rope(const Team& team, const Rope& op) {
  const int64_t size = op.heads.size;
  team.for_rows(op.qkv.rows, op.heads.rotated_width(), [&](int64_t token) HWY_ATTR {
    if (op.unnormed) std::copy_n(row_of(op.qkv, token), op.heads.rotated_width(), row_of(op.unnormed, token));
    for (int64_t column = 0; column < op.heads.rotated_width(); column += size) {
      float* head = row_of(op.qkv, token) + column;
      if (op.q_weight) {
        normalize(head, head, size, moments_of(NormKind::kRms, head, size, op.eps), gain_of(op, column), nullptr);
      }
      turn(op, token, head, 1);
    }
  });
}

void rope_backward(const Team& team, const RopeBackward& op) {
  const int64_t size = op.forward.heads.size;
  const std::array totals{op.d_q_weight, op.d_k_weight};
  sum_over_tokens(team, op.d_qkv.rows, totals, op.accumulate, [&](int64_t token, const auto& d_weights) HWY_ATTR {
    for (int64_t column = 0; column < op.forward.heads.rotated_width(); column += size) {
      float* d_head = row_of(op.d_qkv, token) + column;
      turn(op.forward, token, d_head, -1);
      if (!op.forward.q_weight) continue;
      const size_t which = column < op.forward.heads.out_width() ? 0 : 1;
      const float* head = row_of(op.forward.unnormed, token) + column;
      normalize_backward(NormKind::kRms, d_head, false, d_weights[which], d_head, head, size,
                         moments_of(NormKind::kRms, head, size, op.forward.eps), gain_of(op.forward, column));
    }
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

int64_t rotary_scratch(const Workload& workload) { return partial_sum_floats(workload.tokens, 2, workload.heads.size); }

TRAINER_DISPATCH(rope, Rope)
TRAINER_DISPATCH(rope_backward, RopeBackward)

}  // namespace trainer::cpu
#endif
