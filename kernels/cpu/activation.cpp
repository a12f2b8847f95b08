// GELU and SwiGLU are both x * sigmoid(something), as (1 + tanh(u)) / 2 = sigmoid(2 u).
#include <array>
#include <numbers>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/curves.h"
#include "kernels/cpu/experts/experts.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/reduction.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Curve silu(Floats x) {
  const Curve gate = sigmoid(x);
  return {x * gate.value, MulAdd(x, gate.slope, gate.value)};
}

HWY_INLINE Curve gelu(Floats x) {
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr float kCubic = kLinear * 0.044715F;
  const Floats square = x * x;
  const Curve gate = sigmoid(x * MulAdd(square, splat(kCubic), splat(kLinear)));
  const Floats inner_slope = MulAdd(square, splat(3 * kCubic), splat(kLinear));
  return {x * gate.value, MulAdd(x * gate.slope, inner_slope, gate.value)};
}

HWY_INLINE Curve relu(Floats x) { return {IfThenZeroElse(x < splat(0), x), IfThenElseZero(x > splat(0), splat(1))}; }

// Calls `use(curve)` with the function of an activation that has one input.
template <class Use>
HWY_INLINE void with_curve(Activation kind, const Use& use) {
  if (kind == Activation::kGelu) return use([](Floats x) HWY_ATTR { return gelu(x); });
  if (kind == Activation::kRelu) return use([](Floats x) HWY_ATTR { return relu(x); });
  if (kind == Activation::kTanh) return use([](Floats x) HWY_ATTR { return hyperbolic_tangent(x); });
  use([](Floats x) HWY_ATTR { return sigmoid(x); });
}

// The same for the gate of one that has two.
template <class Use>
HWY_INLINE void with_gate(Activation kind, const Use& use) {
  if (kind == Activation::kGeGlu) return use([](Floats x) HWY_ATTR { return gelu(x); });
  use([](Floats x) HWY_ATTR { return silu(x); });
}

void activate(const Team& team, const Activate& op) {
  const int64_t width = op.out.cols;
  team.for_rows(op.out.rows, width, [&](int64_t token) HWY_ATTR {
    float* out = row_of(op.out, token);
    const float* x = row_of(op.x, token);
    if (!is_gated(op.kind)) {
      with_curve(op.kind, [&](auto curve) HWY_ATTR {
        for_vectors(width, [&](auto at) HWY_ATTR { at.set(out, curve(at.get(x)).value); });
      });
    } else {
      with_gate(op.kind, [&](auto curve) HWY_ATTR {
        for_vectors(width, [&](auto at) HWY_ATTR { at.set(out, curve(at.get(x)).value * at.get(x + width)); });
      });
    }
  });
}

void activate_backward(const Team& team, const ActivateBackward& op) {
  const int64_t width = op.d_out.cols;
  const std::array totals{op.d_bias};
  sum_over_tokens(team, op.d_out.rows, totals, op.accumulate, [&](int64_t token, const auto& partials) HWY_ATTR {
    float* d_x = row_of(op.d_x, token);
    const float* d_out = row_of(op.d_out, token);
    const float* x = row_of(op.x, token);
    if (!is_gated(op.kind)) {
      with_curve(op.kind, [&](auto curve) HWY_ATTR {
        for_vectors(width, [&](auto at) HWY_ATTR { at.set(d_x, at.get(d_out) * curve(at.get(x)).slope); });
      });
    } else {
      with_gate(op.kind, [&](auto curve) HWY_ATTR {
        for_vectors(width, [&](auto at) HWY_ATTR {
          const Curve gate = curve(at.get(x));
          const Floats up = at.get(x + width);
          const Floats incoming = at.get(d_out);
          at.set(d_x, incoming * up * gate.slope);
          at.set(d_x + width, incoming * gate.value);
        });
      });
    }
    if (float* d_bias = partials[0]) add_to(d_bias, d_x, op.d_x.cols);
  });
}

void weighted_swiglu(const Team& team, const WeightedSwiGlu& op) {
  const int64_t width = op.out.cols;
  team.for_rows(op.out.rows, width, [&](int64_t choice) HWY_ATTR {
    const int32_t row = op.routing.rows.data<int32_t>()[choice];
    const Floats weight = splat(op.routing.weights.data<float>()[choice]);
    float* out = row_of(op.out, row);
    const float* x = row_of(op.x, row);
    for_vectors(width, [&](auto at) HWY_ATTR { at.set(out, weight * silu(at.get(x)).value * at.get(x + width)); });
  });
}

void weighted_swiglu_backward(const Team& team, const WeightedSwiGluBackward& op) {
  const int64_t width = op.d_out.cols;
  team.for_rows(op.d_out.rows, width, [&](int64_t choice) HWY_ATTR {
    const int32_t row = op.routing.rows.data<int32_t>()[choice];
    const Floats weight = splat(op.routing.weights.data<float>()[choice]);
    float* d_x = row_of(op.d_x, row);
    const float* d_out = row_of(op.d_out, row);
    const float* x = row_of(op.x, row);
    op.d_weights.data<float>()[choice] = sum_of(width, [&](auto at) HWY_ATTR {
      const Curve gate = silu(at.get(x));
      const Floats incoming = at.get(d_out);
      const Floats through_up = incoming * at.get(x + width);
      at.set(d_x, weight * through_up * gate.slope);
      at.set(d_x + width, weight * incoming * gate.value);
      return through_up * gate.value;
    });
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

int64_t activation_scratch(const Workload& workload) {
  return partial_sum_floats(workload.tokens, 1, 2 * workload.ffn_width);
}

TRAINER_DISPATCH(activate, Activate)
TRAINER_DISPATCH(activate_backward, ActivateBackward)
TRAINER_DISPATCH(weighted_swiglu, WeightedSwiGlu)
TRAINER_DISPATCH(weighted_swiglu_backward, WeightedSwiGluBackward)

}  // namespace trainer::cpu
#endif
