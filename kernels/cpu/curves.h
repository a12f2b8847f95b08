// The S-shaped functions, each with its slope. Compiled once for each target.
#if defined(TRAINER_CPU_CURVES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINER_CPU_CURVES_H
#undef TRAINER_CPU_CURVES_H
#else
#define TRAINER_CPU_CURVES_H
#endif

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {

struct Curve {
  Floats value;
  Floats slope;
};

// Built on exp(-|x|), which cannot overflow.
HWY_INLINE Curve sigmoid(Floats x) {
  const Floats decay = power_of_two(Abs(x) * splat(-kLog2E));
  const Floats upper = splat(1) / (splat(1) + decay);
  const Floats lower = decay * upper;
  return {IfThenElse(x < splat(0), lower, upper), lower * upper};
}

HWY_INLINE Curve hyperbolic_tangent(Floats x) {
  const Curve gate = sigmoid(x + x);
  // Near zero, subtracting 1 would leave few good digits.
  const Floats square = x * x;
  const Floats series = MulAdd(MulAdd(square, splat(-17.0F / 315), splat(2.0F / 15)), square, splat(-1.0F / 3));
  return {IfThenElse(square < splat(0.04F), MulAdd(x * square, series, x), MulSub(gate.value, splat(2), splat(1))),
          gate.slope * splat(4)};
}

// cap * tanh(x / cap)
HWY_INLINE Curve soft_capped(Floats x, float cap) {
  const Curve curve = hyperbolic_tangent(x * splat(1 / cap));
  return {curve.value * splat(cap), curve.slope};
}

}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
