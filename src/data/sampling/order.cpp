#include "data/sampling/order.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "base/random.h"

namespace trainer {

Permutation::Permutation(int64_t size, uint64_t key) : size_(size), key_(key) {
  constexpr int kFewestHalfBits = 3;  // a narrower network reaches some orders far more often than others
  half_bits_ = std::max(kFewestHalfBits, static_cast<int>(std::bit_width(size_ - 1) + 1) / 2);
}

int64_t Permutation::operator()(int64_t position) const {
  constexpr uint64_t kRounds = 8;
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

PassOrder::PassOrder(int64_t size, const std::vector<int64_t>& shard_starts, std::optional<uint64_t> key,
                     int64_t window_shards)
    : key_(key) {
  const int64_t shards = std::max<int64_t>(1, std::ssize(shard_starts));
  for (int64_t place = 0; place < shards; ++place) {
    const int64_t shard = key ? Permutation(shards, ~*key)(place) : place;
    firsts_.push_back(shard == 0 ? 0 : shard_starts[shard]);
    before_.push_back(before_.back() + (shard + 1 < shards ? shard_starts[shard + 1] : size) - firsts_.back());
  }
  // Of even sizes, so that the last is not left with a shard or two.
  const int64_t windows = ceil_div(shards, window_shards);
  for (int64_t window = 0; window <= windows; ++window) window_starts_.push_back(window * shards / windows);
}

int64_t PassOrder::window_at(int64_t position) const {
  const auto first_position = [&](int64_t place) { return before_[place]; };
  return std::ranges::upper_bound(window_starts_, position, {}, first_position) - window_starts_.begin() - 1;
}

int64_t PassOrder::operator()(int64_t position) const {
  if (!key_) return position;
  const int64_t window = window_at(position);
  const int64_t begin = before_[window_starts_[window]];
  const Permutation within(before_[window_starts_[window + 1]] - begin, *key_ ^ mix64(window));
  const int64_t shuffled = begin + within(position - begin);
  const auto place = std::ranges::upper_bound(before_, shuffled) - before_.begin() - 1;
  return firsts_[place] + shuffled - before_[place];
}

std::vector<int64_t> PassOrder::shards_of(int64_t window) const {
  return {firsts_.begin() + window_starts_[window], firsts_.begin() + window_starts_[window + 1]};
}

}  // namespace trainer
