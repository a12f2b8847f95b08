#include "data/order.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/random.h"

namespace trainer {
namespace {

constexpr uint64_t kRounds = 8;
constexpr int kFewestHalfBits = 3;  // a narrower network reaches some orders far more often than others

}  // namespace

Permutation::Permutation(int64_t size, uint64_t key)
    : size_(size),
      key_(key),
      half_bits_(std::max(kFewestHalfBits, static_cast<int>(std::bit_width(size_ - 1) + 1) / 2)) {}

int64_t Permutation::operator()(int64_t position) const {
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<uint64_t>(position);
  do {
    uint64_t left = value >> half_bits_;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (random_bits(key_, right * kRounds + round) & mask));
    }
    value = left << half_bits_ | right;
  } while (value >= size_);
  return static_cast<int64_t>(value);
}

}  // namespace trainer
