// Layer and RMS normalisation of one vector: a token, or one of its heads. Compiled once for each target.
#if defined(TRAINER_CPU_NORMALIZE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINER_CPU_NORMALIZE_H
#undef TRAINER_CPU_NORMALIZE_H
#else
#define TRAINER_CPU_NORMALIZE_H
#endif

#include <cmath>
#include <cstdint>

#include "kernels/cpu/simd.h"
#include "kernels/operations.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {

struct Moments {
  float mean;
  float reciprocal_deviation;

  HWY_INLINE Floats standardize(Floats x) const { return (x - splat(mean)) * splat(reciprocal_deviation); }
};

// What a norm multiplies by.
struct Gain {
  const float* weight;
  float offset = 0;

  template <class At>
  HWY_INLINE Floats operator()(At at) const {
    return at.get(weight) + splat(offset);
  }
};

// Two passes, because E[x^2] - E[x]^2 loses all its digits when the mean is large.
HWY_INLINE Moments moments_of(NormKind kind, const float* x, int64_t width, float eps) {
  const auto count = static_cast<float>(width);
  const float mean = kind == NormKind::kRms ? 0 : sum_of(width, [&](auto at) HWY_ATTR { return at.get(x); }) / count;
  const float squares = sum_of(width, [&](auto at) HWY_ATTR {
    const Floats centred = at.get(x) - splat(mean);
    return centred * centred;
  });
  return {mean, 1 / std::sqrt(squares / count + eps)};
}

// `bias` may be null.
HWY_INLINE void normalize(float* out, const float* x, int64_t width, Moments moments, Gain gain, const float* bias) {
  for_vectors(width, [&](auto at) HWY_ATTR {
    at.set(out, MulAdd(moments.standardize(at.get(x)), gain(at), bias ? at.get(bias) : splat(0)));
  });
}

// d_x (+)= the gradient of `x`, and may be the same memory as `d_out`. The gradient of the gain is added to `d_weight`,
// unless that is null.
HWY_INLINE void normalize_backward(NormKind kind, float* d_x, bool add_to_d_x, float* d_weight, const float* d_out,
                                   const float* x, int64_t width, Moments moments, Gain gain) {
  const auto count = static_cast<float>(width);
  const auto d_standard = [&](auto at) HWY_ATTR { return at.get(d_out) * gain(at); };
  const float d_mean = kind == NormKind::kRms ? 0 : sum_of(width, d_standard) / count;
  const auto d_weight_times_weight = [&](auto at) HWY_ATTR {
    const Floats share = at.get(d_out) * moments.standardize(at.get(x));
    if (d_weight != nullptr) at.add(d_weight, share);
    return share * gain(at);
  };
  const float d_spread = sum_of(width, d_weight_times_weight) / count;
  for_vectors(width, [&](auto at) HWY_ATTR {
    const Floats centred = MulSub(at.get(d_out), gain(at), splat(d_mean));
    const Floats projected = NegMulAdd(moments.standardize(at.get(x)), splat(d_spread), centred);
    at.set(d_x, MulAdd(projected, splat(moments.reciprocal_deviation), add_to_d_x ? at.get(d_x) : splat(0)));
  });
}

}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
