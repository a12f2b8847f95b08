// The floating-point formats that C++ lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace gpusim {

inline float float_from_bits(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

// A GPU has one single-precision NaN. Code that rounds by adding to the bits must survive it.
inline uint32_t bits_of(float x) { return x != x ? 0x7fffffffU : std::bit_cast<uint32_t>(x); }

// Rounds to nearest even, keeping `kept` of the 23 fraction bits.
inline float round_fraction(float x, int kept) {
  const int dropped = 23 - kept;
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  const uint32_t rounded = (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
  return x != x ? x : float_from_bits(rounded);
}

inline float from_bf16(uint64_t bits) { return float_from_bits(bits << 16); }
inline uint16_t to_bf16(float x) { return bits_of(round_fraction(x, 7)) >> 16; }

inline float from_f16(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31), fraction = static_cast<int>(bits & 1023);
  float magnitude = std::ldexp(static_cast<float>(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// Rounds once, in the current rounding mode, to a 16-bit format: 10 fraction bits for f16, 7 for bf16.
inline uint16_t to_16_bits(double x, int fraction_bits) {
  if (x != x) return 0x7fff;
  const int sign = std::signbit(x) ? 0x8000 : 0, infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (std::isinf(x)) return sign | infinity;
  const int least_exponent = 2 - (1 << (14 - fraction_bits));
  const int exponent = std::max(std::ilogb(x), least_exponent);
  const auto units = static_cast<int>(std::fabs(std::nearbyint(std::ldexp(x, fraction_bits - exponent))));
  const int magnitude = ((exponent - least_exponent) << fraction_bits) + units;
  if (magnitude < infinity) return sign | magnitude;
  const bool rounds_outward = std::nearbyint(std::copysign(0.75, x)) != 0;
  return sign | (rounds_outward ? infinity : infinity - 1);
}

inline uint16_t to_f16(double x) { return to_16_bits(x, 10); }

}  // namespace gpusim
