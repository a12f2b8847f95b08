// A sum of floats without rounding, and therefore without an order.
//
// Each term goes, as an integer, into the bin for its exponent. Integer addition is associative, so threads may use
// atomics and ranks may use any all-reduce, and the result has the same bits. Losses and gradient norms are summed
// this way. A bin spans 8 exponents, so a term takes 31 bits and a bin holds at least 2^32 of them.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace trainer::exact_sum {

inline constexpr int kBins = 32;
inline constexpr int kNonFinite = kBins;  // the slot that counts infinities and NaNs
inline constexpr int kSlots = kBins + 1;  // a sum is this many int64 values, all zero at first

struct Term {
  int slot;
  int64_t amount;
};

// Adding `value` is `slots[term.slot] += term.amount`.
constexpr Term term_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const int exponent = static_cast<int>(bits >> 23) & 0xff;
  if (exponent == 0xff) return {kNonFinite, 1};
  // Subnormals have no leading one, and the scale of exponent 1.
  const int64_t mantissa = exponent == 0 ? (bits & 0x7fffff) << 1 : (bits & 0x7fffff) | 0x800000;
  const int64_t amount = mantissa << (exponent % 8);
  return {exponent / 8, bits >> 31 != 0 ? -amount : amount};
}

// NaN if any term was not finite.
constexpr double value_of(const int64_t* slots) {
  if (slots[kNonFinite] != 0) return std::numeric_limits<double>::quiet_NaN();
  double total = 0;
  double unit = 0x1p-150;
  for (int bin = 0; bin < kBins; ++bin, unit *= 256) total += static_cast<double>(slots[bin]) * unit;
  return total;
}

}  // namespace trainer::exact_sum
