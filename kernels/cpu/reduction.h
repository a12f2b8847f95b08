// Sums whose order does not follow the number of threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/team.h"

namespace trainer::cpu {

// Any number of threads may add to the same exact sum at once.
void add_exactly(const Tensor& sum, float value);

// total[c] (+)= the sum, from first to last, of rows[r * stride + c]
void sum_rows(float* total, bool accumulate, const float* rows, int64_t count, int64_t width, int64_t stride);

// For sums over tokens, each block of tokens has partial sums of its own.
inline constexpr int64_t kMinBlockTokens = 32;
inline constexpr int64_t kMaxTokenBlocks = 64;

// The scratch that `sum_over_tokens` needs for `count` totals of up to `width` columns.
constexpr int64_t partial_sum_floats(int64_t tokens, int64_t count, int64_t width) {
  return std::min(ceil_div(tokens, kMinBlockTokens), kMaxTokenBlocks) * count * round_up(width, kLineFloats);
}

// Calls body(token, partials) for each token. What it adds to partials[i] ends up in totals[i]; the partial of an
// absent total is null.
template <size_t kCount, class Body>
void sum_over_tokens(const Team& team, int64_t tokens, const std::array<Tensor, kCount>& totals, bool accumulate,
                     const Body& body) {
  int64_t width = 0;
  for (const Tensor& total : totals) width = std::max(width, total.size());
  float* const scratch = team.scratch(partial_sum_floats(tokens, kCount, width));
  const int64_t pitch = round_up(width, kLineFloats);
  const int64_t block_tokens = std::max(kMinBlockTokens, ceil_div(tokens, kMaxTokenBlocks));
  const int64_t blocks = ceil_div(tokens, block_tokens);
  const auto partial = [&](size_t total, int64_t block) { return scratch + (total * blocks + block) * pitch; };

  team.for_pieces(tokens, block_tokens, [&](int64_t first, int64_t length) {
    std::array<float*, kCount> partials{};
    for (size_t i = 0; i < kCount; ++i) {
      if (!totals[i]) continue;
      partials[i] = partial(i, first / block_tokens);
      std::fill_n(partials[i], width, 0.0F);
    }
    for (int64_t token = first; token < first + length; ++token) body(token, partials);
  });
  team.for_pieces(width, round_up(kTaskElements / blocks, kLineFloats), [&](int64_t first, int64_t length) {
    for (size_t i = 0; i < kCount; ++i) {
      if (totals[i]) sum_rows(row_of(totals[i], 0) + first, accumulate, partial(i, 0) + first, blocks, length, pitch);
    }
  });
}

}  // namespace trainer::cpu
