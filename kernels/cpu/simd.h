// Loops over vectors of floats, and the functions that go inside them. Compiled once for each target, hence the guard.
#if defined(TRAINER_CPU_SIMD_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINER_CPU_SIMD_H
#undef TRAINER_CPU_SIMD_H
#else
#define TRAINER_CPU_SIMD_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {

// Highway's operations on vectors (MulAdd, Max, ...) are found through their arguments.
namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<hn::ScalableTag<float>>;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }

// A loop's body is given one of the next two, and reaches its part of every array through it.
struct WholeVector {
  int64_t first;

  HWY_INLINE Floats get(const float* array) const { return load(array + first); }
  HWY_INLINE void set(float* array, Floats values) const { store(values, array + first); }
  HWY_INLINE void add(float* array, Floats values) const { set(array, get(array) + values); }
  static HWY_INLINE Floats pad(Floats values, Floats /*filler*/) { return values; }
};

// The end of an array. The lanes beyond it read as zero and are not written.
struct PartVector {
  int64_t first;
  size_t count;

  HWY_INLINE Floats get(const float* array) const {
    float lanes[kLanes] = {};
    hn::SafeCopyN(count, kFloats, array + first, lanes);
    return load(lanes);
  }
  HWY_INLINE void set(float* array, Floats values) const {
    float lanes[kLanes];
    store(values, lanes);
    hn::SafeCopyN(count, kFloats, lanes, array + first);
  }
  HWY_INLINE void add(float* array, Floats values) const { set(array, get(array) + values); }
  HWY_INLINE Floats pad(Floats values, Floats filler) const {
    return IfThenElse(hn::FirstN(kFloats, count), values, filler);
  }
};

// Calls body(at) for each vector of [0, count).
template <class Body>
HWY_INLINE HWY_FLATTEN void for_vectors(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(WholeVector{first});
  if (first < count) body(PartVector{first, static_cast<size_t>(count - first)});
}

// Combines term(at) over the vectors of [0, count), lane by lane. Four chains hide the latency of `combine`. They are
// kept short, because a long sum drops the small terms, such as those of a large vocabulary's unlikely tokens.
template <class Combine, class Term>
HWY_INLINE HWY_FLATTEN Floats fold(int64_t count, Floats neutral, const Combine& combine, const Term& term) {
  constexpr int64_t kStride = 4 * kLanes;
  constexpr int kChainLength = 64;
  Floats total = neutral;
  int64_t first = 0;
  while (first + kStride <= count) {
    Floats a = neutral;
    Floats b = neutral;
    Floats c = neutral;
    Floats d = neutral;
    for (int link = 0; link < kChainLength && first + kStride <= count; ++link, first += kStride) {
      a = combine(a, term(WholeVector{first}));
      b = combine(b, term(WholeVector{first + kLanes}));
      c = combine(c, term(WholeVector{first + 2 * kLanes}));
      d = combine(d, term(WholeVector{first + 3 * kLanes}));
    }
    total = combine(total, combine(combine(a, b), combine(c, d)));
  }
  for (; first + kLanes <= count; first += kLanes) total = combine(total, term(WholeVector{first}));
  if (first == count) return total;
  const PartVector at{first, static_cast<size_t>(count - first)};
  return combine(total, at.pad(term(at), neutral));
}

template <class Term>
HWY_INLINE float sum_of(int64_t count, const Term& term) {
  const auto plus = [](Floats x, Floats y) HWY_ATTR { return x + y; };
  return GetLane(hn::SumOfLanes(kFloats, fold(count, splat(0), plus, term)));
}

// May or may not notice a NaN.
HWY_INLINE float max_of(const float* values, int64_t count) {
  const auto larger = [](Floats x, Floats y) HWY_ATTR { return Max(x, y); };
  const auto value = [&](auto at) HWY_ATTR { return at.get(values); };
  return GetLane(hn::MaxOfLanes(kFloats, fold(count, splat(-kInfinity), larger, value)));
}

HWY_INLINE float dot(const float* x, const float* y, int64_t count) {
  return sum_of(count, [&](auto at) HWY_ATTR { return at.get(x) * at.get(y); });
}

HWY_INLINE void add_to(float* total, const float* values, int64_t count) {
  for_vectors(count, [&](auto at) HWY_ATTR { at.add(total, at.get(values)); });
}

// 2^x for x below 127, to a relative 2e-7; exactly 0 from -127 down. Unlike Highway's Exp, it turns NaN into NaN, so
// that a softmax cannot hide one.
HWY_INLINE Floats power_of_two(Floats x) {
  x = IfThenElse(x < splat(-127), splat(-127), x);
  // Adding this rounds x to an integer, and leaves that integer's exponent field in the low bits.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats shifted = x + shifter;
  const Floats whole_power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::ScalableTag<uint32_t>(), shifted)));
  const Floats fraction = x - (shifted - shifter);
  // The polynomial through (0, 1) with the least relative error on [-1/2, 1/2].
  Floats series = splat(0.0013264729F);
  series = MulAdd(series, fraction, splat(0.00967151431F));
  series = MulAdd(series, fraction, splat(0.0555073375F));
  series = MulAdd(series, fraction, splat(0.240222421F));
  series = MulAdd(series, fraction, splat(0.693146978F));
  return MulAdd(series, fraction, splat(1)) * whole_power;
}

}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
