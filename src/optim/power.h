#pragma once

#include <cstdint>

namespace trainer {

// By repeated squaring: the last bit of std::pow differs between machines, and would make their runs drift apart.
constexpr double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) result *= base;
  }
  return result;
}

}  // namespace trainer
